"""Calling a function in a process of its own, which has its own GIL, its own Pillow settings and its own fate."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from alexserve.errors import AlexserveError, TooLarge

_Result = TypeVar("_Result")


def in_own_process(function: Callable[[], _Result]) -> _Result:
    """Not multiprocessing, which would run the main script of a program that merely uses a `Classifier`."""
    command = [sys.executable, "-P", "-m", __name__]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    # A new session keeps a terminal's Ctrl-C away, so that a server can finish what it has accepted.
    pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
    child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=nowhere, env=environment, start_new_session=True)
    with child:
        assert child.stdin and child.stdout  # noqa: PT018
        with suppress(BrokenPipeError), child.stdin:
            pickle.dump(function, child.stdin)
        reply = child.stdout.read()
    if child.returncode:
        raise TooLarge(f"decoding the image ended its process (status {child.returncode}), probably for lack of memory")
    outcome: _Result | AlexserveError = pickle.loads(reply)
    if isinstance(outcome, AlexserveError):
        raise outcome
    return outcome


def _answer_one_call() -> None:
    function = pickle.load(sys.stdin.buffer)
    try:
        outcome = function()
    except AlexserveError as error:
        outcome = error
    pickle.dump(outcome, sys.stdout.buffer)


if __name__ == "__main__":
    _answer_one_call()
