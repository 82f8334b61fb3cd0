"""Worker threads that prepare items one by one and finish them in batches, across requests."""

import contextlib
import threading
import time
import traceback
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Final, Generic, NamedTuple, TypeVar

from alexserve.model.errors import AlexserveError

Item = TypeVar("Item")
Prepared = TypeVar("Prepared")
Answer = TypeVar("Answer")

_LONGEST_HOLD_SECONDS: Final = 0.05


class Finished(NamedTuple, Generic[Answer]):
    """What `prepare` returns for an item that needs no batch."""

    answer: Answer


@dataclass(eq=False)
class _Request(Generic[Item, Answer]):
    size: int
    waiting: deque[tuple[int, Item]]
    outcomes: dict[int, Answer | Exception] = field(default_factory=dict)
    future: Future[list[Answer | Exception]] = field(default_factory=Future)


class _Held(NamedTuple, Generic[Item, Prepared, Answer]):
    request: _Request[Item, Answer]
    position: int
    prepared: Prepared
    share: float
    since: float


class Batcher(Generic[Item, Prepared, Answer]):
    """No worker ever waits for a batch to fill: batches grow only while there is other work to do meanwhile.

    Requests take turns, an item each, so a large one does not starve small ones. An item that fails gets its
    exception as its outcome, and harms no other.
    """

    def __init__(
        self,
        prepare: Callable[[Item], Prepared | Finished[Answer]],
        finish: Callable[[list[Prepared]], list[Answer]],
        share_of_a_batch: Callable[[Prepared], float],
        workers: int,
        batches_at_once: int | None = None,
    ) -> None:
        self._prepare, self._finish, self._share_of_a_batch = prepare, finish, share_of_a_batch
        self._changed = threading.Condition()
        self._requests: deque[_Request[Item, Answer]] = deque()
        self._held: list[_Held[Item, Prepared, Answer]] = []
        self._batches_at_once = batches_at_once or workers
        self._preparing = self._finishing = self._in_batches = 0
        self._closed = False
        self._workers = [threading.Thread(target=self._work, name="alexserve", daemon=True) for _ in range(workers)]
        for worker in self._workers:
            worker.start()

    def submit(self, items: Sequence[Item]) -> Future[list[Answer | Exception]]:
        """The outcomes, in order. Cancelling the future drops whatever has not been started."""
        request: _Request[Item, Answer] = _Request(len(items), deque(enumerate(items)))
        if not items:
            request.future.set_result([])
            return request.future
        with self._changed:
            if self._closed:
                raise RuntimeError("the engine is closed")
            if not self._workers[0].is_alive():
                raise RuntimeError("threads do not survive a fork: make the Classifier in the process that uses it")
            self._requests.append(request)
            self._changed.notify(len(items))
        request.future.add_done_callback(partial(self._drop, request.waiting))
        return request.future

    @property
    def queue_depth(self) -> int:
        with self._changed:
            return sum(len(request.waiting) for request in self._requests)

    @property
    def has_one_item(self) -> bool:
        """Whether all but the asking worker have nothing to do. A hint, so it takes no lock."""
        return not self._requests and self._preparing + len(self._held) + self._in_batches == 1

    def close(self) -> None:
        """Finish everything that was submitted, and end the workers."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if threading.current_thread() not in self._workers:  # the garbage collector may close it from any thread
            for worker in self._workers:
                worker.join()

    def _drop(self, waiting: deque[tuple[int, Item]], _future: object) -> None:
        with self._changed:
            waiting.clear()

    def _work(self) -> None:
        while task := self._next_task():
            task()
            del task  # or an idle worker would keep its last upload alive

    def _next_task(self) -> Callable[[], None] | None:
        with self._changed:
            while True:
                may_finish = self._finishing < self._batches_at_once
                if self._held and may_finish and self._batch_is_due():
                    batch = self._take_batch()
                    self._finishing += 1
                    self._in_batches += len(batch)
                    self._changed.notify(bool(self._held) + len(self._requests))
                    return partial(self._run_batch, batch)
                if self._requests and (may_finish or not self._batch_is_full()):
                    if task := self._take_turn(self._requests.popleft()):
                        self._preparing += 1
                        return task
                elif self._closed and not self._requests:
                    self._changed.notify_all()
                    return None
                else:
                    self._changed.wait()

    def _batch_is_due(self) -> bool:
        overdue = time.monotonic() - self._held[0].since > _LONGEST_HOLD_SECONDS
        return not self._requests or overdue or self._batch_is_full()

    def _batch_is_full(self) -> bool:
        return sum(held.share for held in self._held) >= 1

    def _take_batch(self) -> list[_Held[Item, Prepared, Answer]]:
        """The oldest, and as many more as fit. So an item that fills a batch by itself delays no other."""
        size = max(1, bisect_right(list(accumulate(held.share for held in self._held)), 1))
        batch, self._held = self._held[:size], self._held[size:]
        return batch

    def _take_turn(self, request: _Request[Item, Answer]) -> Callable[[], None] | None:
        if not request.waiting:
            return None
        task = partial(self._prepare_item, request, *request.waiting.popleft())
        if request.waiting:
            self._requests.append(request)
        return task

    def _prepare_item(self, request: _Request[Item, Answer], position: int, item: Item) -> None:
        try:
            prepared: Prepared | Finished[Answer | Exception] = self._prepare(item)
        except Exception as error:
            prepared = Finished(_without_frames(error))
        if isinstance(prepared, Finished):
            with self._changed:
                self._preparing -= 1
            self._settle(request, position, prepared.answer)
        else:
            held = _Held(request, position, prepared, self._share_of_a_batch(prepared), time.monotonic())
            with self._changed:
                self._preparing -= 1
                self._held.append(held)

    def _run_batch(self, batch: list[_Held[Item, Prepared, Answer]]) -> None:
        outcomes = self._outcomes([held.prepared for held in batch])
        with self._changed:  # before any caller hears, and sends its next
            self._finishing -= 1
            self._in_batches -= len(batch)
        for held, outcome in zip(batch, outcomes, strict=True):
            self._settle(held.request, held.position, outcome)

    def _outcomes(self, batch: list[Prepared]) -> Sequence[Answer | Exception]:
        try:
            return self._finish(batch)
        except Exception as error:
            if len(batch) == 1:
                return [_without_frames(error)]
        return [outcome for prepared in batch for outcome in self._outcomes([prepared])]

    def _settle(self, request: _Request[Item, Answer], position: int, outcome: Answer | Exception) -> None:
        with self._changed:
            request.outcomes[position] = outcome
            if len(request.outcomes) < request.size:
                return
        with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
            request.future.set_result([request.outcomes[position] for position in range(request.size)])


def _without_frames(error: Exception) -> Exception:
    """Frames would keep a whole upload and its pixels alive until a garbage collection, so keep only their text."""
    if not isinstance(error, AlexserveError):
        error.add_note("".join(traceback.format_tb(error.__traceback__)))
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
