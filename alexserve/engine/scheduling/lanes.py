"""Keeping cheap requests from waiting behind costly ones.

One decode or one pass through the head can take seconds, and cannot be interrupted. So only requests of similar cost
share a lane (a pool of threads), and the operating system divides the cores between lanes. A lane has a thread for
each core, and uniform traffic needs only one lane.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Final, Generic

from alexserve.engine.scheduling.batcher import Answer, Batcher, Item, Prepared

_MAX_COST_RATIO: Final = 3
"""A request may join a busy lane whose cost is within this factor of its own."""
_MIN_SECONDS: Final = 0.004
MAX_SECONDS: Final = 2.0
"""Costs are clamped to this range, which allows at most six lanes. No single step takes far longer than the top."""
_STUCK_SECONDS: Final = 30
_STUCK_COST_FACTOR: Final = 100


@dataclass
class _Lane(Generic[Item, Prepared, Answer]):
    batcher: Batcher[Item, Prepared, Answer]
    seconds: float = _MIN_SECONDS
    """The cost of the last request that was assigned to it while it was idle."""


class Lanes(Generic[Item, Prepared, Answer]):
    def __init__(self, new_batcher: Callable[[], Batcher[Item, Prepared, Answer]]) -> None:
        self._new_batcher = new_batcher
        self._lanes = [_Lane(new_batcher())]
        self._lock = threading.RLock()  # the garbage collector may call `close` while it is held
        self._closed = False

    def submit(self, items: Sequence[Item], seconds: float) -> Future[list[Answer | Exception]]:
        """`seconds` is roughly how long one core would take for all the items."""
        with self._lock:
            if self._closed:
                raise RuntimeError("the engine is closed")
            return self._lane_for(min(max(seconds, _MIN_SECONDS), MAX_SECONDS)).batcher.submit(items, seconds)

    @property
    def batchers(self) -> list[Batcher[Item, Prepared, Answer]]:
        return [lane.batcher for lane in self._lanes]

    @property
    def is_stuck(self) -> bool:
        """Whether a lane has work, and has finished none of it for far longer than it should take."""
        return any(
            lane.batcher.unfinished
            and time.monotonic() - lane.batcher.last_progress > _STUCK_SECONDS + _STUCK_COST_FACTOR * lane.seconds
            for lane in self._lanes
        )

    def close(self, drain: bool) -> None:
        with self._lock:
            self._closed = True
        for batcher in self.batchers:
            batcher.close()
            if not drain:
                batcher.cancel_all()
        for batcher in self.batchers:
            batcher.join()

    def _lane_for(self, seconds: float) -> _Lane[Item, Prepared, Answer]:
        busy = [lane for lane in self._lanes if lane.batcher.unfinished]
        if similar := [lane for lane in busy if 1 / _MAX_COST_RATIO <= seconds / lane.seconds <= _MAX_COST_RATIO]:
            return min(similar, key=lambda lane: lane.seconds)
        if len(busy) == len(self._lanes):
            self._lanes.append(_Lane(self._new_batcher()))
        idle = next(lane for lane in self._lanes if not lane.batcher.unfinished)
        idle.seconds = seconds
        return idle
