"""`alexserve predict`."""

from collections.abc import Sequence
from typing import Any

import click

from alexserve.cli.interrupts import exit_on_ctrl_c
from alexserve.cli.options import CROPS, coverage_option, engine_options, open_engine
from alexserve.options import DEFAULTS, DeviceChoice, PrecisionChoice, PredictOptions, UncertaintyOptions

_SAMPLING = UncertaintyOptions()


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@engine_options
@click.option(
    "--crops",
    type=CROPS,
    help=f"10 crops, or the centre only.  [default: {DEFAULTS.crops}; {_SAMPLING.crops} with --uncertainty]",
)
@click.option("--top-k", default=DEFAULTS.top_k, help="How many labels to give for each image.")
@coverage_option
@click.option("--uncertainty", is_flag=True, help="Use Monte-Carlo dropout. --samples and --seed imply it.")
@click.option("--samples", type=int, help=f"How many dropout samples.  [default: {_SAMPLING.samples}]")
@click.option("--seed", type=int, help="Seed for the dropout samples, to make a result reproducible.")
@click.option("--format", "output_format", type=click.Choice(["table", "jsonl", "csv"]), default="table")
def predict(
    paths: Sequence[str],
    model: str | None,
    device: DeviceChoice,
    precision: PrecisionChoice,
    uncertainty: bool,
    output_format: str,
    **given: Any,
) -> None:
    """Classify image files, searching folders recursively. The exit status is 1 if any file was unreadable."""
    exit_on_ctrl_c()
    from alexserve.cli.listing import find_inputs, list_answers
    from alexserve.engine.tasks import Predict, Uncertainty

    given = {name: value for name, value in given.items() if value is not None}
    sampling = uncertainty or given.keys() & {"samples", "seed"}
    options, files = (UncertaintyOptions if sampling else PredictOptions).checked(**given), find_inputs(paths)
    with open_engine(model, device, precision) as engine:
        if isinstance(options, UncertaintyOptions):
            list_answers(engine, Uncertainty(engine.model(), options), files, output_format)
        else:
            list_answers(engine, Predict(engine.model(), options), files, output_format)
