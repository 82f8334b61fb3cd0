"""Several server processes on one socket. A supervisor replaces any that dies, and adds up what they measure.

Each worker has two pipes: the supervisor starts every exchange on one, and the worker on the other.

On Linux the workers are forks of the supervisor, so they start at once and share the memory of its imports. Neither
threads nor CUDA survive a fork, so the supervisor must use neither.
"""

import ctypes
import gc
import logging
import mmap
import multiprocessing
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Final, NoReturn, TypeAlias, cast

from prometheus_client.core import CounterMetricFamily

from alexserve.app.monitoring.snapshots import Snapshot
from alexserve.app.rollout import Rollout, on_sighup
from alexserve.app.shutdown import exit_for_signal, stop_on_signal
from alexserve.app.sizing import Sizing
from alexserve.engine.gpu_process import GpuProcess
from alexserve.errors import AlexserveError
from alexserve.ledger import Ledger

log = logging.getLogger(__name__)

Pipe: TypeAlias = "Connection[Any, Any]"
SharedMemory: TypeAlias = "mmap.mmap | ctypes.Array[ctypes.c_byte]"
Serve = Callable[[socket.socket, "SupervisorLink"], None]
"""Runs in each worker, and serves until SIGTERM."""

_FORKS: Final = sys.platform == "linux"
_TICK_SECONDS: Final = 0.1
_ANSWER_SECONDS: Final = 2
_SNAPSHOT_SECONDS: Final = 5  # what a worker has counted since its last snapshot dies with it
_RETRY_SECONDS: Final = 5


@dataclass
class SupervisorLink:
    """A worker's end of its pipes."""

    orders: Pipe
    requests: Pipe
    folders: dict[str, Path] | None
    """What the other workers are serving. None for the first worker."""
    memory: SharedMemory
    number: int
    _snapshot: Callable[[], Snapshot] = Snapshot

    @property
    def ledger(self) -> Ledger:
        return Ledger.in_memory(memoryview(self.memory), self.number)

    def obey(self, rollout: Rollout) -> None:
        threading.Thread(target=self._obey, args=[rollout], name="alexserve-orders", daemon=True).start()

    def ready(self, snapshot: Callable[[], Snapshot]) -> None:
        self._snapshot = snapshot
        self.requests.send("ready")

    def total(self) -> Snapshot:
        """The sum of every worker's snapshot, taken now. Call it from one thread only."""
        try:
            self.requests.send("total")
            return cast(Snapshot, self.requests.recv())
        except (EOFError, OSError):  # the server is stopping
            return self._snapshot()

    def _obey(self, rollout: Rollout) -> None:
        with suppress(EOFError, OSError):
            while order := self.orders.recv():
                if order == "reload":
                    rollout.reload()
                else:
                    self.orders.send((self._snapshot(), rollout.folders))
        # The supervisor closed the pipe, or died. It sends no signal, as on Windows that would kill us outright.
        signal.raise_signal(signal.SIGTERM)


@dataclass(eq=False)
class _Worker:
    process: BaseProcess
    number: int
    orders: Pipe
    requests: Pipe
    is_ready: bool = False
    snapshot: Snapshot = field(default_factory=Snapshot)
    owes_snapshot: bool = False
    error: AlexserveError | None = None

    def order(self, order: str) -> None:
        with suppress(OSError):  # it has died, which its other pipe will show
            self.orders.send(order)

    def close(self) -> None:
        self.orders.close()
        self.requests.close()


