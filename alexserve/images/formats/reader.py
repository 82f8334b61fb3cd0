"""What the readers of all formats share.

A reader learns an image's size and cost from its header, and then hands its codec a copy of the file with only the
parts that decide the pixels. The rest is skipped unread, so padding and metadata can neither cost much nor do harm.
"""

import math
import os
import time
from abc import ABC, abstractmethod
from io import BytesIO
from typing import BinaryIO, Final

from PIL import Image

from alexserve.errors import TooLarge

LARGEST_METADATA: Final = 1 << 24
_MAX_PARTS: Final = 1 << 16
_BYTES_PER_FURTHER_PART: Final = 8192  # libpng's usual chunk
_BLOCK: Final = 1 << 20


class TooManyParts(TooLarge):
    pass


class ImageFile:
    """Random access to a file, with a limit on how many parts of it Python code may visit."""

    def __init__(self, file: BinaryIO, most_parts: int | None = None) -> None:
        self.size = file.seek(0, os.SEEK_END)
        self.most_parts = most_parts or _MAX_PARTS + min(self.size, 1 << 30) // _BYTES_PER_FURTHER_PART
        self.stream, self._parts = file, 0

    def count_parts(self, count: int = 1) -> None:
        self._parts += count
        if self._parts > self.most_parts:
            raise TooManyParts(
                f"the file has too many chunks, markers or entries: reading is limited to {self.most_parts:,} of them"
            )
        if self._parts % 256 < count:
            time.sleep(0)  # hands the GIL over, for which other threads would wait 5 ms each time

    def at(self, start: int, length: int) -> bytes:
        """Fewer bytes where the file ends."""
        self.stream.seek(min(start, self.size))
        return self.read(length)

    def copy(self, start: int, length: int, target: BytesIO) -> None:
        """In blocks, so that other threads get the GIL in between."""
        end = min(start + length, self.size)
        for position in range(start, end, _BLOCK):
            self.stream.seek(position)
            target.write(self.stream.read(min(_BLOCK, end - position)))

    # With these three, Pillow can read it as a file.
    def read(self, length: int) -> bytes:
        self.count_parts()
        if length > LARGEST_METADATA:
            require_bytes("a part of the file", min(length, self.size - self.tell()), LARGEST_METADATA)
        return self.stream.read(min(length, LARGEST_METADATA))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self.stream.seek(offset, whence)

    def tell(self) -> int:
        return self.stream.tell()


class Reader(ABC):
    """One image in one format. Making a reader looks only at the header."""

    size: tuple[int, int]
    """As stored, before `orientation`."""
    orientation = 1
    """The EXIF orientation that is still to be applied to what `load` returns."""
    reduction = 1
    """How many times smaller than `size` it is decoded, rounded up."""
    coded_bytes = 0
    """The most that `load` copies from the file."""

    # Measured on photos. Pillow itself takes four bytes a pixel, and most codecs hold copies of their own.
    bytes_per_pixel: float = 4
    seconds_per_pixel = 1e-8
    seconds_per_byte = 1e-8

    def __init__(self, file: ImageFile) -> None:
        self.file = file
        self.read_header()

    @abstractmethod
    def read_header(self) -> None: ...

    def inspect(self) -> None:  # noqa: B027 (most formats have nothing to add)
        """Refuses what takes more than the header to find, before any memory is set aside."""

    @abstractmethod
    def load(self) -> Image.Image: ...

    @property
    def pixels(self) -> int:
        """How many the codec works on."""
        return math.prod(self.size)

    def peak_bytes(self) -> float:
        return self.pixels * self.bytes_per_pixel + self.coded_bytes

    def seconds(self) -> float:
        return self.pixels * self.seconds_per_pixel + self.coded_bytes * self.seconds_per_byte

    def most_coded_bytes(self, per_pixel: int) -> int:
        """More than any encoder needs for an image of this size."""
        return (4 << 20) + per_pixel * math.prod(self.size)

    def require_little_waste(self, what: str) -> None:
        """Tiles overhang an image's edges, and transparency is coded apart, but only so far."""
        width, height = self.size
        if self.pixels > (limit := 4 * width * height + 4096**2):
            raise TooLarge(
                f"{what} {self.pixels / 1e6:,.0f} megapixels, "
                f"over the limit of {limit / 1e6:,.0f} for an image of {width} x {height}"
            )


def require_bytes(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"{what} takes {size / 1e6:,.1f} MB, over the limit of {limit / 1e6:,.1f} MB")


def loaded(image: Image.Image) -> Image.Image:
    image.decodermaxblock = _BLOCK  # type: ignore[attr-defined]  # after each read, a worker must wait for the GIL again
    image.load()
    return image
