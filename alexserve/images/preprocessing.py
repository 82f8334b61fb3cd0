"""Image and crop sizes, normalisation, and the positions of the ten crops."""

from typing import Final, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat

from alexserve.storage import Record

IMAGE_SIZE: Final = 256
CROP_SIZE: Final = 224

Pixels = NDArray[np.uint8]
"""Upright sRGB pixels, [256, 256, 3]."""

Box = tuple[float, float, float, float]
"""Left, top, right, bottom."""


class Preprocessing(Record):
    """Scale the short side to `resize`, cut crops of `crop`, then take (pixel / 255 - mean) / std in RGB order."""

    resize: Literal[256] = 256
    crop: Literal[224] = 224
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)


class Crop(NamedTuple):
    top: int
    left: int
    mirrored: bool

    def of(self, square: NDArray[np.integer]) -> NDArray[np.integer]:
        window = square[self.top : self.top + CROP_SIZE, self.left : self.left + CROP_SIZE]
        return window[:, ::-1] if self.mirrored else window


_MARGIN = IMAGE_SIZE - CROP_SIZE
_OFFSETS = [(_MARGIN // 2, _MARGIN // 2), (0, 0), (0, _MARGIN), (_MARGIN, 0), (_MARGIN, _MARGIN)]

CROPS: Final = tuple(Crop(top, left, mirrored) for mirrored in (False, True) for top, left in _OFFSETS)
"""The centre crop comes first, so `CROPS[:count]` works for a count of 1 or 10."""