class Supervisor:
    def __init__(
        self, serve: Serve, listener: socket.socket, sizing: Sizing, drain_timeout: float, gpu: GpuProcess | None
    ) -> None:
        self._serve, self._listener, self._sizing, self._drain_timeout = serve, listener, sizing, drain_timeout
        self._gpu = gpu
        size = Ledger.bytes_for(sizing.workers)
        # Anonymous memory needs neither /dev/shm nor a writable folder, but only a fork can inherit it.
        self._memory: SharedMemory = mmap.mmap(-1, size) if _FORKS else multiprocessing.RawArray(ctypes.c_byte, size)
        self._workers: list[_Worker] = []
        self._folders: dict[str, Path] | None = None
        self._of_dead_workers = Snapshot()
        self._deaths = 0
        self._has_started = self._reload_wanted = False
        self._stop_signal = 0
        self._next_start = self._next_snapshots = 0.0

    def run(self, all_ready: Callable[[], None]) -> NoReturn:
        # The handlers only take note. Python would discard an exception that one of them raised during a fork.
        on_sighup(self._want_reload)
        stop_on_signal(self._want_stop)
        try:
            while not self._stop_signal:
                if not self._has_started and len(self._ready_workers) == self._sizing.workers:
                    self._has_started = True
                    all_ready()
                self._do_what_is_due()
                self._answer_workers()
        finally:
            self._stop()
        exit_for_signal(self._stop_signal)

    @property
    def _ready_workers(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker.is_ready]

    def _want_stop(self, number: int) -> None:
        self._stop_signal = number

    def _want_reload(self) -> None:
        self._reload_wanted = True

    def _do_what_is_due(self) -> None:
        if self._gpu:
            self._gpu.restart_if_dead()
        if self._reload_wanted and self._has_started:
            self._reload_wanted = False
            for worker in self._workers:
                worker.order("reload")
        if time.monotonic() > self._next_snapshots:
            self._take_snapshots()
        if time.monotonic() > self._next_start:
            self._start_missing_workers()

    def _answer_workers(self) -> None:
        readable = wait([worker.requests for worker in self._workers], _TICK_SECONDS)
        for worker in [each for each in self._workers if each.requests in readable]:
            if self._stop_signal:  # a worker that got it too has not died
                return
            try:
                self._answer(worker, worker.requests.recv())
            except (EOFError, OSError):
                self._bury(worker)

    def _start_missing_workers(self) -> None:
        """The first starts alone, so that it fills the graph cache and a failure is reported once."""
        ready = len(self._ready_workers)
        starting = len(self._workers) - ready
        at_once = self._sizing.starting_at_once if ready else 1
        missing = sorted(set(range(self._sizing.workers)) - {worker.number for worker in self._workers})
        if numbers := missing[: max(0, at_once - starting)]:
            self._take_snapshots()  # for the folders: the paths may by now lead to a broken model
        for number in numbers:
            self._start_worker(number)

    def _start_worker(self, number: int) -> None:
        context = multiprocessing.get_context("fork") if _FORKS else multiprocessing.get_context("spawn")
        (orders, their_orders), (requests, their_requests) = context.Pipe(), context.Pipe()
        our_ends = [orders, requests, *(pipe for each in self._workers for pipe in (each.orders, each.requests))]
        gc.freeze()  # a collection in the worker would write to every object, and so copy it
        with their_orders, their_requests:
            link = SupervisorLink(their_orders, their_requests, self._folders, self._memory, number)
            process = context.Process(
                target=_work, args=(self._serve, self._listener, link, our_ends if _FORKS else [])
            )
            process.start()
            self._workers.append(_Worker(process, number, orders, requests))

    def _answer(self, worker: _Worker, request: str | AlexserveError) -> None:
        if isinstance(request, AlexserveError):
            worker.error = request
        elif request == "ready":
            worker.is_ready = True
            if self._has_started:
                log.info("Worker %d has taken over", worker.process.pid)
                self._want_reload()  # it may have missed a rollout, and all must serve the same version
        else:
            self._take_snapshots()
            deaths = CounterMetricFamily(
                "alexserve_worker_deaths", "Workers that died and were replaced.", self._deaths
            )
            snapshots = [each.snapshot for each in self._workers]
            worker.requests.send(Snapshot.total([*snapshots, self._of_dead_workers, Snapshot([deaths])]))

    def _take_snapshots(self) -> None:
        """A worker that is too slow to answer keeps its last snapshot, and is not waited for until it has answered."""
        for worker in self._ready_workers:
            self._receive_snapshot(worker, 0)
        asked = [worker for worker in self._ready_workers if not worker.owes_snapshot]
        for worker in asked:
            worker.order("snapshot")
            worker.owes_snapshot = True
        deadline = time.monotonic() + _ANSWER_SECONDS
        for worker in asked:
            self._receive_snapshot(worker, max(0, deadline - time.monotonic()))
        self._next_snapshots = time.monotonic() + _SNAPSHOT_SECONDS

    def _receive_snapshot(self, worker: _Worker, seconds: float) -> None:
        with suppress(EOFError, OSError):
            if worker.orders.poll(seconds):
                (worker.snapshot, self._folders), worker.owes_snapshot = worker.orders.recv(), False

    def _bury(self, worker: _Worker) -> None:
        worker.close()
        worker.process.join(_ANSWER_SECONDS)
        worker.process.kill()
        worker.process.join()
        self._workers.remove(worker)
        Ledger.in_memory(memoryview(self._memory), worker.number).clear()
        ending = f"ended with status {worker.process.exitcode}"
        if worker.is_ready:
            log.error("Worker %d %s. Starting another", worker.process.pid, ending)
            self._of_dead_workers = Snapshot.total([self._of_dead_workers, worker.snapshot.counts_only()])
            self._deaths += 1
            return
        error = worker.error or AlexserveError(f"a worker {ending} while it was starting")
        if not (self._has_started and self._workers):
            raise error
        log.error("A new worker did not start, and the others go on serving: %s", error)
        self._next_start = time.monotonic() + _RETRY_SECONDS
        self._want_reload()  # if their folder is gone, what the paths lead to now may load

    def _stop(self) -> None:
        self._listener.close()  # while any process has it open, the kernel goes on accepting callers
        for worker in self._workers:
            worker.close()
        deadline = time.monotonic() + self._drain_timeout + 2
        for worker in self._workers:
            worker.process.join(max(0, deadline - time.monotonic()))
            worker.process.kill()


def _work(serve: Serve, listener: socket.socket, link: SupervisorLink, inherited: list[Pipe]) -> None:
    for pipe in inherited:  # a worker stops when its pipe closes, which needs every copy of the other end closed
        pipe.close()
    with suppress(KeyboardInterrupt, BrokenPipeError):  # a terminal sends Ctrl-C to every process
        try:
            serve(listener, link)
        except AlexserveError as error:
            link.requests.send(error)
