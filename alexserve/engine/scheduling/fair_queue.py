"""Weighted fair queueing: requests take turns by what their items cost, not by how many they have."""

from collections import deque
from collections.abc import Iterable
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Generic, NamedTuple, TypeVar

Request = TypeVar("Request")
Item = TypeVar("Item")


class _Entry(NamedTuple, Generic[Request, Item]):
    start_time: float
    arrival: int
    request: Request
    items: deque[Item]
    item_cost: float


class FairQueue(Generic[Request, Item]):
    """Single-item requests are served first in, first out."""

    def __init__(self) -> None:
        self._heap: list[_Entry[Request, Item]] = []
        self._arrivals = count()
        self._size = 0
        self._virtual_time = 0.0
        """The service that a request would have received by now if it had always been queued."""

    def __len__(self) -> int:
        return self._size

    def add(self, request: Request, items: Iterable[Item], item_cost: float) -> None:
        entry = _Entry(self._virtual_time, next(self._arrivals), request, deque(items), item_cost)
        heappush(self._heap, entry)
        self._size += len(entry.items)

    def pop(self) -> tuple[Request, Item]:
        entry = heappop(self._heap)
        self._virtual_time = max(entry.start_time, self._virtual_time + entry.item_cost / (1 + len(self._heap)))
        self._size -= 1
        if len(entry.items) > 1:
            heappush(self._heap, entry._replace(start_time=entry.start_time + entry.item_cost))
        return entry.request, entry.items.popleft()

    def remove(self, request: Request) -> int:
        """Remove a request, and return how many of its items were still queued."""
        removed = sum(len(entry.items) for entry in self._heap if entry.request is request)
        self._heap = [entry for entry in self._heap if entry.request is not request]
        heapify(self._heap)
        self._size -= removed
        return removed
