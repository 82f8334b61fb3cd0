"""The base class and helpers of the format readers.

A reader gets an image's size and decoding cost from its header. It then gives the codec a copy of the file with only
the parts that affect the pixels. The rest is never read, so padding and metadata cannot slow or break the codec.
"""

import math
import os
import time
from abc import ABC, abstractmethod
from io import BytesIO, UnsupportedOperation
from typing import BinaryIO, Final

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alexserve.errors import TooLarge
from alexserve.images.preprocessing import IMAGE_SIZE

Raster = Image.Image | NDArray[np.uint8]
"""A decoded image. An array is opaque sRGB, [height, width, 3], which reaches the resizer with fewer copies."""

MAX_METADATA: Final = 1 << 24
_MAX_PARTS: Final = 1 << 16
_BYTES_PER_FURTHER_PART: Final = 8192  # libpng's usual chunk
_BLOCK: Final = 1 << 20


class TooManyParts(TooLarge):
    pass


class ImageFile:
    """Random access to a file. Limits how many parts (chunks, markers, entries) are read, to bound parsing time."""

    def __init__(self, file: BinaryIO, max_parts: int | None = None) -> None:
        self.size = file.seek(0, os.SEEK_END)
        self.max_parts = max_parts or _MAX_PARTS + min(self.size, 1 << 30) // _BYTES_PER_FURTHER_PART
        self.stream, self._parts = file, 0

    def count_parts(self, count: int = 1) -> None:
        self._parts += count
        if self._parts > self.max_parts:
            raise TooManyParts(
                f"the file has too many chunks, markers or entries: reading is limited to {self.max_parts:,} of them"
            )
        if self._parts % 256 < count:
            time.sleep(0)  # release the GIL, or other threads would wait 5 ms for it each time

    def at(self, start: int, length: int) -> bytes:
        """Returns fewer than `length` bytes if the file ends first."""
        self.stream.seek(min(start, self.size))
        return self.read(length)

    def copy(self, start: int, length: int, target: BytesIO) -> None:
        """Copies in blocks, so that other threads can take the GIL in between."""
        end = min(start + length, self.size)
        for position in range(start, end, _BLOCK):
            self.stream.seek(position)
            target.write(self.stream.read(min(_BLOCK, end - position)))

    # read, seek, tell and fileno let Pillow use this as a file object.
    def read(self, length: int) -> bytes:
        self.count_parts()
        if length > MAX_METADATA:
            require_bytes("a part of the file", min(length, self.size - self.tell()), MAX_METADATA)
        return self.stream.read(min(length, MAX_METADATA))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self.stream.seek(offset, whence)

    def tell(self) -> int:
        return self.stream.tell()

    def fileno(self) -> int:
        raise UnsupportedOperation  # reads through a descriptor would not be counted


class Reader(ABC):
    """Reads one image in one format. The constructor reads only the header."""

    size: tuple[int, int]
    """The size as stored, before `orientation` is applied."""
    orientation = 1
    """The EXIF orientation that is still to be applied to what `load` returns."""
    reduction = 1
    """`load` returns an image this many times smaller than `size`, rounded up."""
    coded_bytes = 0
    """The most bytes that `load` copies from the file."""

    # Measured on photos. Pillow itself takes four bytes a pixel, and most codecs hold copies of their own.
    bytes_per_pixel: float = 4
    seconds_per_pixel = 1e-8
    seconds_per_byte = 1e-8

    def __init__(self, file: ImageFile, target_side: int = IMAGE_SIZE) -> None:
        """`target_side` is what the short side will be scaled to. Some codecs can skip finer detail."""
        self.file, self.target_side = file, target_side
        self.read_header()

    @abstractmethod
    def read_header(self) -> None: ...

    def inspect(self) -> None:  # noqa: B027 (most formats have nothing to add)
        """Runs the checks that need more than the header, before any memory is reserved."""

    @abstractmethod
    def load(self) -> Raster: ...

    @property
    def pixels(self) -> int:
        """The number of pixels that the codec decodes, which tiles can make larger than the image."""
        return math.prod(self.size)

    def peak_bytes(self) -> float:
        return self.pixels * self.bytes_per_pixel + self.coded_bytes

    def exceeds_pillows_limit(self) -> bool:
        """Whether Pillow would refuse it for its size. That limit is global, so it is lifted in another process."""
        return False

    def seconds(self) -> float:
        return self.pixels * self.seconds_per_pixel + self.coded_bytes * self.seconds_per_byte

    def max_coded_bytes(self, per_pixel: int) -> int:
        """An upper bound on what any encoder needs for an image of this size."""
        return (4 << 20) + per_pixel * math.prod(self.size)

    def check_coded_pixels(self, what: str) -> None:
        """Tile overhang and alpha planes add pixels to decode. Refuses a file that has far more than is plausible."""
        width, height = self.size
        if self.pixels > (limit := 4 * width * height + 4096**2):
            raise TooLarge(
                f"{what} {self.pixels / 1e6:,.0f} megapixels, "
                f"over the limit of {limit / 1e6:,.0f} for an image of {width} x {height}"
            )


def require_bytes(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"{what} takes {size / 1e6:,.1f} MB, over the limit of {limit / 1e6:,.1f} MB")


def size_of(image: Raster) -> tuple[int, int]:
    return image.size if isinstance(image, Image.Image) else (image.shape[1], image.shape[0])


def loaded(image: Image.Image) -> Image.Image:
    image.decodermaxblock = _BLOCK  # type: ignore[attr-defined]  # fewer reads, so fewer waits for the GIL
    image.load()
    return image
