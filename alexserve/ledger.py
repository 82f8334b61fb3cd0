"""Numbers that a server's worker processes share, so that they keep to one set of limits and divide the cores.

Each worker writes only its own part of a number. So no lock is shared, and a worker that is killed holds nobody up.
"""

import threading
from dataclasses import dataclass, field, fields
from typing import Self

import numpy as np


class Tally:
    """A number with a part for each worker. By default, this process is the only worker."""

    def __init__(self, parts: memoryview | None = None, worker: int = 0) -> None:
        self.parts = parts or np.zeros(1, np.int64).data
        self._worker = worker
        self._lock = threading.RLock()  # the garbage collector may close an engine while it is held

    @property
    def own(self) -> int:
        return self.parts[self._worker]

    @own.setter
    def own(self, value: int) -> None:
        self.parts[self._worker] = value

    @property
    def total(self) -> int:
        return sum(self.parts)

    @property
    def nonzero(self) -> list[int]:
        return list(filter(None, self.parts))

    def add(self, amount: int) -> None:
        with self._lock:
            self.parts[self._worker] += amount


@dataclass(frozen=True)
class Ledger:
    unfinished_images: Tally = field(default_factory=Tally)
    decoding_pixels: Tally = field(default_factory=Tally)
    waiting_for_pixels_since: Tally = field(default_factory=Tally)
    """In `time.monotonic_ns`, or 0. The worker that has waited longest goes first."""
    queued_bytes: Tally = field(default_factory=Tally)
    pipelined_bytes: Tally = field(default_factory=Tally)
    capture_bytes: Tally = field(default_factory=Tally)
    connections: Tally = field(default_factory=Tally)
    accepting_until: Tally = field(default_factory=Tally)
    """In `time.monotonic_ns`. A worker keeps moving it ahead, so one that is stuck is soon passed over."""
    failing: Tally = field(default_factory=Tally)
    """1 for a worker whose engine is not working."""

    @classmethod
    def bytes_for(cls, workers: int) -> int:
        return len(fields(cls)) * workers * np.int64().nbytes

    @classmethod
    def in_memory(cls, shared: memoryview, worker: int) -> Self:
        table = np.frombuffer(shared, np.int64).reshape(len(fields(cls)), -1)
        return cls(*(Tally(row.data, worker) for row in table))

    def clear(self) -> None:
        """Give back all that this worker holds."""
        for tally in vars(self).values():
            tally.own = 0
