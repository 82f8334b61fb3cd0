"""Runs a function in a subprocess, which has its own GIL and Pillow settings, and can crash without harm."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from alexserve.errors import AlexserveError, TooLarge

_Result = TypeVar("_Result")


def run_in_subprocess(function: Callable[[], _Result]) -> _Result:
    """Avoids multiprocessing, which would rerun the main script of any program that uses a `Classifier`."""
    command = [sys.executable, "-P", "-m", __name__]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    # A new session shields the child from a terminal's Ctrl-C, so that a server can finish its accepted requests.
    pipe, devnull = subprocess.PIPE, subprocess.DEVNULL
    child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=devnull, env=environment, start_new_session=True)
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


if __name__ == "__main__":
    try:
        result = pickle.load(sys.stdin.buffer)()
    except AlexserveError as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)
