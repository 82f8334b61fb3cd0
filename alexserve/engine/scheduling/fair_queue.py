"""Weighted fair queueing: requests take turns by what their items cost, not by how many they have."""

from collections import deque
from collections.abc import Iterable
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Generic, NamedTuple, TypeVar

Request = TypeVar("Request")
Item = TypeVar("Item")


class _Turn(NamedTuple, Generic[Request, Item]):
    due: float
    arrival: int
    request: Request
    items: deque[Item]
    item_cost: float


class FairQueue(Generic[Request, Item]):
    """Requests of one item each come out in the order that they went in."""

    def __init__(self) -> None:
        self._turns: list[_Turn[Request, Item]] = []
        self._arrivals = count()
        self._size = 0
        self._clock = 0.0
        """The work that a request would have had by now, had it always been waiting."""

    def __len__(self) -> int:
        return self._size

    def add(self, request: Request, items: Iterable[Item], item_cost: float) -> None:
        turn = _Turn(self._clock, next(self._arrivals), request, deque(items), item_cost)
        heappush(self._turns, turn)
        self._size += len(turn.items)

    def pop(self) -> tuple[Request, Item]:
        turn = heappop(self._turns)
        self._clock = max(turn.due, self._clock + turn.item_cost / (1 + len(self._turns)))
        self._size -= 1
        if len(turn.items) > 1:
            heappush(self._turns, turn._replace(due=turn.due + turn.item_cost))
        return turn.request, turn.items.popleft()

    def remove(self, request: Request) -> int:
        """How many of its items were still waiting."""
        removed = sum(len(turn.items) for turn in self._turns if turn.request is request)
        self._turns = [turn for turn in self._turns if turn.request is not request]
        heapify(self._turns)
        self._size -= removed
        return removed
