"""The square that is kept of every picture, and the crops that are cut from it."""

from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

PICTURE_SIZE: Final = 256
CROP_SIZE: Final = 224

Picture = NDArray[np.uint8]
"""Upright sRGB pixels, [256, 256, 3]."""

Box = tuple[float, float, float, float]
"""Left, top, right, bottom."""


class Crop(NamedTuple):
    top: int
    left: int
    mirrored: bool

    def of(self, square: NDArray[np.integer]) -> NDArray[np.integer]:
        window = square[self.top : self.top + CROP_SIZE, self.left : self.left + CROP_SIZE]
        return window[:, ::-1] if self.mirrored else window


_SLACK = PICTURE_SIZE - CROP_SIZE
_PLACES = [(_SLACK // 2, _SLACK // 2), (0, 0), (0, _SLACK), (_SLACK, 0), (_SLACK, _SLACK)]

CROPS: Final = tuple(Crop(top, left, mirrored) for mirrored in (False, True) for top, left in _PLACES)
"""The centre comes first, so `CROPS[:count]` serves for either count."""
