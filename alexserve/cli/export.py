"""`alexserve export`."""

from typing import Any, get_args

import click

from alexserve.cli.options import DATA, FILE, normalisation_options, other_option, out_option
from alexserve.options import ChannelOrder, Interpolation


@click.command()
@click.argument("source")
@out_option
@click.option("--data", type=DATA, help="Held-out images to calibrate on: a folder, a zip or tar, or a CSV.")
@other_option
@click.option("--labels", type=FILE, help="The labels of a state dict or an ONNX file: one per line, or JSON.")
@normalisation_options
@click.option("--size", type=int, help="ONNX: the side of a crop.  [default: the graph's own, or else 224]")
@click.option("--crop-share", type=float, help="ONNX: a crop's share of the image's short side.  [default: 0.875]")
@click.option("--interpolation", type=click.Choice(get_args(Interpolation)), help="ONNX.  [default: bilinear]")
@click.option("--channel-order", type=click.Choice(get_args(ChannelOrder)), help="ONNX.  [default: rgb]")
@click.option("--squash", is_flag=True, help="ONNX: scale images to a square, instead of cutting one out.")
def export(**options: Any) -> None:
    """Turn weights into a checked model folder.

    SOURCE is a MODEL to recalibrate, a training folder, a state dict in torchvision's AlexNet layout, timm:NAME, or an
    .onnx file of any image classifier. An .onnx file needs --labels, --mean and --std.
    """
    from alexserve.workflows.exporting import export_model

    export_model(**options)
