"""Where an int8 trunk keeps a layer's uint8 values, and how the next layer reads them.

The transposes around each operator cost nothing: ONNX Runtime cancels them against its channels-last kernels. Naming
those kernels here would escape its guard against saturation on CPUs without VNNI.
"""

from abc import ABC, abstractmethod
from typing import Final

import numpy as np

from alexserve.engine.graph import Floats, Graph, integers
from alexserve.engine.windows import Layout, Rows
from alexserve.model.geometry import CROP_SIZE, CROPS

Geometry = dict[str, list[int]]
"""The attributes of a convolution or a pooling."""

_CHANNELS_FIRST: Final = [0, 3, 1, 2]
_CHANNELS_LAST: Final = [0, 2, 3, 1]


class FeatureMaps(ABC):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.values = self._channels_first(graph.input)
        self.channels = 3

    @abstractmethod
    def regroup_pixels(self, block: int, padding: int, colour: Floats) -> None:
        """Pad each crop with `colour`, and make each square of `block` pixels one position of many channels."""

    @abstractmethod
    def windows(self, size: int, stride: int, padding: int) -> Geometry:
        """Get `values` ready for an operator with such windows, whose result is then to replace them."""

    @abstractmethod
    def of_each_crop(self) -> str:
        """[crops, channels, height, width]"""

    @abstractmethod
    def replace_rows(self, rows: str) -> None: ...

    def rows(self) -> str:
        """[positions, channels]"""
        channels_last = self._graph("Transpose", self.values, perm=_CHANNELS_LAST)
        return self._graph("Reshape", channels_last, integers(-1, self.channels))

    def _channels_first(self, value: str) -> str:
        return self._graph("Transpose", value, perm=_CHANNELS_FIRST)


class OfTheCentre(FeatureMaps):
    """One crop repeats no window, and an ordinary image spares it the copying that `OfTenCrops` does."""

    _side = CROP_SIZE

    def regroup_pixels(self, block: int, padding: int, colour: Floats) -> None:
        graph, corner, side = self._graph, integers(CROPS[0].top, CROPS[0].left), CROP_SIZE + 2 * padding
        x = graph("Slice", graph.input, corner, corner + CROP_SIZE, integers(1, 2))
        for axis, shape in [(2, (1, CROP_SIZE, padding, 3)), (1, (1, padding, side, 3))]:
            border = graph.constant(np.full(shape, colour, np.uint8))
            x = graph("Concat", border, x, border, axis=axis)
        self._side, self.channels = side // block, 3 * block * block
        x = graph("Reshape", x, integers(self._side, block, self._side, 3 * block))
        self.replace_rows(graph("Transpose", x, perm=[0, 2, 1, 3]))

    def windows(self, size: int, stride: int, padding: int) -> Geometry:
        self._side = (self._side + 2 * padding - size) // stride + 1
        return {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [padding] * 4}

    def of_each_crop(self) -> str:
        return self.values

    def replace_rows(self, rows: str) -> None:
        shape = integers(1, self._side, self._side, self.channels)
        self.values = self._channels_first(self._graph("Reshape", rows, shape))


class OfTenCrops(FeatureMaps):
    """A table with one row for each distinct position: see `windows.py`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._layout = Layout.of_pixels()

    def regroup_pixels(self, block: int, padding: int, colour: Floats) -> None:
        self.windows(block, block, padding, colour)
        self.channels *= block * block

    def windows(self, size: int, stride: int, padding: int, padding_value: Floats | int = 0) -> Geometry:
        """Lay each distinct window out as one line of an image, [1, channels, windows, size * size]."""
        rows = self.rows()
        if padding:
            rows = self._graph("Concat", rows, np.full((1, self.channels), padding_value, np.uint8), axis=0)
        windows, self._layout = self._layout.windows(size, stride, padding)
        self.values = self._look_up(rows, windows[None])
        return {"kernel_shape": [1, size * size]}

    def of_each_crop(self) -> str:
        return self._look_up(self.rows(), self._layout.rows)

    def replace_rows(self, rows: str) -> None:
        self.values = self._channels_first(self._graph("Reshape", rows, integers(1, 1, -1, self.channels)))

    def _look_up(self, rows: str, indices: Rows) -> str:
        return self._channels_first(self._graph("Gather", rows, indices))
