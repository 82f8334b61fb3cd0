"""Overlapping crops repeat most of their windows. This finds the distinct ones, so that each is computed once.

A layer's values are kept as a table with one row for each distinct position, and a `Layout` says which row each
position of each crop reads. Two positions share a row only if their windows cover the very same rows of the layer
below, padding included. So the result is exactly that of running every crop by itself.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from alexserve.model.geometry import CROPS, PICTURE_SIZE

Rows = NDArray[np.int32]


@dataclass(frozen=True)
class Layout:
    rows: Rows
    """[crops, height, width]"""
    row_count: int

    @classmethod
    def of_pixels(cls) -> "Layout":
        pixels = np.arange(PICTURE_SIZE**2).reshape(PICTURE_SIZE, PICTURE_SIZE)
        return cls(np.array([crop.of(pixels) for crop in CROPS], np.int32), pixels.size)

    def windows(self, size: int, stride: int, padding: int) -> tuple[Rows, "Layout"]:
        """The rows under each distinct window, [windows, size * size], and the layout of the layer that they give.

        Padding reads row `row_count`, one past the table's end.
        """
        padded = np.pad(self.rows, [(0, 0), (padding, padding), (padding, padding)], constant_values=self.row_count)
        every = sliding_window_view(padded, (size, size), axis=(1, 2))[:, ::stride, ::stride]
        distinct, rows = np.unique(every.reshape(-1, size * size), axis=0, return_inverse=True)
        return distinct, Layout(rows.reshape(every.shape[:3]).astype(np.int32), len(distinct))
