"""Networks with a preset's structure and a fraction of its width, which export and run in a moment."""

import torch
import torchvision

from alexserve.model.architecture import PRESETS
from tests.conftest import untrained_checkpoint


def narrow_checkpoint(preset, **options):
    stages = tuple(stage.model_copy(update={"width": stage.width // 4}) for stage in PRESETS[preset].stages)
    return untrained_checkpoint(preset, stages=stages, hidden_width=256, **options)


def in_torchvision(network):
    """torchvision's own AlexNet, with its own strides and padding, holding these narrower weights."""
    with torch.device("meta"):
        theirs = torchvision.models.alexnet()
    for name, weight in network.state_dict().items():
        layer, _, kind = name.rpartition(".")
        setattr(theirs.get_submodule(layer), kind, torch.nn.Parameter(weight))
    return theirs.eval()
