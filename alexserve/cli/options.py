"""The options that several commands share."""

import logging
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import click

from alexserve.cli.interrupts import cleaning_up_on_ctrl_c
from alexserve.cli.settings_options import Command
from alexserve.options import DEFAULTS, CropCount, DeviceChoice, PrecisionChoice

if TYPE_CHECKING:
    from alexserve.engine.engine import Engine

log = logging.getLogger(__name__)

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
CROPS = click.Choice(get_args(CropCount))
coverage_option = click.option(
    "--coverage", type=float, default=DEFAULTS.coverage, help="How often prediction sets must contain the true label."
)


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
