"""Decodes a file to the central square of the image. Training, export and serving all use this decoder."""

import math
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, Final, NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image

from alexserve.errors import AlexserveError, TooLarge, UnreadableImage, one_line
from alexserve.images.formats.detection import HEAD_SIZE, READERS, format_of, why_unreadable
from alexserve.images.formats.reader import ImageFile, Raster, Reader, TooManyParts, require_bytes, size_of
from alexserve.images.formats.tiff_tags import exif_orientation
from alexserve.images.isolation import run_in_subprocess
from alexserve.images.pixel_budget import BYTES_PER_PIXEL, PixelBudget, max_decode_bytes
from alexserve.images.preprocessing import ALEXNET_PREPROCESSING, IMAGE_SIZE, Box, Pixels, Preprocessing
from alexserve.images.resizing import resize
from alexserve.images.streams import read_stream
from alexserve.ledger import Ledger
from alexserve.options import MAX_MEGAPIXELS

ImageSource = str | os.PathLike[str] | bytes | Raster

_MAX_SIDE: Final = 1_000_000  # Pillow spends memory on each row, however narrow
_PREVIEW_SIDE: Final = 1024
# Codecs copy and free their buffers with the GIL held. Above this size, that would noticeably stall other threads.
_MAX_BYTES_IN_THIS_PROCESS: Final = 256 << 20
_SUBPROCESS_BYTES: Final = 50e6
_MIN_SECONDS: Final = 0.0005
_MAX_PARTS_IN_ESTIMATE: Final = 200
_SECONDS_IF_UNKNOWN: Final = 1.0

_Output = TypeVar("_Output")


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
    pixels: Pixels
    square: Box
    """The position of `pixels` in the whole upright image, in that image's coordinates."""


class Preview(NamedTuple):
    """`width` and `height` are those of the full-size upright image."""

    jpeg: bytes
    width: int
    height: int


class _Frame(NamedTuple):
    image: Raster
    orientation: _Orientation
    size: tuple[int, int]
    """The size as stored in the file. For a JPEG, `image` may be `reduction` times smaller, rounded up."""
    reduction: int = 1

    @property
    def upright_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.orientation.swaps_axes else self.size


class Decoder:
    """Thread-safe. The large images being decoded at any moment total at most `max_megapixels`."""

    def __init__(self, max_megapixels: float = MAX_MEGAPIXELS, ledger: Ledger | None = None) -> None:
        self._max_pixels = round(max_megapixels * 1e6)
        self._budget = PixelBudget(self._max_pixels, ledger)

    def decode(self, source: ImageSource, preprocessing: Preprocessing = ALEXNET_PREPROCESSING) -> Decoded:
        """The square that the crops are cut from. Raises `UnreadableImage` or `TooLarge`."""
        return self._render(source, partial(_central_square, preprocessing), preprocessing.resize)

    def preview(self, source: ImageSource) -> Preview:
        """A JPEG of the whole upright sRGB image on white, at most 1,024 pixels on its long side."""
        return self._render(source, _preview)

    def estimated_seconds(self, source: ImageSource) -> float:
        """Roughly how long one core takes to decode it. This is quick for any input, and never raises."""
        try:
            if isinstance(source, Image.Image | np.ndarray):
                return _MIN_SECONDS + math.prod(size_of(source)) * 1e-8
            if not isinstance(source, bytes) and not Path(source).is_file():  # opening a pipe would block
                return _MIN_SECONDS
            with _opened(source) as stream:
                file = ImageFile(stream, _MAX_PARTS_IN_ESTIMATE)
                reader = READERS[_format(file)](file)
                _require_within_limits(reader.size, self._max_pixels)
                return _MIN_SECONDS + reader.seconds()
        except TooManyParts:
            return _SECONDS_IF_UNKNOWN
        except Exception:  # decoding will fail just as quickly
            return _MIN_SECONDS

    def _render(self, source: ImageSource, render: Callable[[_Frame], _Output], side: int = IMAGE_SIZE) -> _Output:
        if isinstance(source, Image.Image | np.ndarray):
            with _translate_errors("image"):
                _require_within_limits(size_of(source), self._max_pixels)
                if isinstance(source, np.ndarray):
                    return render(_Frame(source, _Orientation(), size_of(source)))
                source.load()  # first, because loading rotates a TIFF upright and finds EXIF at the end of a PNG
                return render(_Frame(source, _orientation_of(source), source.size))
        with _inspected(source, side, self._max_pixels) as reader:
            if (memory := reader.peak_bytes()) <= _MAX_BYTES_IN_THIS_PROCESS and not reader.exceeds_pillows_limit():
                with self._budget.holding(round(memory / BYTES_PER_PIXEL)):
                    return _load_and_render(reader, render)
            # Send a pipe's content, not its path: /dev/stdin means something else in the subprocess.
            stream = reader.file.stream
            portable = stream.getvalue() if isinstance(stream, BytesIO) else Path(os.fsdecode(source)).resolve()
            memory += _SUBPROCESS_BYTES + (len(portable) if isinstance(portable, bytes) else 0)
            with self._budget.holding(round(memory / BYTES_PER_PIXEL)):
                return run_in_subprocess(partial(_render_large_file, portable, render, side, self._max_pixels))


