"""Ctrl-C, for the commands that run the engine.

A normal exit must wait for the workers, since ONNX Runtime aborts if Python shuts down under a running inference.
A worker may take long, or be stuck on a pipe, so these commands exit without shutting Python down.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Final, NoReturn

from tqdm import tqdm

INTERRUPTED: Final = 130
"""The exit status that shells give to Ctrl-C."""


def exit_on_ctrl_c() -> None:
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which Python would report as leaked
    _on_ctrl_c(_exit_now)


@contextmanager
def cleaning_up_on_ctrl_c() -> Iterator[None]:
    """For work that has temporary files to remove. A second Ctrl-C still exits at once."""
    _on_ctrl_c(_interrupt)
    try:
        yield
    finally:
        _on_ctrl_c(_exit_now)


def _on_ctrl_c(handler: Callable[..., NoReturn]) -> None:
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is for a script's background job
        signal.signal(signal.SIGINT, handler)


def _interrupt(*_: object) -> NoReturn:
    _on_ctrl_c(_exit_now)
    raise KeyboardInterrupt


def _exit_now(*_: object) -> NoReturn:
    with suppress(OSError, RuntimeError):  # the reader has gone, or the signal came in the middle of a write
        sys.stdout.flush()
        print(file=sys.stderr, flush=True)  # leave the progress bar's line
    os._exit(INTERRUPTED)
