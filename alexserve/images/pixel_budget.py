"""Limits the total memory of the images that are being decoded at once."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from PIL import Image

from alexserve.ledger import Ledger

BYTES_PER_PIXEL: Final = 4
_POLL_SECONDS: Final = 0.002

# glibc keeps freed blocks of up to 32 MB in a per-thread arena, so with Pillow's 16 MB blocks every thread would hold
# on to the memory of its largest image. Larger blocks are returned to the system.
Image.core.set_block_size(max(Image.core.get_block_size(), 64 << 20))  # type: ignore[attr-defined]


def max_decode_bytes(max_pixels: int) -> int:
    """The memory limit for one image: what the largest allowed WebP needs, including the copies of its file."""
    return 16 * max_pixels + 400_000_000


class PixelBudget:
    """Shared by all workers. Small images never wait and are not counted, as each thread decodes one at a time."""

    def __init__(self, pixels: int, ledger: Ledger | None = None) -> None:
        ledger = ledger or Ledger()
        self._limit, self._held, self._waiting_since = pixels, ledger.decoding_pixels, ledger.waiting_for_pixels_since
        self._small = min(max(pixels // 50, 1_000_000), 4_000_000)
        self._turn = threading.Lock()

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        """Blocks until `pixels` are free. An image larger than the whole budget takes all of it."""
        if pixels <= self._small:
            yield
            return
        pixels = min(pixels, self._limit)
        # Threads take turns, and so do workers. Otherwise a stream of smaller images would starve a large one.
        with self._turn:
            self._waiting_since.own = time.monotonic_ns()
            while self._waiting_since.own > min(self._waiting_since.nonzero) or not self._take(pixels):
                time.sleep(_POLL_SECONDS)
            self._waiting_since.own = 0
        try:
            yield
        finally:
            self._held.add(-pixels)

    def _take(self, pixels: int) -> bool:
        """It adds before it checks, so that two workers cannot both take the last of the budget."""
        self._held.add(pixels)
        if not (fits := self._held.total <= self._limit):
            self._held.add(-pixels)
        return fits
