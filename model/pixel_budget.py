"""Bounding the memory of the pictures that are being decoded at once."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from PIL import Image

# These codecs hold copies of their own. Measured, as multiples of Pillow's four bytes a pixel.
_COPIES: Final = {"WEBP": 4, "AVIF": 2.5, "HEIF": 2, "TIFF": 2}
_PROGRESSIVE_JPEG_COPIES: Final = 1.5

# glibc keeps freed blocks of up to 32 MB for the thread that used them, so with Pillow's 16 MB blocks every worker
# would keep the memory of its largest picture. Larger blocks go back to the system.
Image.core.set_block_size(max(Image.core.get_block_size(), 64 << 20))  # type: ignore[attr-defined]


def decoding_cost(image: Image.Image, full_size: tuple[int, int]) -> int:
    """In pixels. `full_size` is the size before any draft, which a progressive JPEG is buffered at regardless."""
    if image.info.get("progressive"):
        return round(math.prod(full_size) * _PROGRESSIVE_JPEG_COPIES)
    return round(math.prod(image.size) * _COPIES.get(image.format or "", 1))


class PixelBudget:
    def __init__(self, pixels: int) -> None:
        self._total = self._free = pixels
        self._freed = threading.Condition()
        self._turn = threading.Lock()

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        """Waits for room. A picture that costs more than the whole budget is decoded alone."""
        pixels = min(pixels, self._total)
        # Waiting inside `_turn` keeps a stream of small pictures from starving a large one.
        with self._turn, self._freed:
            self._freed.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            yield
        finally:
            with self._freed:
                self._free += pixels
                self._freed.notify()
