"""The options that several commands share."""

import logging
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import click

from alexserve.cli.interrupts import cleaning_up_on_ctrl_c
from alexserve.cli.settings_options import Command
from alexserve.options import DEFAULTS, RGB, CropCount, DeviceChoice, PrecisionChoice

if TYPE_CHECKING:
    from alexserve.engine.engine import Engine

log = logging.getLogger(__name__)

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
DATA = click.Path(exists=True, path_type=Path)
FILE = click.Path(dir_okay=False, path_type=Path)
CROPS = click.Choice(get_args(CropCount))
coverage_option = click.option(
    "--coverage", type=float, default=DEFAULTS.coverage, help="How often prediction sets must contain the true label."
)
out_option = click.option("--out", type=click.Path(path_type=Path), required=True, help="The model folder to write.")
other_option = click.option(
    "--other", type=FOLDER, help="Unlabelled images outside the classes. They improve novelty detection."
)


def _three_numbers(text: str) -> RGB:
    try:
        red, green, blue = map(float, text.strip("()[] ").split(","))
    except ValueError:
        raise ValueError("give three numbers with commas between them, such as 0.5,0.5,0.5") from None
    return red, green, blue


def normalisation_options(command: Command) -> Command:
    for name, what in [("--std", "standard deviation"), ("--mean", "mean")]:
        text = f"The {what} that the weights were trained with, for pixels from 0 to 1."
        command = click.option(name, type=_three_numbers, metavar="R,G,B", help=text)(command)
    return command


def engine_options(command: Command) -> Command:
    command = click.option("--precision", type=click.Choice(get_args(PrecisionChoice)), default="auto")(command)
    command = click.option("--device", type=click.Choice(get_args(DeviceChoice)), default="auto")(command)
    return click.option("--model", metavar="MODEL", help="[default: flowers]")(command)


def open_engine(model: str | None, device: DeviceChoice, precision: PrecisionChoice) -> "closing[Engine]":
    from alexserve.catalog import BUILT_IN_NOTICE, find_models
    from alexserve.engine.engine import Engine

    if model is None:
        log.info(BUILT_IN_NOTICE)
    with cleaning_up_on_ctrl_c():  # loading may download a model, or cache its graphs
        engine = Engine(find_models([] if model is None else [model]), device, precision)
    log.info("Running on %s (%s) in %s", engine.device, engine.device_reason, engine.model().precision)
    return closing(engine)
