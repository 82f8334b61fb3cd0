"""Which part of an image an answer rests on: run the head on each cell of the last feature map by itself.

Blanking one cell at a time points at the object less often, since its neighbours make up for it.
"""

from typing import Final

import numpy as np

from alexserve.engine.graph import Floats
from alexserve.model.architecture import FINAL_MAP_SIZE
from alexserve.model.geometry import PICTURE_SIZE, Box

_CELL_STRIDE: Final = 32  # in pixels: the product of the network's strides


def heatmap(logits: Floats, label: int) -> list[list[float]]:
    """How far each cell raises the label's log odds above a blank map's, scaled so that the largest rise is 1.

    `logits` is [1 + cells, classes]: with no cell, and then with each one alone.
    """
    log_odds = logits[:, label] - np.logaddexp.reduce(np.delete(logits, label, axis=1), axis=1)
    rise = np.maximum(log_odds[1:] - log_odds[0], 0).astype(float)
    rows: list[list[float]] = (rise / (rise.max() or 1)).round(4).reshape(FINAL_MAP_SIZE, -1).tolist()
    return rows


def heatmap_box(square: Box) -> Box:
    """The cells' receptive fields are centred on a grid over the middle three quarters of the square."""
    left, top, right, bottom = square
    margin = (1 - FINAL_MAP_SIZE * _CELL_STRIDE / PICTURE_SIZE) / 2
    across, down = margin * (right - left), margin * (bottom - top)
    return round(left + across, 2), round(top + down, 2), round(right - across, 2), round(bottom - down, 2)
