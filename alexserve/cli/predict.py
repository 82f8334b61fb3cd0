"""`alexserve predict`."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Final

import click

from alexserve.cli.interrupts import exit_on_ctrl_c
from alexserve.cli.options import CROPS, FILE, coverage_option, engine_options, open_engine
from alexserve.options import DEFAULTS, DeviceChoice, PrecisionChoice, PredictOptions, UncertaintyOptions
from alexserve.sorting import MIN_PROBABILITY, UNSURE

_SAMPLING: Final = UncertaintyOptions()
_FORMAT_BY_SUFFIX: Final = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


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
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["table", "jsonl", "csv", "wide-csv"]),
    help="csv has a row per prediction, and wide-csv per image.  [default: by --output's extension, or table]",
)
@click.option("--output", type=FILE, help="Write to this new file, in place of standard output.")
@click.option("--resume", is_flag=True, help="Add to --output the images that it does not have yet.")
@click.option(
    "--sort-into",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help=f"Copy each image to FOLDER/LABEL, or to FOLDER/{UNSURE} if it is unsure or unfamiliar.",
)
@click.option(
    "--min-probability",
    type=click.FloatRange(0, 1),
    metavar="P",
    help=f"For --sort-into: a top label less likely than this is unsure.  [default: {MIN_PROBABILITY}]",
)
@click.option("--link", is_flag=True, help="For --sort-into: make symbolic links, not copies.")
def predict(
    paths: Sequence[str],
    model: str | None,
    device: DeviceChoice,
    precision: PrecisionChoice,
    uncertainty: bool,
    format_name: str | None,
    output: Path | None,
    resume: bool,
    sort_into: Path | None,
    min_probability: float | None,
    link: bool,
    **given: Any,
) -> None:
    """Classify image files, searching folders recursively. A PATH of - reads paths from standard input.

    The exit status is 1 if any file was unreadable.
    """
    if resume and not output:
        raise click.UsageError("--resume needs --output")
    if (link or min_probability is not None) and not sort_into:
        raise click.UsageError("--min-probability and --link need --sort-into")
    exit_on_ctrl_c()
    from alexserve.cli.prediction.formats import make_format
    from alexserve.cli.prediction.output_file import open_output
    from alexserve.cli.prediction.paths import find_inputs, without_repeats
    from alexserve.cli.prediction.run import classify
    from alexserve.cli.prediction.sorter import Sorter
    from alexserve.engine.tasks import Predict, Uncertainty

    given = {name: value for name, value in given.items() if value is not None}
    sampling = uncertainty or bool(given.keys() & {"samples", "seed"})
    options, inputs = (UncertaintyOptions if sampling else PredictOptions).checked(**given), find_inputs(paths)
    if output or "-" in paths:  # `find` lists a folder, and then each file in it
        inputs = without_repeats(inputs)
    format_name = format_name or _FORMAT_BY_SUFFIX.get(output.suffix.lower() if output else "", "table")
    min_probability = MIN_PROBABILITY if min_probability is None else min_probability
    with open_engine(model, device, precision) as engine, ExitStack() as stack:
        loaded = engine.model()
        task = Uncertainty(loaded, options) if isinstance(options, UncertaintyOptions) else Predict(loaded, options)
        output_format = make_format(format_name, min(options.top_k, len(loaded.labels)), sampling)
        settings = {
            "model version": loaded.version,
            "precision": loaded.precision,
            "--format": format_name,
            "--uncertainty": sampling,
            **{f"--{name.replace('_', '-')}": value for name, value in options},
            "--sort-into": sort_into and str(sort_into.resolve()),
            "--min-probability": min_probability,
        }
        file = stack.enter_context(open_output(output, output_format.header, settings, resume)) if output else None
        sorter = Sorter(sort_into, loaded.labels, min_probability, link) if sort_into else None
        classify(engine, task, inputs, output_format, file, sorter)
