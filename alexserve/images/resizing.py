"""Resizes a region of an image to sRGB pixels, with an antialiased filter."""

import math
from collections.abc import Callable
from importlib.util import find_spec
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alexserve.images.colour import ColourConverter
from alexserve.images.formats.reader import Raster, size_of
from alexserve.images.preprocessing import Box, Pixels
from alexserve.options import Interpolation

_BAND_PIXELS: Final = 1 << 21
_HAS_SIMD_RESIZER: Final = find_spec("cykooz_resizer") is not None  # it has no wheels for Linux on ARM


class _Filter(NamedTuple):
    pillow: Image.Resampling
    simd_name: str
    radius: int


_FILTERS: Final = {
    "bilinear": _Filter(Image.Resampling.BILINEAR, "bilinear", 1),
    "bicubic": _Filter(Image.Resampling.BICUBIC, "catmull_rom", 2),
    "lanczos": _Filter(Image.Resampling.LANCZOS, "lanczos3", 3),
}


def resize(image: Raster, box: Box, size: tuple[int, int], interpolation: Interpolation = "bilinear") -> Pixels:
    if isinstance(image, np.ndarray) and image.strides[-1] < 0:  # a reversed view of BGR, which is slow to copy
        return np.take(resize(image[..., ::-1], box, size, interpolation), [2, 1, 0], axis=2)
    left, top, right, bottom = box
    width, kernel = size[0], _FILTERS[interpolation]
    reach = kernel.radius * ((right - left) / width + 1)  # how far the filter reads beyond the box
    x0, y0 = max(0, math.floor(left - reach)), max(0, math.floor(top - reach))
    image_width, image_height = size_of(image)
    x1, y1 = min(image_width, math.ceil(right + reach)), min(image_height, math.ceil(bottom + reach))
    left, top, right, bottom = left - x0, top - y0, right - x0, bottom - y0
    rows, srgb_region = max(1, _BAND_PIXELS // (x1 - x0)), _srgb_regions(image)
    if y1 - y0 <= rows and _HAS_SIMD_RESIZER:
        return _simd_resize(np.asarray(srgb_region(x0, y0, x1, y1)), (left, top, right, bottom), size, kernel)

    # Work on one band of rows at a time, so that a huge image is never copied whole.
    column = None
    for y in range(y0, y1, rows):
        region = srgb_region(x0, y, x1, min(y + rows, y1))
        band = region if isinstance(region, Image.Image) else Image.fromarray(region)
        band = band.resize((width, band.height), kernel.pillow, (left, 0, right, band.height))
        column = column or Image.new(band.mode, (width, y1 - y0))
        column.paste(band, (0, y - y0))
    assert column
    return np.asarray(column.resize(size, kernel.pillow, (0, top, width, bottom)).convert("RGB"))


def _srgb_regions(image: Raster) -> Callable[[int, int, int, int], Raster]:
    """A function that cuts out a region of the image, and converts it to sRGB."""
    if isinstance(image, np.ndarray):
        return lambda left, top, right, bottom: image[top:bottom, left:right]
    colours = ColourConverter(image)
    return lambda *box: colours.convert(crop(image, box))


def crop(image: Image.Image, box: tuple[int, int, int, int]) -> Image.Image:
    """Like `Image.crop`, and as fast, but without Pillow's process-wide pixel limit."""
    left, top, right, bottom = box
    return image.resize((right - left, bottom - top), Image.Resampling.NEAREST, box)


def _simd_resize(image: NDArray[np.uint8], box: Box, size: tuple[int, int], kernel: _Filter) -> Pixels:
    """Matches Pillow's filter to within rounding, in a third of the time."""
    from cykooz_resizer import CropBox, FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

    left, top, right, bottom = box
    is_grey = image.ndim == 2
    kind = PixelType.U8 if is_grey else PixelType.U8x3
    # It takes only bytes, as its resize_pil reads Pillow's private C structures. A memoryview copies whole rows, where
    # NumPy 2.0's tobytes would copy one value at a time.
    content = image.reshape(len(image), -1).data.tobytes()
    source, scaled = ImageData(*size_of(image), kind, content), ImageData(*size, kind)
    # Round down, because the resizer refuses a box that floating-point error has pushed past the edge.
    area = CropBox(left, top, math.floor((right - left) * 2**20) / 2**20, math.floor((bottom - top) * 2**20) / 2**20)
    algorithm = ResizeAlg.convolution(getattr(FilterType, kernel.simd_name))
    Resizer().resize(source, scaled, ResizeOptions(algorithm, False, area))
    pixels = np.frombuffer(scaled.get_buffer(), np.uint8).reshape(size[1], size[0], -1)
    return pixels.repeat(3, axis=2) if is_grey else pixels
