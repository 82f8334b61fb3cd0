"""AlexNet as plain data, from which the PyTorch network and every ONNX graph are built."""

import math
from collections.abc import Mapping
from typing import Final, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from alexserve.options import Preset
from alexserve.storage import Record

Activation = Literal["relu", "tanh"]
Weights = Mapping[str, NDArray[np.float32]]
"""By name: `conv1.weight` [out, in, height, width], `fc6.weight` [out, in], `conv1.bias` and so on."""

POOL_STRIDE: Final = 2
FINAL_MAP_SIZE: Final = 6
DENSE_LAYERS: Final = ("fc6", "fc7", "fc8")

# The paper's local response normalisation. Unlike the paper, torch and ONNX divide alpha by the window size.
LRN_SIZE: Final = 5
LRN_ALPHA: Final = 1e-4 * LRN_SIZE
LRN_BETA: Final = 0.75
LRN_BIAS: Final = 2.0


class Stage(Record):
    """A convolution and its activation, optionally followed by local response normalisation and max pooling."""

    name: str
    width: int
    kernel: int
    stride: int
    padding: int
    groups: int
    lrn: bool
    pool: bool

    @property
    def lrn_name(self) -> str:
        return f"{self.name}.lrn"


class Architecture(Record):
    preset: str
    stages: tuple[Stage, ...]
    batch_norm: bool
    """Only while training: export folds it into the convolutions."""
    hidden_width: int
    dropout: float = Field(ge=0, lt=1)
    dropout_position: Literal["before", "after"]
    """Whether dropout comes before or after each of the two hidden layers."""
    activation: Activation = "relu"
    pool_size: Literal[2, 3] = 3
    """At a stride of 2, windows of 3 overlap. Either size gives maps of the same shape."""

    @property
    def feature_count(self) -> int:
        return self.stages[-1].width * FINAL_MAP_SIZE**2

    @property
    def total_stride(self) -> int:
        """How many pixels apart the cells of the last feature map are."""
        return math.prod(stage.stride * (POOL_STRIDE if stage.pool else 1) for stage in self.stages)

    @property
    def dropped_inputs(self) -> dict[str, int]:
        """The two dense layers whose inputs are dropped out, and how many inputs each has."""
        if self.dropout_position == "before":
            return {"fc6": self.feature_count, "fc7": self.hidden_width}
        return {"fc7": self.hidden_width, "fc8": self.hidden_width}


def _stages(*widths: int, groups: int = 1, lrn: bool = False) -> tuple[Stage, ...]:
    first, second, third, fourth, fifth = widths
    return (
        Stage(name="conv1", width=first, kernel=11, stride=4, padding=2, groups=1, lrn=lrn, pool=True),
        Stage(name="conv2", width=second, kernel=5, stride=1, padding=2, groups=groups, lrn=lrn, pool=True),
        Stage(name="conv3", width=third, kernel=3, stride=1, padding=1, groups=1, lrn=False, pool=False),
        Stage(name="conv4", width=fourth, kernel=3, stride=1, padding=1, groups=groups, lrn=False, pool=False),
        Stage(name="conv5", width=fifth, kernel=3, stride=1, padding=1, groups=groups, lrn=False, pool=True),
    )


PRESETS: Final[dict[Preset, Architecture]] = {
    "compact": Architecture(
        preset="compact",
        stages=_stages(32, 96, 192, 128, 128),
        batch_norm=True,
        hidden_width=256,
        dropout=0.3,
        dropout_position="before",
    ),
    "paper": Architecture(
        preset="paper",
        stages=_stages(96, 256, 384, 384, 256, groups=2, lrn=True),
        batch_norm=False,
        hidden_width=4096,
        dropout=0.5,
        dropout_position="after",
    ),
    "torchvision": Architecture(
        preset="torchvision",
        stages=_stages(64, 192, 384, 256, 256),
        batch_norm=False,
        hidden_width=4096,
        dropout=0.5,
        dropout_position="before",
    ),
}
