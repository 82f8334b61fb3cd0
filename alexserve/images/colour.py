"""Converts any Pillow pixel format to the opaque 8-bit sRGB that an image viewer would show."""

from functools import lru_cache
from io import BytesIO
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT, TiffImageFile

from alexserve.errors import TooLarge, UnreadableImage
from alexserve.images.cicp import Cicp, CicpTransform
from alexserve.images.formats.reader import MAX_METADATA

_NO_AGREED_WHITE: Final = "have no agreed white, so viewers show it differently: save it with 8 or 16 unsigned bits"
SIGNED_LEVELS: Final = f"its colour or grey levels are signed, and {_NO_AGREED_WHITE}"

_SRGB: Final = ImageCms.createProfile("sRGB")
_DEEP_GREY_MODES: Final = {"I", "I;16", "I;16L", "I;16B", "I;16N", "F"}
_GREY_MODES: Final = {"1", "L", "LA", *_DEEP_GREY_MODES}
_MAX_CACHED_PROFILE: Final = 1 << 20
_OVERSHOOT: Final = 0.1  # resampling and sharpening leave floats a little beyond black and white


class ColourConverter:
    """The colour conversion for one image. It can be applied to one band of the image at a time."""

    def __init__(self, image: Image.Image) -> None:
        if isinstance(image, TiffImageFile) and 2 in image.tag_v2.get(SAMPLEFORMAT, ()):
            raise UnreadableImage(SIGNED_LEVELS)
        self._image = image
        self._mode = "L" if image.mode in _GREY_MODES else "CMYK" if image.mode == "CMYK" else "RGB"
        self._transform = _to_srgb(image, self._mode)

    def convert(self, part: Image.Image) -> Image.Image:
        """Returns sRGB, with white behind any transparency. Plain grey stays L, to save time."""
        opacity = None
        if part.mode in _DEEP_GREY_MODES:
            part = _grey_to_8_bits(part, *_black_and_white(self._image))
        elif part.has_transparency_data:
            if part.mode != f"{self._mode}A":
                part = part.convert(f"{self._mode}A")
            opacity = part.getchannel("A")
        if part.mode != self._mode:
            part = part.convert(self._mode)
        if self._transform:
            part = self._transform.apply(part)
        elif part.mode == "CMYK":
            part = part.convert("RGB")
        if opacity is None or opacity.getextrema() == (255, 255):  # screenshots have an alpha channel, but are opaque
            return part
        return Image.composite(part, Image.new(part.mode, part.size, "white"), opacity)


def _to_srgb(image: Image.Image, mode: str) -> ImageCms.ImageCmsTransform | CicpTransform | None:
    profile, cicp = image.info.get("icc_profile"), image.info.get("cicp")
    if isinstance(profile, bytes) and _is_icc(profile):
        if len(profile) > MAX_METADATA:
            raise TooLarge(f"the image's colour profile is over the limit of {MAX_METADATA / 1e6:.1f} MB")
        build = _transform if len(profile) <= _MAX_CACHED_PROFILE else _transform.__wrapped__
        return build(profile, mode)
    if not cicp and (nclx := image.info.get("nclx_profile")):  # from pillow-heif
        cicp = Cicp(nclx["color_primaries"], nclx["transfer_characteristics"])
    if not isinstance(cicp, Cicp) or cicp.is_srgb():
        return None
    sample = image.resize((64, 64), Image.Resampling.NEAREST)
    if sample.mode in _DEEP_GREY_MODES:
        sample = _grey_to_8_bits(sample, *_black_and_white(image))
    sample.info.pop("transparency", None)  # avoids a warning from Pillow when it converts a palette
    return CicpTransform(cicp, sample)


def is_srgb(profile: bytes) -> bool:
    """Whether RGB pixels with this ICC profile are known to need no conversion. The profile may be empty."""
    return not _is_icc(profile) or (len(profile) <= _MAX_CACHED_PROFILE and _transform(profile, "RGB") is None)


def _is_icc(profile: bytes) -> bool:
    return profile[36:40] == b"acsp"  # the file signature


def _black_and_white(image: Image.Image) -> tuple[int, int]:
    """The black and white levels of a grey image of over 8 bits. Pillow does not rescale such images."""
    tags = image.tag_v2 if isinstance(image, TiffImageFile) else {}
    highest = 1 if image.mode == "F" else 4095 if tags.get(BITSPERSAMPLE) == (12,) else 65535
    white_is_zero = tags.get(PHOTOMETRIC_INTERPRETATION) == 0
    return (highest, 0) if white_is_zero else (0, highest)


def _grey_to_8_bits(image: Image.Image, black: int, white: int) -> Image.Image:
    levels = np.asarray(image)
    if image.mode == "I":
        raise UnreadableImage(f"its grey levels are 32-bit integers, and {_NO_AGREED_WHITE}")
    grey = to_8_bits(levels, black, white)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def to_8_bits(levels: NDArray[Any], black: int, white: int) -> NDArray[np.uint8]:
    highest = max(black, white)
    if not (levels.min() >= -_OVERSHOOT * highest and levels.max() <= (1 + _OVERSHOOT) * highest):
        raise UnreadableImage(f"its colour or grey levels are outside 0 to {highest}, and {_NO_AGREED_WHITE}")
    scaled: NDArray[np.float32] = (levels.astype(np.float32) - black) * (255 / (white - black))
    return np.rint(scaled).clip(0, 255).astype(np.uint8)


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns None if the profile is equivalent to sRGB, or is damaged (viewers ignore those too)."""
    # Disable D2B tags: they are pipelines of any length, and can take minutes to evaluate. Browsers ignore them too.
    table_end = 132 + 12 * min(int.from_bytes(profile[128:132]), 100)
    profile = profile[:table_end].replace(b"D2B", b"d2b") + profile[table_end:]
    try:
        # Threads share the transform, which is only safe with LittleCMS's one-pixel cache turned off.
        transform = ImageCms.buildTransform(BytesIO(profile), _SRGB, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except ImageCms.PyCMSError:
        return None
    return None if mode == "RGB" and _is_identity(transform) else transform


def _is_identity(transform: ImageCms.ImageCmsTransform) -> bool:
    colours = np.mgrid[0:256:17, 0:256:17, 0:256:17].reshape(3, 1, -1).T
    converted = np.asarray(transform.apply(Image.fromarray(colours.astype(np.uint8))))
    return bool(np.abs(converted - colours).max() <= 1)
