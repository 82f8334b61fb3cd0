"""Limits the total memory of the images that are being decoded at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from PIL import Image

BYTES_PER_PIXEL: Final = 4

# glibc keeps freed blocks of up to 32 MB in a per-thread arena, so with Pillow's 16 MB blocks every thread would hold
# on to the memory of its largest image. Larger blocks are returned to the system.
Image.core.set_block_size(max(Image.core.get_block_size(), 64 << 20))  # type: ignore[attr-defined]


def max_decode_bytes(max_pixels: int) -> int:
    """The memory limit for one image: what the largest allowed WebP needs, including the copies of its file."""
    return 16 * max_pixels + 400_000_000


class PixelBudget:
    """Small images never wait and are not counted, since each thread decodes only one at a time."""

    def __init__(self, pixels: int) -> None:
        self._total = self._free = pixels
        self._small = min(max(pixels // 50, 1_000_000), 4_000_000)
        self._freed = threading.Condition()
        self._turn = threading.Lock()

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        """Blocks until `pixels` are free. An image larger than the whole budget takes all of it."""
        if pixels <= self._small:
            yield
            return
        pixels = min(pixels, self._total)
        # Holding `_turn` while waiting keeps a stream of smaller images from starving a large one.
        with self._turn, self._freed:
            self._freed.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            yield
        finally:
            with self._freed:
                self._free += pixels
                self._freed.notify()
