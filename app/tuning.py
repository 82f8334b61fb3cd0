"""Settings of the interpreter and the allocator, for a process that does nothing but serve."""

import ctypes
import gc
import platform
import sys
from typing import Final

# Inference threads need the GIL only briefly. Waiting for it behind a busy event loop would leave their cores idle.
_GIL_SWITCH_SECONDS: Final = 5e-5
# With a worker for each core, none is left idle, and each forced switch only costs time.
_GIL_SWITCH_SECONDS_ON_ONE_CORE: Final = 1e-3
# Python's default is below what a few requests in progress hold, so it would search them for cycles again and again.
_NEW_OBJECTS_PER_COLLECTION: Final = 5000
_LARGEST_REUSED_BLOCK: Final = 8 << 20


def tune_for_serving(has_one_core: bool) -> None:
    """Call it once the application is built."""
    sys.setswitchinterval(_GIL_SWITCH_SECONDS_ON_ONE_CORE if has_one_core else _GIL_SWITCH_SECONDS)
    gc.freeze()  # otherwise every full collection walks all modules, and pauses every thread
    gc.set_threshold(_NEW_OBJECTS_PER_COLLECTION)
    # glibc only reuses blocks up to the size of the largest that was ever freed. Without this, each image's buffers
    # would go back to the system, and be faulted in again for the next.
    bytes(_LARGEST_REUSED_BLOCK)


def return_free_memory() -> None:
    """glibc keeps freed memory for reuse, but in pieces that the next model may not fit."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
