"""The command line. Each command imports what it needs when it runs, which keeps `--help` quick."""

import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import click
from tqdm import tqdm

from alexserve.app.settings import Settings
from alexserve.console import show_messages
from alexserve.model.errors import AlexserveError, UnusableData
from alexserve.model.options import TOP_K, CropCount, DeviceChoice, PrecisionChoice, Preset
from alexserve.model.text import printable
from alexserve.settings_options import model_argument, settings_options

log = logging.getLogger(__name__)

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_out_option = click.option("--out", type=click.Path(path_type=Path), required=True, help="The model folder to write.")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110})
@click.version_option(package_name="alexserve")
def commands() -> None:
    """Train an AlexNet, export it to ONNX and serve it.

    A MODEL is `flowers` (built in; knows five flowers), `imagenet` (1000 classes; downloaded on first use), or a
    folder that `train` or `export` wrote.
    """


@commands.command()
@model_argument
@settings_options
def serve(models: Sequence[str], **options: Any) -> None:  # noqa: ANN401
    """Serve models over HTTP. The first MODEL is the default one."""
    show_messages(timestamps=True)
    settings = Settings.checked(options)
    from alexserve.app.server import run
    from alexserve.catalog import BUILT_IN, BUILT_IN_NOTICE, find_models

    folders = find_models(models)
    if BUILT_IN in folders.values():
        log.info(BUILT_IN_NOTICE)
    run(folders, settings)


@commands.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--model", metavar="MODEL", help="[default: flowers]")
@click.option(
    "--crops", type=click.Choice(get_args(CropCount)), default=10, help="Average ten crops, or use the centre."
)
@click.option("--top-k", type=click.IntRange(1), default=TOP_K, help="How many labels to give for each picture.")
@click.option("--device", type=click.Choice(get_args(DeviceChoice)), default="auto")
@click.option("--precision", type=click.Choice(get_args(PrecisionChoice)), default="auto")
@click.option("--format", "output_format", type=click.Choice(["table", "jsonl", "csv"]), default="table")
def predict(
    paths: Sequence[str],
    model: str | None,
    crops: CropCount,
    top_k: int,
    device: DeviceChoice,
    precision: PrecisionChoice,
    output_format: str,
) -> None:
    """Classify files, and folders to any depth. The exit status is 1 if any file was unreadable."""
    from alexserve.catalog import BUILT_IN_NOTICE
    from alexserve.classifier import Classifier
    from alexserve.engine.results import Failure, Result
    from alexserve.listing import FORMATS
    from alexserve.model.folders import find_pictures

    files = [str(file) for path in paths for file in (find_pictures(Path(path)) if Path(path).is_dir() else [path])]
    if not files:
        raise UnusableData(f"found no pictures in {', '.join(paths)}")
    if model is None:
        log.info(BUILT_IN_NOTICE)
    failures = 0

    def counting_failures(answers: Iterator[Result | Failure]) -> Iterator[Result | Failure]:
        nonlocal failures
        for answer in tqdm(answers, total=len(files), unit="picture", leave=False, disable=None):
            failures += isinstance(answer, Failure)
            yield answer

    with Classifier(model, device=device, precision=precision) as classifier:
        log.info("Running on %s (%s) in %s", classifier.device, classifier.device_reason, classifier.precision)
        write = tqdm.write if sys.stdout.isatty() else print  # redrawing the bar for each line is slow
        for line in FORMATS[output_format](counting_failures(classifier.stream(files, crops=crops, top_k=top_k))):
            write(line)
    if failures:
        raise AlexserveError(f"{failures} of {len(files)} files could not be read")


@commands.command()
@click.argument("data", type=_FOLDER)
@_out_option
@click.option("--arch", type=click.Choice(get_args(Preset)), default="compact")
@click.option("--epochs", type=click.IntRange(1), default=60)
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), default=0)
def train(data: Path, out: Path, arch: Preset, epochs: int, seed: int) -> None:
    """Train a model from scratch, and export it.

    DATA has one folder for each class, or `train/` and `val/` that each do.
    """
    from alexserve.catalog import require_train_extra

    require_train_extra("Training")
    from alexserve.export.jobs import train_and_export

    train_and_export(data, out, arch, epochs, seed)


@commands.command()
@click.argument("source")
@_out_option
@click.option("--data", type=_FOLDER, help="Held-out pictures, one folder for each class, to check int8 on.")
@click.option("--labels", type=click.Path(dir_okay=False, path_type=Path), help="A state dict's labels, one to a line.")
def export(source: str, out: Path, data: Path | None, labels: Path | None) -> None:
    """Turn weights into a model folder, checked against PyTorch.

    SOURCE is `imagenet`, a training folder, or a state dict in torchvision's AlexNet layout.
    """
    from alexserve.catalog import require_train_extra

    require_train_extra("Exporting")
    from alexserve.export.jobs import export_source

    export_source(source, out, data, labels)


def main() -> None:
    """Run a command. An error is one line on standard error."""
    show_messages()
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
