"""Several server processes on one socket, for when one Python process cannot keep a GPU busy."""

import multiprocessing
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from alexserve.app.settings import ServerSettings
from alexserve.errors import AlexserveError

Serve = Callable[[socket.socket, int, Callable[[], None]], None]
"""Takes the listening socket, the worker's number and a callback to call once it is ready. Serves until SIGTERM."""


def run_workers(serve: Serve, listener: socket.socket, settings: ServerSettings, all_ready: Callable[[], None]) -> None:
    """If one worker exits, all are stopped, so that a supervisor restarts the server from a known state."""
    context = multiprocessing.get_context("spawn")  # neither threads nor CUDA survive a fork
    workers, pipes = [], []
    try:
        with listener:  # while any process has it open, the kernel goes on accepting callers
            for number in range(settings.workers):  # one by one, to limit peak memory and report a failure once
                ours, theirs = context.Pipe()
                pipes.append(ours)
                with theirs:
                    worker = context.Process(target=_work, args=(serve, listener, number, theirs))
                    worker.start()
                    workers.append(worker)
                try:
                    if error := ours.recv():
                        raise error
                except EOFError:
                    raise AlexserveError(f"worker {number} ended while it was starting") from None
        all_ready()
        while not (ended := wait([worker.sentinel for worker in workers], timeout=1)):
            pass  # on Windows, Ctrl-C does not interrupt the wait
        worker = next(worker for worker in workers if worker.sentinel in ended)
        worker.join()
        raise AlexserveError(f"worker {workers.index(worker)} ended with status {worker.exitcode}, so all have stopped")
    finally:
        for pipe in pipes:
            pipe.close()
        deadline = time.monotonic() + settings.drain_timeout + 2
        for worker in workers:
            worker.join(max(0, deadline - time.monotonic()))
            worker.kill()


def _work(serve: Serve, listener: socket.socket, number: int, pipe: "Connection[AlexserveError | None, None]") -> None:
    threading.Thread(target=_stop_when_closed, args=[pipe], daemon=True).start()
    with suppress(KeyboardInterrupt, BrokenPipeError):  # a terminal sends Ctrl-C to every process
        try:
            serve(listener, number, lambda: pipe.send(None))
        except AlexserveError as error:
            pipe.send(error)


def _stop_when_closed(pipe: "Connection[AlexserveError | None, None]") -> None:
    """Stops this worker when the parent closes the pipe or dies. On Windows, a signal would kill it outright."""
    with suppress(EOFError, OSError):
        pipe.recv()
    signal.raise_signal(signal.SIGTERM)
