"""Ctrl-C handling for the commands that run the engine.

A normal exit must wait for the engine's threads, since ONNX Runtime aborts if Python shuts down during an inference.
A thread may be slow, or blocked on a pipe, so these commands exit with `os._exit` instead.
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
    tqdm.set_lock(threading.RLock())  # the default lock is a semaphore, which Python would report as leaked
    _on_ctrl_c(_exit_now)


@contextmanager
def cleaning_up_on_ctrl_c() -> Iterator[None]:
    """Raise KeyboardInterrupt in this block, so that it removes its temporary files. A second Ctrl-C exits at once."""
    _on_ctrl_c(_interrupt)
    try:
        yield
    finally:
        _on_ctrl_c(_exit_now)


def _on_ctrl_c(handler: Callable[..., NoReturn]) -> None:
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # a script's background job ignores it
        signal.signal(signal.SIGINT, handler)


def _interrupt(*_: object) -> NoReturn:
    _on_ctrl_c(_exit_now)
    raise KeyboardInterrupt


def _exit_now(*_: object) -> NoReturn:
    with suppress(OSError, RuntimeError):  # the pipe is closed, or the signal interrupted a write
        sys.stdout.flush()
        print(file=sys.stderr, flush=True)  # end the progress bar's line
    os._exit(INTERRUPTED)
