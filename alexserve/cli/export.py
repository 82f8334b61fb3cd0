"""`alexserve export`."""

from typing import Any

import click

from alexserve.cli.options import FILE, FOLDER, normalisation_options, other_option, out_option


@click.command()
@click.argument("source")
@out_option
@click.option("--data", type=FOLDER, help="Held-out images, one folder for each class, to calibrate on.")
@other_option
@click.option("--labels", type=FILE, help="The labels of a state dict: one per line, or JSON.")
@normalisation_options
def export(**options: Any) -> None:
    """Turn weights into a model folder, checked against PyTorch.

    SOURCE is a MODEL to recalibrate, a training folder, or a state dict in torchvision's AlexNet layout.
    """
    from alexserve.workflows.exporting import export_model

    export_model(**options)
