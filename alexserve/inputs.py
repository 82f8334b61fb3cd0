"""What the Python API takes as an image, and how each kind becomes a path, bytes or pixels."""

import os
from collections.abc import Iterable
from io import TextIOBase
from typing import Any, Final, Protocol, runtime_checkable

import numpy as np
from PIL import Image

from alexserve.console import path_text
from alexserve.errors import UnreadableImage, one_line
from alexserve.images.decoding import ImageSource
from alexserve.images.formats.reader import Raster
from alexserve.images.streams import Stream, read_stream

_MODES: Final = {1: "L", 3: "RGB", 4: "RGBA"}


@runtime_checkable
class Array(Protocol):
    """A NumPy array, or a tensor of PyTorch or another library."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> object: ...
    def __array__(self) -> Any: ...


OneImage = ImageSource | bytearray | memoryview | Array | Stream
Images = Iterable[OneImage]


def is_several(images: object) -> bool:
    """Arrays count as several if they are a batch of images, or a column of paths."""
    if isinstance(images, str | bytes | bytearray | memoryview):
        return False
    if isinstance(images, Array):
        if len(images.shape) == 4:
            _require_uint8(images)  # one error, not the same `Failure` for each image
        return len(images.shape) == 4 or (len(images.shape) == 1 and not _is_uint8(images))
    return isinstance(images, Iterable) and not isinstance(images, Stream)


def filename_of(image: OneImage) -> str | None:
    path = image if isinstance(image, str | os.PathLike) else getattr(image, "name", None)
    return path_text(path) if isinstance(path, str | os.PathLike) else None


def source_of(image: OneImage) -> ImageSource:
    if isinstance(image, str | os.PathLike | bytes | Image.Image):
        return image
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Array):
        return _from_array(image)
    if isinstance(image, Stream):
        return _from_file(image)
    raise TypeError(
        f"an image is a path, bytes, an open file, a Pillow image, an array or a tensor, not {type(image).__name__}"
    )


def _from_file(file: Any) -> bytes:
    if isinstance(file, TextIOBase):
        raise UnreadableImage('the file is open as text: open it with "rb"')
    try:
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)  # as Pillow does, so that a file that was just written or read still works
        return read_stream(file)
    except (OSError, ValueError) as error:
        raise UnreadableImage(f"cannot read the open file: {one_line(error)}") from error


def _from_array(array: Array) -> Raster:
    _require_uint8(array)
    pixels = np.asarray(array.cpu() if hasattr(array, "cpu") else array)
    if not pixels.size:
        raise UnreadableImage(f"the array's shape is {pixels.shape}, and so it has no pixels")
    if pixels.ndim == 2:
        return Image.fromarray(pixels)
    axis = _channel_axis(pixels.shape)
    if axis == 2 and pixels.shape[2] == 3 and pixels.strides[1:] in [(3, 1), (3, -1)]:  # packed RGB, or BGR reversed
        return pixels
    if axis == 2 and pixels.shape[2] == 4 and pixels.flags.c_contiguous:
        return Image.fromarray(pixels)
    planes = [Image.fromarray(plane) for plane in np.moveaxis(pixels, axis, 0)]
    return Image.merge(_MODES[len(planes)], planes)  # several times faster than having NumPy interleave them


def _channel_axis(shape: tuple[int, ...]) -> int:
    match [axis for axis in (0, 2) if len(shape) == 3 and shape[axis] in _MODES]:
        case [axis]:
            return axis
        case []:
            raise UnreadableImage(
                f"the array's shape is {shape}, and one image's is (height, width), (height, width, channels) "
                "or (channels, height, width), with 1, 3 or 4 channels"
            )
    raise UnreadableImage(
        f"the array's shape is {shape}, so its channels could be first or last: pass it as a Pillow image"
    )


def _is_uint8(array: Array) -> bool:
    return "uint8" in str(array.dtype)  # each library has its own types


def _require_uint8(array: Array) -> None:
    if not _is_uint8(array):
        raise UnreadableImage(
            f"the array holds {array.dtype}, whose values could run to 1 or to 255, or be normalised: "
            "pass uint8 RGB from 0 to 255, without normalising it"
        )
