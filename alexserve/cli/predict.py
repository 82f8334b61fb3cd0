"""`alexserve predict`."""

from collections.abc import Sequence
from typing import Any

import click

from alexserve.cli.interrupts import exit_on_ctrl_c
from alexserve.cli.options import CROPS, coverage_option, engine_options, open_engine
from alexserve.model.options import SAMPLES, TOP_K, CropCount


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@engine_options
@click.option("--crops", type=CROPS, help="Average ten crops, or use the centre.  [default: 10; 1 with --uncertainty]")
@click.option("--top-k", type=click.IntRange(1), default=TOP_K, help="How many labels to give for each image.")
@coverage_option
@click.option("--uncertainty", is_flag=True, help="Use Monte-Carlo dropout. --samples and --seed imply it.")
@click.option("--samples", type=int, help=f"How many dropout samples.  [default: {SAMPLES}]")
@click.option("--seed", type=click.IntRange(0, 2**64 - 1), help="Repeats the dropout samples exactly.")
@click.option("--format", "output_format", type=click.Choice(["table", "jsonl", "csv"]), default="table")
def predict(
    paths: Sequence[str],
    crops: CropCount | None,
    top_k: int,
    coverage: float,
    uncertainty: bool,
    samples: int | None,
    seed: int | None,
    output_format: str,
    **engine_choices: Any,
) -> None:
    """Classify files, and folders to any depth. The exit status is 1 if any file was unreadable."""
    exit_on_ctrl_c()
    from alexserve.cli.listing import find_inputs, list_answers
    from alexserve.engine.questions import Predict, Uncertainty, seed_or_fresh

    files = find_inputs(paths)
    with open_engine(**engine_choices) as engine:
        if uncertainty or samples is not None or seed is not None:
            samples = SAMPLES if samples is None else samples
            sampling = Uncertainty(engine.model(), crops or 1, top_k, coverage, samples, seed=seed_or_fresh(seed))
            list_answers(engine, sampling, files, output_format)
        else:
            list_answers(engine, Predict(engine.model(), crops or 10, top_k, coverage), files, output_format)
