"""`alexserve evaluate`."""

import logging
from pathlib import Path
from typing import Any

import click

from alexserve.cli.interrupts import exit_on_ctrl_c
from alexserve.cli.options import CROPS, FOLDER, coverage_option, engine_options, open_engine
from alexserve.options import DEFAULTS, CropCount

log = logging.getLogger(__name__)


@click.command("evaluate")
@click.argument("data", type=FOLDER)
@engine_options
@click.option("--other", type=FOLDER, help="Unlabelled images outside the classes, to test novelty detection.")
@click.option("--crops", type=CROPS, default=DEFAULTS.crops, help="The crop count for the detailed figures.")
@coverage_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@click.option("--report", type=click.Path(dir_okay=False, path_type=Path), help="Also write an HTML report here.")
def evaluate_command(
    data: Path,
    other: Path | None,
    crops: CropCount,
    coverage: float,
    as_json: bool,
    report: Path | None,
    **engine_choices: Any,
) -> None:
    """Measure a model on labelled images.

    DATA has one folder for each class, named after its label, or a `val/` with that layout.
    """
    exit_on_ctrl_c()
    from alexserve.evaluation import terminal
    from alexserve.evaluation.evaluator import evaluate
    from alexserve.evaluation.report import require_report_path, write_report
    from alexserve.evaluation.summary import summarise

    if report:
        require_report_path(report)
    with open_engine(**engine_choices) as engine:
        evaluation = evaluate(engine, data, coverage, other)
    summary = summarise(evaluation, crops)
    print(summary.model_dump_json(indent=2) if as_json else "\n".join(terminal.lines(summary)))
    if report:
        write_report(report, evaluation, summary)
        log.info("Wrote %s", report)
