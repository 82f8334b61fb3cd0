"""The memory layouts of the uint8 feature maps in the int8 convolutions.

The transposes around each operator cost nothing: ONNX Runtime cancels them against its channels-last kernels. Using
those kernels directly would bypass its guard against saturation on CPUs without VNNI.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from alexserve.engine.backends.graph_builder import Graph, integers
from alexserve.engine.backends.interface import Floats
from alexserve.engine.backends.quantisation import Int8Weights
from alexserve.images.preprocessing import CROP_SIZE, CROPS, IMAGE_SIZE
from alexserve.model.architecture import Stage

Rows = NDArray[np.int32]
Geometry = dict[str, list[int]]
"""The attributes of a convolution or a pooling."""
Convolution = Callable[[str, Int8Weights, Geometry], str]
"""Appends the convolution of a value with kernels, [out, in, 1, taps], and returns its output."""

_CHANNELS_FIRST: Final = [0, 3, 1, 2]
_CHANNELS_LAST: Final = [0, 2, 3, 1]


@dataclass(frozen=True)
class Layout:
    """Maps each position of each crop to a row in a layer's table of activations.

    Overlapping crops repeat most of their windows, so the table has one row for each distinct position. Two positions
    share a row only if their windows cover the same rows of the layer below, padding included. The result is therefore
    exactly that of running each crop by itself.
    """

    rows: Rows
    """[crops, height, width]"""
    row_count: int

    @classmethod
    def of_pixels(cls) -> "Layout":
        pixels = np.arange(IMAGE_SIZE**2).reshape(IMAGE_SIZE, IMAGE_SIZE)
        return cls(np.array([crop.of(pixels) for crop in CROPS], np.int32), pixels.size)

    def windows(self, size: int, stride: int, padding: int) -> tuple[Rows, "Layout"]:
        """Return the input rows of each distinct window, [windows, size * size], and the layout of the output layer.

        Padding reads row `row_count`, one past the table's end.
        """
        padded = np.pad(self.rows, [(0, 0), (padding, padding), (padding, padding)], constant_values=self.row_count)
        all_windows = sliding_window_view(padded, (size, size), axis=(1, 2))[:, ::stride, ::stride]
        distinct, rows = np.unique(all_windows.reshape(-1, size * size), axis=0, return_inverse=True)
        return distinct, Layout(rows.reshape(all_windows.shape[:3]).astype(np.int32), len(distinct))

    def reordered(self, order: NDArray[np.intp]) -> "Layout":
        """The layout of `table[order]`."""
        return Layout(np.argsort(order).astype(np.int32)[self.rows], self.row_count)


class FeatureMaps(ABC):
    values: str

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.channels = 3

    @abstractmethod
    def regroup_pixels(self, block: int, padding: int, colour: Floats) -> None:
        """Pad each crop with `colour`, then do space-to-depth: each `block` x `block` square becomes one position."""

    @abstractmethod
    def windows(self, size: int, stride: int, padding: int) -> Geometry:
        """Arrange `values` for a convolution or pooling and return its attributes. Its output replaces `values`."""

    @abstractmethod
    def per_crop(self) -> str:
        """[crops, channels, height, width]"""

    @abstractmethod
    def replace_rows(self, rows: str) -> None: ...

    def convolve(self, convolution: Convolution, kernels: Int8Weights, stage: Stage) -> None:
        geometry = self.windows(stage.kernel, stage.stride, stage.padding)
        self.values = convolution(self.values, kernels, geometry)

    def rows(self) -> str:
        """[positions, channels]"""
        channels_last = self._graph("Transpose", self.values, perm=_CHANNELS_LAST)
        return self._graph("Reshape", channels_last, integers(-1, self.channels))

    def _channels_first(self, value: str) -> str:
        return self._graph("Transpose", value, perm=_CHANNELS_FIRST)


class CentreCropMaps(FeatureMaps):
    """An ordinary image layout. A single crop has no repeated windows, so it needs no gathering."""

    _side = CROP_SIZE

    def regroup_pixels(self, block: int, padding: int, colour: Floats) -> None:
        graph, corner, side = self._graph, integers(CROPS[0].top, CROPS[0].left), CROP_SIZE + 2 * padding
        x = graph("Slice", graph.input, corner, corner + CROP_SIZE, integers(1, 2))
        for axis, shape in [(2, (1, CROP_SIZE, padding, 3)), (1, (1, padding, side, 3))]:
            border = graph.constant(np.full(shape, colour, np.uint8))
            x = graph("Concat", border, x, border, axis=axis)
        self._side, self.channels = side // block, 3 * block * block
        # This transposes axes 1 and 2. ONNX Runtime's Gather does so in half the time of its Transpose.
        order = np.arange(self._side**2 * block, dtype=np.int32).reshape(self._side, block, -1).swapaxes(1, 2)
        self.replace_rows(graph("Gather", graph("Reshape", x, integers(-1, 3 * block)), order))

    def windows(self, size: int, stride: int, padding: int) -> Geometry:
        self._side = (self._side + 2 * padding - size) // stride + 1
        return {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [padding] * 4}

    def per_crop(self) -> str:
        return self.values

    def replace_rows(self, rows: str) -> None:
        shape = integers(1, self._side, self._side, self.channels)
        self.values = self._channels_first(self._graph("Reshape", rows, shape))


class TenCropMaps(FeatureMaps):
    """A table with one row for each distinct position: see `Layout`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.values, self._layout = self._channels_first(graph.input), Layout.of_pixels()

    def regroup_pixels(self, block: int, padding: int, colour: Floats) -> None:
        self.windows(block, block, padding, colour)
        self.channels *= block * block

    def windows(self, size: int, stride: int, padding: int, padding_value: Floats | int = 0) -> Geometry:
        """Lay each distinct window out as one line of an image, [1, channels, windows, size * size]."""
        rows = self._padded_rows(padding_value) if padding else self.rows()
        windows, self._layout = self._layout.windows(size, stride, padding)
        self.values = self._gather(rows, windows[None])
        return {"kernel_shape": [1, size * size]}

    def convolve(self, convolution: Convolution, kernels: Int8Weights, stage: Stage) -> None:
        """The windows along each edge get a convolution of their own, without the taps that read only padding."""
        # With an odd number of channels, leaving out taps would change which weights are added as a pair.
        if not stage.padding or kernels.shape[1] % 2:
            super().convolve(convolution, kernels, stage)
            return
        rows, padding_row = self._padded_rows(0), self._layout.row_count
        windows, layout = self._layout.windows(stage.kernel, stage.stride, stage.padding)
        tap_sets, edges = np.unique(_taps_to_keep(windows != padding_row, stage.kernel), axis=0, return_inverse=True)
        edges = edges.ravel()  # NumPy 2.0.0 gives a column
        parts = []
        for edge, taps in enumerate(tap_sets):
            values = self._gather(rows, windows[edges == edge][None, :, taps])
            parts.append(convolution(values, kernels[..., taps], {"kernel_shape": [1, int(taps.sum())]}))
        self.values = self._graph("Concat", *parts, axis=2)
        self._layout = layout.reordered(np.argsort(edges, kind="stable"))

    def per_crop(self) -> str:
        return self._gather(self.rows(), self._layout.rows)

    def replace_rows(self, rows: str) -> None:
        self.values = self._channels_first(self._graph("Reshape", rows, integers(1, 1, -1, self.channels)))

    def _padded_rows(self, value: Floats | int) -> str:
        return self._graph("Concat", self.rows(), np.full((1, self.channels), value, np.uint8), axis=0)

    def _gather(self, rows: str, indices: Rows) -> str:
        return self._channels_first(self._graph("Gather", rows, indices))


def _taps_to_keep(inside: NDArray[np.bool_], size: int) -> NDArray[np.bool_]:
    """Of [windows, taps], those inside the map. Corners are too few to pay for more weights, so they join an edge."""
    squares = inside.reshape(-1, size, size)
    lines = squares.any(axis=2, keepdims=True)
    return np.where(np.all(lines, axis=1, keepdims=True), squares, lines).reshape(inside.shape)
