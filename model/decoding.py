"""File -> the central 256 x 256 of the picture that a viewer shows. Training, export and serving all use this."""

import os
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, Final, NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError

from alexserve.model.decoding_time import estimated_seconds
from alexserve.model.errors import AlexserveError, TooLarge, UnreadableImage, one_line
from alexserve.model.formats import FORMATS, HEAD_SIZE, why_unopened
from alexserve.model.geometry import PICTURE_SIZE, Box, Picture
from alexserve.model.options import MAX_MEGAPIXELS
from alexserve.model.pixel_budget import PixelBudget, decoding_cost
from alexserve.model.resizing import resize

ImageSource = str | os.PathLike[str] | bytes | Image.Image

_READ_SIZE: Final = 1 << 20  # after each read, a worker must wait for the GIL again
_LONGEST_SIDE: Final = 1_000_000  # Pillow spends memory on each row, however narrow
# libjpeg can decode at 1/2, 1/4 or 1/8 size. Stopping at twice the size wanted leaves the antialiasing to the resize.
_DRAFT_SIZE: Final = (2 * PICTURE_SIZE, 2 * PICTURE_SIZE)
_PREVIEW_SIDE: Final = 1024

_View = TypeVar("_View")


class _Orientation(NamedTuple):
    upright: Image.Transpose | None = None
    reverses_x: bool = False
    reverses_y: bool = False
    swaps_axes: bool = False


_ORIENTATIONS: Final = {
    2: _Orientation(Image.Transpose.FLIP_LEFT_RIGHT, reverses_x=True),
    3: _Orientation(Image.Transpose.ROTATE_180, reverses_x=True, reverses_y=True),
    4: _Orientation(Image.Transpose.FLIP_TOP_BOTTOM, reverses_y=True),
    5: _Orientation(Image.Transpose.TRANSPOSE, swaps_axes=True),
    6: _Orientation(Image.Transpose.ROTATE_270, reverses_y=True, swaps_axes=True),
    7: _Orientation(Image.Transpose.TRANSVERSE, reverses_x=True, reverses_y=True, swaps_axes=True),
    8: _Orientation(Image.Transpose.ROTATE_90, reverses_x=True, swaps_axes=True),
}


class Decoded(NamedTuple):
    picture: Picture
    square: Box
    """Where it is in the whole upright picture, in that picture's pixels."""


class Preview(NamedTuple):
    jpeg: bytes
    width: int
    """Of the whole upright image, as is `height`."""
    height: int


