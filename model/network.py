"""The PyTorch AlexNet. Its state dict has torchvision's keys for the `torchvision` preset."""

from collections.abc import Iterator

import torch
from loky import cpu_count
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from alexserve.images.preprocessing import Preprocessing
from alexserve.model.architecture import (
    DENSE_LAYERS,
    LRN_ALPHA,
    LRN_BETA,
    LRN_BIAS,
    LRN_SIZE,
    POOL_STRIDE,
    Architecture,
)


class AlexNet(nn.Module):
    def __init__(self, architecture: Architecture, classes: int) -> None:
        super().__init__()
        self.architecture = architecture
        self.features = nn.Sequential(*_convolutions(architecture))
        self.classifier = nn.Sequential(*_head(architecture, classes))

    def forward(self, crops: Tensor) -> Tensor:
        return self.logits_and_map(crops)[0]

    def logits_and_map(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, and the last convolution's output before its pooling and activation."""
        end = max(n for n, layer in enumerate(self.features, 1) if isinstance(layer, nn.Conv2d | nn.BatchNorm2d))
        last_map = self.features[:end](crops)
        return self.classifier(self.features[end:](last_map).flatten(1)), last_map

    def named_layers(self) -> dict[str, nn.Conv2d | nn.Linear]:
        """The layers that have weights, from conv1 to fc8."""
        names = [*(stage.name for stage in self.architecture.stages), *DENSE_LAYERS]
        layers = [layer for layer in self.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
        return dict(zip(names, layers, strict=True))

    def plain_state_dict(self) -> dict[str, Tensor]:
        """The state dict, with ordinary weights in place of any that are tied for training."""
        state = {name: tensor for name, tensor in self.state_dict().items() if ".parametrizations." not in name}
        return state | {
            f"{name}.weight": layer.weight.detach() for name, layer in self.named_modules() if is_parametrized(layer)
        }


class LocalResponseNorm(nn.Module):
    """Sums neighbouring channels with a banded matrix product, which is many times faster than PyTorch's layer."""

    def forward(self, x: Tensor) -> Tensor:
        channels = torch.arange(x.shape[1], device=x.device)
        band = ((channels[:, None] - channels).abs() <= LRN_SIZE // 2) * (LRN_ALPHA / LRN_SIZE)
        squares = nn.functional.conv2d(x * x, band.to(x.dtype)[..., None, None])
        return x * (-LRN_BETA * (LRN_BIAS + squares).log()).exp()  # a fractional pow() is slower than log() and exp()


def _convolutions(architecture: Architecture) -> Iterator[nn.Module]:
    channels = 3
    for stage in architecture.stages:
        bias = not architecture.batch_norm
        yield nn.Conv2d(channels, stage.width, stage.kernel, stage.stride, stage.padding, 1, stage.groups, bias)
        if architecture.batch_norm:
            yield nn.BatchNorm2d(stage.width)
        pool = [nn.MaxPool2d(architecture.pool_size, POOL_STRIDE)] if stage.pool else []
        # A monotonic activation commutes with max pooling, and pooling first leaves it a quarter of the values.
        activation = _activation(architecture)
        yield from [activation, LocalResponseNorm(), *pool] if stage.lrn else [*pool, activation]
        channels = stage.width


def _head(architecture: Architecture, classes: int) -> Iterator[nn.Module]:
    for inputs in (architecture.feature_count, architecture.hidden_width):
        hidden = [nn.Linear(inputs, architecture.hidden_width), _activation(architecture)]
        dropout = nn.Dropout(architecture.dropout)
        yield from [dropout, *hidden] if architecture.dropout_position == "before" else [*hidden, dropout]
    yield nn.Linear(architecture.hidden_width, classes)


def _activation(architecture: Architecture) -> nn.Module:
    return nn.ReLU(inplace=True) if architecture.activation == "relu" else nn.Tanh()


def limit_threads() -> None:
    """Unlike PyTorch, loky respects a container's CPU quota."""
    torch.set_num_threads(min(torch.get_num_threads(), cpu_count()))


def normalise(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Turn [N, 3, H, W] values from 0 to 255 into the network's input."""
    scaling = 255 * torch.tensor([preprocessing.mean, preprocessing.std]).view(2, 3, 1, 1)
    mean, std = scaling.to(pixels.device, non_blocking=True).unbind()  # a blocking copy would wait for a GPU's work
    return (pixels - mean) / std
