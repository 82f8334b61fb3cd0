"""`alexserve evaluate`."""

from typing import Any

import click

from alexserve.cli.interrupts import cleaning_up_on_ctrl_c, exit_on_ctrl_c
from alexserve.cli.options import CROPS, DATA, FILE, FOLDER, coverage_option, engine_options
from alexserve.options import DEFAULTS


@click.command("evaluate")
@click.argument("data", type=DATA)
@engine_options
@click.option("--split", metavar="NAME", help="The split to use.  [default: validation, or else test]")
@click.option("--against", metavar="MODEL", help="Compare with this model on the same images.")
@click.option("--other", type=FOLDER, help="Unlabelled images outside the classes, to test novelty detection.")
@click.option("--crops", type=CROPS, default=DEFAULTS.crops, help="The crop count for the detailed figures.")
@coverage_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@click.option("--report", type=FILE, help="Also write an HTML report here.")
def evaluate_command(as_json: bool, **options: Any) -> None:
    """Measure a model on labelled images.

    DATA is a folder with one folder for each class, or with splits that each have those; a zip or tar of one; or a CSV
    of paths and labels.
    """
    exit_on_ctrl_c()
    from alexserve.workflows.evaluating import evaluate

    with cleaning_up_on_ctrl_c():  # an archive is unpacked into a temporary folder
        result = evaluate(**options)
    print(result.model_dump_json(indent=2) if as_json else result)
