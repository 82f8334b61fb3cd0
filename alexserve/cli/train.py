"""`alexserve train`."""

from typing import Any, get_args

import click

from alexserve.cli.options import FILE, FOLDER, normalisation_options, other_option, out_option
from alexserve.options import Preset


@click.command()
@click.argument("data", type=FOLDER)
@out_option
@other_option
@click.option("--arch", type=click.Choice(get_args(Preset)), help="[default: compact, or that of --init]")
@click.option("--init", metavar="MODEL|FILE", help="Fine-tune these weights: a model, or a state dict.")
@normalisation_options
@click.option("--recipe", type=FILE, help="A TOML file of changes to the default recipe.")
@click.option("--epochs", type=click.IntRange(1), help="[default: the recipe's]")
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), help="[default: 0]")
@click.option("--resume", is_flag=True, help="Continue the unfinished run in --out.")
def train(**options: Any) -> None:
    """Train or fine-tune a model, and export it.

    DATA has one folder for each class, or `train/` and `val/` with that layout.
    """
    from alexserve.workflows import training

    training.train(**options)
