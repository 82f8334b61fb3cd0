"""Several server processes on one socket, for when one Python process cannot keep a GPU busy."""

import multiprocessing
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait

from alexserve.model.errors import AlexserveError

Serve = Callable[[int, Callable[[], None]], None]
"""Given its number, it serves until SIGTERM. It calls its second argument once it is ready."""


def run_workers(serve: Serve, count: int, all_ready: Callable[[], None]) -> None:
    """If one ends, all do: whatever restarts the server then starts from a known state."""
    context = multiprocessing.get_context("spawn")  # neither threads nor CUDA survive a fork
    workers = []
    try:
        for number in range(count):  # in turn, so that loading peaks once, and a failure is reported once
            news, teller = context.Pipe(duplex=False)
            workers.append(worker := context.Process(target=_work, args=(serve, number, teller)))
            worker.start()
            teller.close()
            try:
                if error := news.recv():
                    raise error
            except EOFError:
                raise AlexserveError(f"worker {number} ended while it was starting") from None
        all_ready()
        ended = wait([worker.sentinel for worker in workers])
        worker = next(worker for worker in workers if worker.sentinel in ended)
        worker.join()
        raise AlexserveError(f"worker {workers.index(worker)} ended with status {worker.exitcode}, so all have stopped")
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join()


def _work(serve: Serve, number: int, teller: "Connection[AlexserveError | None, None]") -> None:
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    try:
        serve(number, lambda: teller.send(None))
    except AlexserveError as error:
        teller.send(error)
    except KeyboardInterrupt:  # a terminal sends Ctrl-C to every process
        pass


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        signal.raise_signal(signal.SIGTERM)
