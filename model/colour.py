"""Any of Pillow's pixel formats -> the 8-bit, opaque, sRGB colours that a viewer shows."""

from functools import lru_cache
from io import BytesIO
from typing import Final

import numpy as np
from PIL import Image, ImageCms
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, TiffImageFile

from alexserve.model.errors import UnreadableImage

_SRGB: Final = ImageCms.createProfile("sRGB")
_DEEP_GREY_MODES: Final = {"I", "I;16", "I;16L", "I;16B", "I;16N", "F"}
_GREY_MODES: Final = {"1", "L", "LA", *_DEEP_GREY_MODES}
_LARGEST_CACHED_PROFILE: Final = 1 << 20


class Colours:
    """One picture's conversion, to apply to each part of it."""

    def __init__(self, image: Image.Image) -> None:
        self._image = image
        self._mode = "L" if image.mode in _GREY_MODES else "CMYK" if image.mode == "CMYK" else "RGB"
        self._transform = None
        if isinstance(profile := image.info.get("icc_profile"), bytes):
            build = _transform if len(profile) <= _LARGEST_CACHED_PROFILE else _transform.__wrapped__
            self._transform = build(profile, self._mode)

    def as_shown(self, part: Image.Image) -> Image.Image:
        """sRGB, with white behind any transparency. Plain grey stays in mode L, which resizes faster."""
        opacity = None
        if part.mode in _DEEP_GREY_MODES:
            part = _grey_to_8_bits(part, *_black_and_white(self._image))
        elif part.has_transparency_data:
            part = opacity = part.convert(f"{self._mode}A")
        if part.mode != self._mode:
            part = part.convert(self._mode)
        if self._transform:
            part = self._transform.apply(part)
        elif part.mode == "CMYK":
            part = part.convert("RGB")
        return Image.composite(part, Image.new(part.mode, part.size, "white"), opacity) if opacity else part


def _black_and_white(image: Image.Image) -> tuple[int, int]:
    """Their levels in a grey picture of over 8 bits, which Pillow leaves as stored."""
    tags = image.tag_v2 if isinstance(image, TiffImageFile) else {}
    highest = 1 if image.mode == "F" else 4095 if tags.get(BITSPERSAMPLE) == (12,) else 65535
    white_is_zero = tags.get(PHOTOMETRIC_INTERPRETATION) == 0
    return (highest, 0) if white_is_zero else (0, highest)


def _grey_to_8_bits(image: Image.Image, black: int, white: int) -> Image.Image:
    levels = np.asarray(image)
    if image.mode == "I" or not (levels.min() >= 0 and levels.max() <= max(black, white)):
        raise UnreadableImage(
            "its grey levels have no agreed white, so viewers show it differently: save it with 8 or 16 unsigned bits"
        )
    grey = np.rint((levels.astype(np.float32) - black) * (255 / (white - black))).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for one of the many spellings of sRGB, and for a damaged profile, which viewers also pass over."""
    try:
        # Workers share the transform, which LittleCMS allows only without its one-pixel cache.
        transform = ImageCms.buildTransform(BytesIO(profile), _SRGB, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except ImageCms.PyCMSError:
        return None
    return None if mode == "RGB" and _changes_nothing(transform) else transform


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    colours = np.mgrid[0:256:17, 0:256:17, 0:256:17].reshape(3, 1, -1).T
    converted = np.asarray(transform.apply(Image.fromarray(colours.astype(np.uint8))))
    return bool(np.abs(converted - colours).max() <= 1)
