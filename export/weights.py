"""What the ONNX graphs need from a PyTorch network: its weights by layer, and the size of its activations."""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from alexserve.model.architecture import Weights
from alexserve.model.network import AlexNet, LocalResponseNorm


def folded_weights(network: AlexNet) -> Weights:
    """The weights by layer name, with any batch norm folded into its convolution."""
    convolutions = [
        fuse_conv_bn_eval(layer, following) if isinstance(following, nn.BatchNorm2d) else layer
        for layer, following in pairwise(network.features)
        if isinstance(layer, nn.Conv2d)
    ]
    dense = [layer for layer in network.classifier if isinstance(layer, nn.Linear)]
    return {
        f"{name}.{kind}": parameter.detach().numpy()
        for name, layer in zip(network.named_layers(), [*convolutions, *dense], strict=True)
        for kind, parameter in layer.named_parameters()
    }


@torch.no_grad()
def activation_ranges(network: AlexNet, batches: Iterable[Tensor]) -> dict[str, float]:
    """The largest value after each convolution's activation, and after each local response normalisation."""
    names = [
        name
        for stage in network.architecture.stages
        for name in ([stage.name, stage.lrn_name] if stage.lrn else [stage.name])
    ]
    ranges = dict.fromkeys(names, 1e-6)  # a layer that never fires still needs a scale
    for x in batches:
        upcoming = iter(names)
        for layer in network.features:
            x = layer(x)
            if isinstance(layer, nn.ReLU | nn.Tanh | LocalResponseNorm):
                name = next(upcoming)
                ranges[name] = max(ranges[name], float(x.max()))
    return ranges