class Decoder:
    """Threads may share one. Together they hold at most `max_megapixels` of decoded pixels."""

    def __init__(self, max_megapixels: float = MAX_MEGAPIXELS) -> None:
        self._max_pixels = round(max_megapixels * 1e6)
        self._budget = PixelBudget(self._max_pixels)
        if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own limit is global, and would refuse first
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, self._max_pixels)

    def decode(self, source: ImageSource) -> Picture:
        """Raises `UnreadableImage` or `TooLarge`."""
        return self.locate(source).picture

    def locate(self, source: ImageSource) -> Decoded:
        """Like `decode`, but also tells which part was kept."""
        return self._view(source, _central_square)

    def preview(self, source: ImageSource) -> Preview:
        """The whole upright sRGB frame on white, at most 1,024 pixels on its long side."""
        return self._view(source, _preview)

    def estimated_seconds(self, source: ImageSource) -> float:
        """Roughly how long one core takes to decode it. This is quick for any input, and never raises."""
        return estimated_seconds(source, self._max_pixels)

    def _view(self, source: ImageSource, view: Callable[..., _View]) -> _View:
        try:
            if isinstance(source, Image.Image):
                self._require_within_limits(source)
                return view(source)
            with BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
                return self._decode_file(file, view)
        except AlexserveError:
            raise
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            raise TooLarge(f"the picture is over the limit of {self._max_pixels / 1e6:g} megapixels") from error
        except Exception as error:  # Pillow's plugins report damage with a dozen exception types
            if isinstance(error, OSError) and error.filename:
                raise UnreadableImage(f"cannot open the file: {error.strerror}") from error
            raise UnreadableImage(f"the picture is damaged or cut short ({one_line(error)})") from error

    def _decode_file(self, file: BinaryIO, view: Callable[..., _View]) -> _View:
        try:
            image = Image.open(file, formats=FORMATS)
        except UnidentifiedImageError as error:
            file.seek(0)
            raise UnreadableImage(why_unopened(file.read(HEAD_SIZE))) from error
        self._require_within_limits(image)
        full_size = image.size
        image.decodermaxblock = max(image.decodermaxblock, _READ_SIZE)
        # Only JPEG: a HEIC draft is its thumbnail, which need not show the same picture.
        draft = image.draft(None, _DRAFT_SIZE) if isinstance(image, JpegImagePlugin.JpegImageFile) else None
        with self._budget.holding(decoding_cost(image, full_size)):
            try:
                if draft is None:
                    return view(image)
                return view(image, round(full_size[0] / draft[1][2]), full_size)
            finally:
                image.close()

    def _require_within_limits(self, image: Image.Image) -> None:
        width, height = image.size
        if width * height > self._max_pixels or max(width, height) > _LONGEST_SIDE:
            raise TooLarge(
                f"the picture is {width} x {height}, over the limit of {self._max_pixels / 1e6:g} megapixels "
                f"and {_LONGEST_SIDE:,} pixels a side"
            )


def _central_square(image: Image.Image, reduction: int = 1, full_size: tuple[int, int] | None = None) -> Decoded:
    """A drafted JPEG is `reduction` times smaller than its `full_size`, rounded up."""
    image.load()  # first, because loading turns a TIFF upright and finds a PNG's trailing EXIF
    orientation = _orientation(image)
    width, height = full_size or image.size
    left, top, right, bottom = (edge / reduction for edge in _central_box(width, height, orientation))
    picture = resize(image, (left, top, right, bottom))
    if orientation.upright is not None:
        picture = np.asarray(Image.fromarray(picture).transpose(orientation.upright))
    upright_size = (height, width) if orientation.swaps_axes else (width, height)
    return Decoded(picture, _central_box(*upright_size, _Orientation()))


def _preview(image: Image.Image, reduction: int = 1, full_size: tuple[int, int] | None = None) -> Preview:
    image.load()
    orientation = _orientation(image)
    width, height = full_size or image.size
    scale = min(1, _PREVIEW_SIDE / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    frame = Image.fromarray(resize(image, (0, 0, width / reduction, height / reduction), size))
    if orientation.upright is not None:
        frame = frame.transpose(orientation.upright)
    frame.save(file := BytesIO(), "JPEG", quality=90, subsampling=0)
    return Preview(file.getvalue(), *((height, width) if orientation.swaps_axes else (width, height)))


def _central_box(width: int, height: int, orientation: _Orientation) -> Box:
    left, right = _central_span(width, min(width, height), orientation.reverses_x)
    top, bottom = _central_span(height, min(width, height), orientation.reverses_y)
    return left, top, right, bottom


def _orientation(image: Image.Image) -> _Orientation:
    try:
        return _ORIENTATIONS[image.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # viewers show a photo as stored when its EXIF is missing or damaged
        return _Orientation()


def _central_span(side: int, short_side: int, reverses: bool) -> tuple[float, float]:
    """The part of one side that torchvision's Resize and CenterCrop would keep of the upright picture."""
    scaled_side = int(PICTURE_SIZE * side / short_side)
    start = round((scaled_side - PICTURE_SIZE) / 2)
    if reverses:
        start = scaled_side - PICTURE_SIZE - start
    return side * start / scaled_side, side * (start + PICTURE_SIZE) / scaled_side
