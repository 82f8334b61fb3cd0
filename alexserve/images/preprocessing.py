"""Image and crop sizes, normalisation, and the positions of the ten crops."""

from typing import Final, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, model_validator

from alexserve.options import Interpolation
from alexserve.storage import Record

# AlexNet's sizes.
IMAGE_SIZE: Final = 256
CROP_SIZE: Final = 224
_MAX_SIZE: Final = 2048

Pixels = NDArray[np.uint8]
"""Upright sRGB pixels, [resize, resize, 3]."""

Box = tuple[float, float, float, float]
"""Left, top, right, bottom."""


class Crop(NamedTuple):
    top: int
    left: int
    mirrored: bool

    def of(self, square: NDArray[np.integer], size: int = CROP_SIZE) -> NDArray[np.integer]:
        window = square[self.top : self.top + size, self.left : self.left + size]
        return window[:, ::-1] if self.mirrored else window


class Preprocessing(Record):
    """Scale the short side to `resize`, cut crops of `crop`, then take (pixel / 255 - mean) / std in RGB order."""

    resize: int = Field(default=IMAGE_SIZE, le=_MAX_SIZE)
    crop: int = Field(default=CROP_SIZE, ge=1)
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    interpolation: Interpolation = "bilinear"
    squash: bool = False
    """Scale both sides to `resize`, whatever the image's shape."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.crop > self.resize:
            raise ValueError("the crop is larger than the resized image")
        return self

    def description(self) -> str:
        sides = "Both sides are" if self.squash else "The short side is"
        return (
            f"{sides} scaled to {self.resize} ({self.interpolation}), crops are {self.crop} x {self.crop}, and pixels "
            f"from 0 to 1 are normalised with a mean of {_listed(self.mean)} and a deviation of {_listed(self.std)}."
        )

    def centre_offset(self, length: int) -> int:
        """Where the centre crop starts on a side of this length. It rounds as torchvision's CenterCrop does."""
        return round((length - self.crop) / 2)

    @property
    def crops(self) -> tuple[Crop, ...]:
        """The centre crop comes first, so `crops[:count]` works for a count of 1 or 10."""
        centre, margin = self.centre_offset(self.resize), self.resize - self.crop
        offsets = [(centre, centre), (0, 0), (0, margin), (margin, 0), (margin, margin)]
        return tuple(Crop(top, left, mirrored) for mirrored in (False, True) for top, left in offsets)

    def cut(self, square: Pixels, count: int) -> Pixels:
        """The first `count` crops, [count, crop, crop, 3]."""
        return np.array([crop.of(square, self.crop) for crop in self.crops[:count]])


def _listed(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:.4g}" for value in values)


ALEXNET_PREPROCESSING: Final = Preprocessing()
CROPS: Final = ALEXNET_PREPROCESSING.crops
