"""`alexserve train`."""

from typing import Any, get_args

import click

from alexserve.cli.options import DATA, FILE, normalisation_options, other_option, out_option
from alexserve.options import Preset


@click.command()
@click.argument("data", type=DATA, nargs=-1, required=True)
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

    DATA is a folder with one folder for each class, or with splits that each have those; a zip or tar of one; or a CSV
    of paths and labels. Where several hold the same image, the last one's label is used.
    """
    from alexserve.workflows import training

    training.train(**options)
