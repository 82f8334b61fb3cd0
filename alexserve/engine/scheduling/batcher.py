"""A thread pool that prepares items one at a time, then runs them in batches across requests."""

import contextlib
import math
import threading
import time
import traceback
from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Final, Generic, NamedTuple, TypeVar

from alexserve.engine.scheduling.fair_queue import FairQueue
from alexserve.errors import AlexserveError
from alexserve.ledger import Tally

Item = TypeVar("Item")
Prepared = TypeVar("Prepared")
Answer = TypeVar("Answer")

CONCURRENT_GPU_BATCHES: Final = 2  # one runs while the CPU works on the other
_MAX_HOLD_SECONDS: Final = 0.1


class Finished(NamedTuple, Generic[Answer]):
    """What `prepare` returns for an item that needs no batch."""

    answer: Answer


@dataclass(eq=False)
class _Request(Generic[Answer]):
    size: int
    outcomes: dict[int, Answer | Exception] = field(default_factory=dict)
    future: Future[list[Answer | Exception]] = field(default_factory=Future)


class _Held(NamedTuple, Generic[Prepared, Answer]):
    request: _Request[Answer]
    position: int
    prepared: Prepared
    batch_share: float
    since: float


class Batcher(Generic[Item, Prepared, Answer]):
    """Threads never wait for a batch to fill: a batch grows only while there are other items to prepare.

    Requests get equal thread time. An item that fails gets its exception as its outcome, and affects no other item.
    """

    def __init__(
        self,
        prepare: Callable[[Item], Prepared | Finished[Answer]],
        run_batch: Callable[[list[Prepared]], list[Answer]],
        batch_share: Callable[[Prepared], float],
        threads: int,
        batches_at_once: int | None = None,
        all_unfinished: Tally | None = None,
    ) -> None:
        """`batches_at_once` is for batches that run on a GPU, and so take no core.

        `all_unfinished` counts the items of all a server's workers. Those that have any divide `threads` between them.
        """
        self.waiting: FairQueue[_Request[Answer], tuple[int, Item]] = FairQueue()
        self.unfinished = 0
        """How many items are queued, held for a batch or being processed."""
        self.preparing = 0
        self.last_progress = time.monotonic()
        self._prepare, self._run_batch, self._batch_share = prepare, run_batch, batch_share
        self._condition = threading.Condition()
        self._requests: dict[Future[list[Answer | Exception]], _Request[Answer]] = {}
        self._held: list[_Held[Prepared, Answer]] = []
        self._batches_at_once = batches_at_once or threads
        self._batches_take_cores = not batches_at_once
        self._all_unfinished = all_unfinished or Tally()
        self._running_batches = 0
        self._closed = False
        self._max_threads = threads
        self._threads = [self._start_thread()]  # the others start when there is work for them

    def submit(self, items: Sequence[Item], cost: float = 1) -> Future[list[Answer | Exception]]:
        """Return a future of the outcomes, in order. `cost` covers all the items. Cancelling drops unstarted ones."""
        request: _Request[Answer] = _Request(len(items))
        if not items:
            request.future.set_result([])
            return request.future
        with self._condition:
            if self._closed:
                raise RuntimeError("the engine is closed")
            if not self._threads[0].is_alive():
                raise RuntimeError("threads do not survive a fork: make the Classifier in the process that uses it")
            if not self.unfinished:
                self.last_progress = time.monotonic()
            while len(self._threads) < min(self._max_threads, self.unfinished + len(items)):
                self._threads.append(self._start_thread())
            self._count_unfinished(len(items))
            self._requests[request.future] = request
            self.waiting.add(request, enumerate(items), cost / len(items))
            self._wake_threads()
        request.future.add_done_callback(self._on_request_done)
        return request.future

    def cancel_all(self) -> None:
        with self._condition:
            futures = list(self._requests)
        for future in futures:
            future.cancel()

    def close(self) -> None:
        """Take no more work. The threads exit once every submitted item is finished or cancelled."""
        with self._condition:
            self._closed = True
            self._condition.notify_all()

    def join(self) -> None:
        if threading.current_thread() not in self._threads:  # the garbage collector may close it from any thread
            for thread in self._threads:
                thread.join()

    def _on_request_done(self, future: Future[list[Answer | Exception]]) -> None:
        with self._condition:
            request = self._requests.pop(future)
            if future.cancelled():
                kept = [held for held in self._held if held.request is not request]
                dropped = self.waiting.remove(request) + len(self._held) - len(kept)
                self._count_unfinished(-dropped)
                self._held = kept
                self._condition.notify_all()

    def _start_thread(self) -> threading.Thread:
        thread = threading.Thread(target=self._work, name="alexserve", daemon=True)
        thread.start()
        return thread

    def _free_cores(self) -> int:
        busy_workers = len(self._all_unfinished.nonzero) or 1
        in_use = self.preparing + (self._running_batches if self._batches_take_cores else 0)
        return math.ceil(self._max_threads / busy_workers) - in_use

    def _wake_threads(self) -> None:
        if steps := bool(self._held) + len(self.waiting):
            self._condition.notify(min(steps, self._free_cores()))

    def _work(self) -> None:
        while step := self._next_step():
            step()
            del step  # otherwise an idle thread would keep its last upload alive

    def _next_step(self) -> Callable[[], None] | None:
        with self._condition:
            while True:
                may_run_batch = self._running_batches < self._batches_at_once
                has_core = self._free_cores() > 0
                if has_core and self._held and may_run_batch and self._batch_is_due():
                    batch = self._take_batch()
                    self._running_batches += 1
                    self._wake_threads()
                    return partial(self._process_batch, batch)
                if has_core and self.waiting and (may_run_batch or not self._batch_is_full()):
                    self.preparing += 1
                    step = partial(self._prepare_item, *self.waiting.pop())
                    self._wake_threads()  # another worker may have freed its cores
                    return step
                if self._closed and not self.waiting:
                    self._condition.notify_all()
                    return None
                self._condition.wait()

    def _batch_is_due(self) -> bool:
        overdue = time.monotonic() - self._held[0].since > _MAX_HOLD_SECONDS
        return not self.waiting or overdue or self._batch_is_full()

    def _batch_is_full(self) -> bool:
        return sum(held.batch_share for held in self._held) >= 1

    def _take_batch(self) -> list[_Held[Prepared, Answer]]:
        """Take the oldest item and as many more as fit. An item that fills a batch runs alone."""
        size = max(1, bisect_right(list(accumulate(held.batch_share for held in self._held)), 1))
        batch, self._held = self._held[:size], self._held[size:]
        return batch

    def _prepare_item(self, request: _Request[Answer], numbered: tuple[int, Item]) -> None:
        position, item = numbered
        try:
            prepared: Prepared | Finished[Answer] | Finished[Exception] = self._prepare(item)
        except BaseException as error:
            prepared = Finished(_as_outcome(error))
        with self._condition:
            self.preparing -= 1
            if not isinstance(prepared, Finished) and not request.future.cancelled():
                batch_share = self._batch_share(prepared)
                self._held.append(_Held(request, position, prepared, batch_share, time.monotonic()))
                return
            self._count_finished(1)
        if isinstance(prepared, Finished):
            self._record_outcome(request, position, prepared.answer)

    def _process_batch(self, batch: list[_Held[Prepared, Answer]]) -> None:
        outcomes = self._outcomes([held.prepared for held in batch])
        with self._condition:  # update the counts before a caller can get its result and submit again
            self._running_batches -= 1
            self._count_finished(len(batch))
        for held, outcome in zip(batch, outcomes, strict=True):
            self._record_outcome(held.request, held.position, outcome)

    def _count_unfinished(self, items: int) -> None:
        self.unfinished += items
        self._all_unfinished.add(items)

    def _count_finished(self, items: int) -> None:
        self._count_unfinished(-items)
        self.last_progress = time.monotonic()

    def _outcomes(self, batch: list[Prepared]) -> Sequence[Answer | Exception]:
        try:
            return self._run_batch(batch)
        except BaseException as error:
            if len(batch) == 1:
                return [_as_outcome(error)]
        return [outcome for prepared in batch for outcome in self._outcomes([prepared])]

    def _record_outcome(self, request: _Request[Answer], position: int, outcome: Answer | Exception) -> None:
        with self._condition:
            request.outcomes[position] = outcome
            if len(request.outcomes) < request.size:
                return
        with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
            request.future.set_result([request.outcomes[position] for position in range(request.size)])


def _as_outcome(error: BaseException) -> Exception:
    """Replace the traceback with its text. Its frames would keep the upload and pixels alive until the next GC."""
    # A panic in a Rust library is not an Exception, and must not kill the thread.
    outcome = error if isinstance(error, Exception) else RuntimeError(repr(error))
    if not isinstance(error, AlexserveError):
        outcome.add_note("".join(traceback.format_tb(error.__traceback__)))
    outcome.__cause__ = outcome.__context__ = None
    return outcome.with_traceback(None)