def _require_within_limits(size: tuple[int, int], max_pixels: int) -> None:
    width, height = size
    if not width or not height:
        raise UnreadableImage(f"the image is {width} x {height}, and so has no pixels")
    if width * height > max_pixels or max(width, height) > _MAX_SIDE:
        raise TooLarge(
            f"the image is {width} x {height}, over the limit of {max_pixels / 1e6:g} megapixels "
            f"and {_MAX_SIDE:,} pixels a side"
        )


def _render_large_file(
    source: bytes | Path, render: Callable[[_Frame], _Output], side: int, max_pixels: int
) -> _Output:
    """Runs in a subprocess, so it can turn off Pillow's process-wide pixel limit and rely on ours."""
    Image.MAX_IMAGE_PIXELS = None
    with _inspected(source, side, max_pixels) as reader:
        return _load_and_render(reader, render)


def _opened(source: str | os.PathLike[str] | bytes) -> BinaryIO:
    if isinstance(source, bytes):
        return BytesIO(source)
    if (file := Path(source).open("rb")).seekable():  # noqa: SIM115 (the caller closes it)
        return file
    with file:
        return BytesIO(read_stream(file, "pipe"))


def _format(file: ImageFile) -> str:
    if name := format_of(head := file.at(0, HEAD_SIZE)):
        return name
    raise UnreadableImage(why_unreadable(head))


@contextmanager
def _inspected(source: str | os.PathLike[str] | bytes, side: int, max_pixels: int) -> Iterator[Reader]:
    with _translate_errors("file"), _opened(source) as stream:
        name = _format(file := ImageFile(stream))
        with _translate_errors(f"{name} file"):
            reader = READERS[name](file, side)
            _require_within_limits(reader.size, max_pixels)
            reader.inspect()
            require_bytes("decoding the image", round(reader.peak_bytes()), max_decode_bytes(max_pixels))
            yield reader


@contextmanager
def _translate_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except AlexserveError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise TooLarge(f"the image is over this program's limit for Pillow ({one_line(error)})") from error
    except MemoryError as error:
        raise TooLarge("there is not enough memory to decode the image") from error
    except Exception as error:  # Pillow's plugins report damage with a dozen exception types
        if isinstance(error, OSError) and error.filename:
            raise UnreadableImage(f"cannot open the file: {error.strerror}") from error
        if "security limit" in str(error).lower():  # libheif's wording
            raise TooLarge(f"the {subject} is over a limit of its codec ({one_line(error)})") from error
        cause = "" if isinstance(error, LookupError | struct.error) else f" ({one_line(error)})"
        raise UnreadableImage(f"the {subject} is damaged or cut short{cause}") from error


def _load_and_render(reader: Reader, render: Callable[[_Frame], _Output]) -> _Output:
    image = reader.load()
    try:
        size = size_of(image) if reader.reduction == 1 else reader.size
        return render(_Frame(image, _ORIENTATIONS.get(reader.orientation, _Orientation()), size, reader.reduction))
    finally:
        if isinstance(image, Image.Image):
            image.close()  # frees the pixels even if a traceback keeps the image


def _central_square(preprocessing: Preprocessing, frame: _Frame) -> Decoded:
    box, side = _central_box(frame.size, preprocessing, frame.orientation), preprocessing.resize
    left, top, right, bottom = (edge / frame.reduction for edge in box)
    pixels = resize(frame.image, (left, top, right, bottom), (side, side), preprocessing.interpolation)
    if frame.orientation.upright is not None:
        pixels = np.asarray(Image.fromarray(pixels).transpose(frame.orientation.upright))
    return Decoded(pixels, _central_box(frame.upright_size, preprocessing, _Orientation()))


def _preview(frame: _Frame) -> Preview:
    width, height = frame.size
    scale = min(1, _PREVIEW_SIDE / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    image = Image.fromarray(resize(frame.image, (0, 0, width / frame.reduction, height / frame.reduction), size))
    if frame.orientation.upright is not None:
        image = image.transpose(frame.orientation.upright)
    image.save(file := BytesIO(), "JPEG", quality=90, subsampling=0)
    return Preview(file.getvalue(), *frame.upright_size)


def _central_box(size: tuple[int, int], preprocessing: Preprocessing, orientation: _Orientation) -> Box:
    if preprocessing.squash:
        return 0, 0, *size
    left, right = _central_span(size[0], min(size), preprocessing, orientation.reverses_x)
    top, bottom = _central_span(size[1], min(size), preprocessing, orientation.reverses_y)
    return left, top, right, bottom


def _orientation_of(image: Image.Image) -> _Orientation:
    try:
        if image.info.keys() & {"xmp", "XML:com.adobe.xmp"}:  # Pillow would fall back on XMP, but browsers do not
            return _ORIENTATIONS[exif_orientation(image.info["exif"])]
        return _ORIENTATIONS[image.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # viewers show a photo as stored when its EXIF is missing or damaged
        return _Orientation()


def _central_span(length: int, short_length: int, preprocessing: Preprocessing, reverses: bool) -> tuple[float, float]:
    """The square's part of one axis. Its centre crop is what torchvision would cut from the upright image."""
    side = preprocessing.resize
    scaled = int(side * length / short_length)
    start = preprocessing.centre_offset(scaled) - preprocessing.centre_offset(side)
    if reverses:
        start = scaled - side - start
    return length * start / scaled, length * (start + side) / scaled
