"""`alexserve export`."""

from typing import Any

import click

from alexserve.cli.options import DATA, FILE, normalisation_options, other_option, out_option


@click.command()
@click.argument("source")
@out_option
@click.option("--data", type=DATA, help="Held-out images to calibrate on: a folder, a zip or tar, or a CSV.")
@other_option
@click.option("--labels", type=FILE, help="The labels of a state dict: one per line, or JSON.")
@normalisation_options
def export(**options: Any) -> None:
    """Turn weights into a model folder, checked against PyTorch.

    SOURCE is a MODEL to recalibrate, a training folder, or a state dict in torchvision's AlexNet layout.
    """
    from alexserve.workflows.exporting import export_model

    export_model(**options)
