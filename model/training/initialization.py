"""Weight initialisation, for training from scratch and for fine-tuning."""

import math
from typing import Final

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from alexserve.images.preprocessing import Preprocessing
from alexserve.model.architecture import FINAL_MAP_SIZE, Architecture
from alexserve.model.checkpoint import Checkpoint
from alexserve.model.network import AlexNet
from alexserve.model.training.data import ColourStatistics
from alexserve.model.training.recipe import Initialization

_CELLS: Final = FINAL_MAP_SIZE**2
_PAPER_BIASES: Final = (0, 1, 0, 1, 1, 1, 1, 0)
_PAPER_FAN_INS: Final = (363, 1200, 2304, 1728, 1728, 9216, 4096, 4096)
_LOGIT_MARGIN: Final = 5.0
_RIDGE_PENALTY: Final = 1.0
_MIN_STD: Final = 0.01  # avoids dividing by zero for images of one flat colour


def preprocessing_for(start: Initialization, colours: ColourStatistics) -> Preprocessing:
    std = np.sqrt(colours.covariance.diagonal().clip(_MIN_STD**2)).round(4)
    if start.pixels == "subtract-mean":  # the paper's weights and rate are sized for pixels that run from 0 to 255
        std = np.full(3, 1 / 255)
    return Preprocessing(mean=colours.mean.round(4).tolist(), std=std.tolist())


def fresh_network(architecture: Architecture, classes: int, start: Initialization) -> AlexNet:
    network = AlexNet(architecture, classes)
    if start.weights == "paper":
        _init_paper(network)
    elif start.weights == "he":
        _init_he(network)
    return network


def adapted_network(origin: Checkpoint, architecture: Architecture, labels: tuple[str, ...]) -> AlexNet:
    """The origin's weights, with a new last layer unless the labels are the same."""
    network, state = AlexNet(architecture, len(labels)), origin.network.state_dict()
    if labels != origin.labels:
        last = network.named_layers()["fc8"]
        state |= {f"classifier.6.{name}": 0 * values for name, values in last.state_dict().items()}
    network.load_state_dict(state)
    return network


@torch.no_grad()
def fit_last_layer(layer: nn.Linear, features: Tensor, classes: Tensor) -> None:
    """A ridge regression on frozen features, so that fine-tuning starts near its goal and needs fewer steps."""
    targets = _LOGIT_MARGIN * nn.functional.one_hot(classes, layer.out_features).double()
    centred = (features := features.double()) - features.mean(0)
    gram = centred @ centred.T  # there are fewer images than features
    gram.diagonal().add_(_RIDGE_PENALTY * gram.diagonal().mean() + 1e-9)
    weight = torch.linalg.solve(gram, targets - targets.mean(0)).T @ centred
    layer.weight.copy_(weight)
    layer.bias.copy_(targets.mean(0) - weight @ features.mean(0))


def freeze_convolutions(network: AlexNet, count: int) -> None:
    for layer in list(network.named_layers().values())[:count]:
        layer.requires_grad_(False)


def tie_positions(network: AlexNet) -> None:
    parametrize.register_parametrization(network.named_layers()["fc6"], "weight", _TiedPositions())


def _init_paper(network: AlexNet) -> None:
    """Normal weights with std 0.01, rescaled by fan-in for layers whose width differs from the paper's."""
    for layer, bias, fan_in in zip(network.named_layers().values(), _PAPER_BIASES, _PAPER_FAN_INS, strict=True):
        nn.init.normal_(layer.weight, std=0.01 * math.sqrt(fan_in / layer.weight[0].numel()))
        if layer.bias is not None:
            nn.init.constant_(layer.bias, bias)


def _init_he(network: AlexNet) -> None:
    *hidden, last = network.named_layers().values()
    for layer in hidden:
        nn.init.kaiming_normal_(layer.weight, nonlinearity=network.architecture.activation)
    nn.init.normal_(last.weight, std=0.001)  # so that the first predictions are near uniform


class _TiedPositions(nn.Module):
    """Shares fc6's weights across positions, which equals global average pooling. Small datasets overfit less."""

    def forward(self, weight: Tensor) -> Tensor:
        return (weight / _CELLS)[..., None].expand(-1, -1, _CELLS).flatten(1)

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight.view(len(weight), -1, _CELLS).sum(-1)
