"""The command line. Each command imports what it needs when it runs, which keeps `--help` quick."""

import logging
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from alexserve.app.ray_environment import prepare_for_ray
from alexserve.app.settings import ClusterSettings, ServerSettings
from alexserve.console import show_messages
from alexserve.model.errors import AlexserveError, UnusableData
from alexserve.model.options import COVERAGE, SAMPLES, TOP_K, CropCount, DeviceChoice, PrecisionChoice
from alexserve.model.text import printable
from alexserve.settings_options import Command, model_argument, settings_options
from alexserve.training_commands import export, train

if TYPE_CHECKING:
    from alexserve.engine.core import Engine

log = logging.getLogger(__name__)

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_CROPS = click.Choice(get_args(CropCount))
_show_server_messages = partial(show_messages, serving=True)
_coverage_option = click.option(
    "--coverage", type=float, default=COVERAGE, help="How often a prediction set must hold the true label."
)


def _engine_options(command: Command) -> Command:
    command = click.option("--precision", type=click.Choice(get_args(PrecisionChoice)), default="auto")(command)
    command = click.option("--device", type=click.Choice(get_args(DeviceChoice)), default="auto")(command)
    return click.option("--model", metavar="MODEL", help="[default: flowers]")(command)


def _engine(model: str | None, device: DeviceChoice, precision: PrecisionChoice) -> "closing[Engine]":
    from alexserve.catalog import BUILT_IN_NOTICE, find_models
    from alexserve.engine.core import Engine

    if model is None:
        log.info(BUILT_IN_NOTICE)
    engine = Engine(find_models([] if model is None else [model]), device, precision)
    log.info("Running on %s (%s) in %s", engine.device, engine.device_reason, engine.model().runner.precision)
    return closing(engine)


def _served(models: Sequence[str]) -> dict[str, Path]:
    from alexserve.catalog import BUILT_IN, BUILT_IN_NOTICE, find_models

    folders = find_models(models)
    if BUILT_IN in folders.values():
        log.info(BUILT_IN_NOTICE)
    return folders


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110})
@click.version_option(package_name="alexserve")
def commands() -> None:
    """Train an AlexNet, export it to ONNX and serve it.

    A MODEL is `flowers` (built in; knows five flowers), `imagenet` (1000 classes; downloaded on first use), or a
    folder that `train` or `export` wrote.
    """


@commands.command()
@model_argument
@settings_options(ServerSettings)
def serve(models: Sequence[str], **options: Any) -> None:
    """Serve models over HTTP. The first MODEL is the default one."""
    _show_server_messages()
    settings = ServerSettings.checked(options)
    from alexserve.app.server import run

    run(_served(models), settings, _show_server_messages)


@commands.command()
@model_argument
@settings_options(ClusterSettings)
def cluster(models: Sequence[str], **options: Any) -> None:
    """Serve models as replicas on a Ray cluster. Every node needs each MODEL at the same path."""
    _show_server_messages()
    settings = ClusterSettings.checked(options)
    if click.get_current_context().get_parameter_source("api_key") is click.core.ParameterSource.COMMANDLINE:
        raise click.UsageError("Ray records this command line and shows it: give the key as ALEXSERVE_API_KEY")
    prepare_for_ray(settings)
    try:
        from alexserve.app.cluster import run
    except ModuleNotFoundError as error:
        raise AlexserveError(
            f'a cluster needs {error.name}: in the alexserve checkout, run pip install ".[ray]"'
        ) from None
    run(_served(models), settings, _show_server_messages)


@commands.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@_engine_options
@click.option("--crops", type=_CROPS, help="Average ten crops, or use the centre.  [default: 10; 1 with --uncertainty]")
@click.option("--top-k", type=click.IntRange(1), default=TOP_K, help="How many labels to give for each picture.")
@_coverage_option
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
    **engine_options: Any,
) -> None:
    """Classify files, and folders to any depth. The exit status is 1 if any file was unreadable."""
    from alexserve.engine.questions import Predict, Uncertainty, seed_or_fresh
    from alexserve.listing import list_answers
    from alexserve.model.folders import find_pictures

    files = [str(file) for path in paths for file in (find_pictures(Path(path)) if Path(path).is_dir() else [path])]
    if not files:
        raise UnusableData(f"found no pictures in {', '.join(paths)}")
    with _engine(**engine_options) as engine:
        if uncertainty or samples is not None or seed is not None:
            samples = SAMPLES if samples is None else samples
            sampling = Uncertainty(engine.model(), crops or 1, top_k, coverage, samples, seed=seed_or_fresh(seed))
            list_answers(engine, sampling, files, output_format)
        else:
            list_answers(engine, Predict(engine.model(), crops or 10, top_k, coverage), files, output_format)


@commands.command()
@click.argument("data", type=_FOLDER)
@_engine_options
@click.option("--crops", type=_CROPS, default=10, help="Which answers the detailed figures are for.")
@_coverage_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@click.option("--report", type=click.Path(dir_okay=False, path_type=Path), help="Also write an HTML report here.")
def evaluate(
    data: Path, crops: CropCount, coverage: float, as_json: bool, report: Path | None, **engine_options: Any
) -> None:
    """Measure a model on labelled pictures.

    DATA has one folder for each class, named after its label, or a `val/` that does.
    """
    from alexserve.evaluation import terminal
    from alexserve.evaluation.report import require_report_path, write_report
    from alexserve.evaluation.scores import summarise
    from alexserve.evaluation.survey import survey

    if report:
        require_report_path(report)
    with _engine(**engine_options) as engine:
        findings = survey(engine, data, coverage)
    summary = summarise(findings, crops)
    print(summary.model_dump_json(indent=2) if as_json else "\n".join(terminal.lines(summary)))
    if report:
        write_report(report, findings, summary)
        log.info("Wrote %s", report)


commands.add_command(train)
commands.add_command(export)


def main() -> None:
    """Run a command. An error is one line on standard error."""
    show_messages()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # whatever the locale, every label and file name can be written
    try:
        sys.exit(commands(prog_name="alexserve", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        message, status = error.format_message(), error.exit_code
    except (AlexserveError, OSError) as error:
        message, status = str(error), 1
    print(f"alexserve: {printable(message)}", file=sys.stderr)
    sys.exit(status)
