"""Roughly how long a network takes over an image, from a count of its multiplications."""

from typing import Final

from alexserve.engine.masks import Passes
from alexserve.engine.runtime import Device
from alexserve.model.architecture import POOL_STRIDE, Architecture
from alexserve.model.geometry import CROP_SIZE
from alexserve.model.options import Precision

_MULTIPLICATIONS_A_SECOND: Final = {
    ("cpu", "int8"): 3e11,
    ("cpu", "fp32"): 6e10,
    ("cuda", "fp16"): 1e13,
    ("cuda", "fp32"): 3e12,
}
"""For one core, or one card. Costs only decide who waits for whom, so these may be out by a few times."""
_LEAST_SECONDS: Final = 0.0005


class NetworkCost:
    def __init__(self, architecture: Architecture, classes: int, device: Device, precision: Precision) -> None:
        rate, hidden = _MULTIPLICATIONS_A_SECOND[device, precision], architecture.hidden_width
        self._trunk_seconds = _trunk_multiplications(architecture) / rate
        self._head_seconds = hidden * (architecture.feature_count + hidden + classes) / rate

    def seconds(self, passes: Passes) -> float:
        return _LEAST_SECONDS + passes.crops * (self._trunk_seconds + passes.number * self._head_seconds)


def _trunk_multiplications(architecture: Architecture) -> int:
    total, side, channels = 0, CROP_SIZE, 3
    for stage in architecture.stages:
        side = (side + 2 * stage.padding - stage.kernel) // stage.stride + 1
        total += (side * stage.kernel) ** 2 * channels * stage.width // stage.groups
        side, channels = side // POOL_STRIDE if stage.pool else side, stage.width
    return total
