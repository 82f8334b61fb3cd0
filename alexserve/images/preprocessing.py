"""The square that is kept of every image, how it is normalised, and the crops that are cut from it."""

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


_SLACK = IMAGE_SIZE - CROP_SIZE
_PLACES = [(_SLACK // 2, _SLACK // 2), (0, 0), (0, _SLACK), (_SLACK, 0), (_SLACK, _SLACK)]

CROPS: Final = tuple(Crop(top, left, mirrored) for mirrored in (False, True) for top, left in _PLACES)
"""The centre comes first, so `CROPS[:count]` serves for either count."""
