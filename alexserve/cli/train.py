"""`alexserve train` and `alexserve export`: the commands that need PyTorch."""

from pathlib import Path
from typing import Any, get_args

import click

from alexserve.cli.options import FOLDER
from alexserve.options import Preset

_FILE = click.Path(dir_okay=False, path_type=Path)
_out_option = click.option("--out", type=click.Path(path_type=Path), required=True, help="The model folder to write.")
_other_option = click.option(
    "--other", type=FOLDER, help="Unlabelled images outside the classes. They improve novelty detection."
)


@click.command()
@click.argument("data", type=FOLDER)
@_out_option
@_other_option
@click.option("--arch", type=click.Choice(get_args(Preset)), help="[default: compact, or that of --init]")
@click.option("--init", metavar="MODEL|FILE", help="Fine-tune these weights: a model, or a state dict.")
@click.option("--recipe", type=_FILE, help="A TOML file of changes to the default recipe.")
@click.option("--epochs", type=click.IntRange(1), help="[default: the recipe's]")
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), help="[default: 0]")
@click.option("--resume", is_flag=True, help="Continue the unfinished run in --out.")
def train(data: Path, out: Path, other: Path | None, resume: bool, **options: Any) -> None:
    """Train or fine-tune a model, and export it.

    DATA has one folder for each class, or `train/` and `val/` with that layout.
    """
    from alexserve.catalog import require_train_extra

    require_train_extra("Training")
    from alexserve.model.training.config import TrainingOptions
    from alexserve.workflows import train_and_export

    train_and_export(data, out, TrainingOptions(**options), resume, other)


@click.command()
@click.argument("source")
@_out_option
@click.option("--data", type=FOLDER, help="Held-out images, one folder for each class, to calibrate on.")
@_other_option
@click.option("--labels", type=_FILE, help="A text file of labels for a state dict, one per line.")
def export(source: str, out: Path, data: Path | None, other: Path | None, labels: Path | None) -> None:
    """Turn weights into a model folder, checked against PyTorch.

    SOURCE is a MODEL to recalibrate, a training folder, or a state dict in torchvision's AlexNet layout.
    """
    from alexserve.catalog import require_train_extra

    require_train_extra("Exporting")
    from alexserve.workflows import export_source

    export_source(source, out, data, labels, other)
