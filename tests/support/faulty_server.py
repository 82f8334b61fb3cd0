"""`alexserve` with faults that a test switches on by making files in the folder that $FAULTS names."""

import os
import time
from pathlib import Path

from alexserve.cli.main import main
from alexserve.engine.backends.sessions import Session
from alexserve.engine.tasks import Task

faults = Path(os.environ["FAULTS"])
run_session, make_result = Session.__call__, Task.result


def faulty_session(session, array, *masks):
    while (faults / "pause").exists():
        time.sleep(0.005)
    # Given a wrong shape, ONNX Runtime itself raises.
    broken = (faults / "everything").exists() or ((faults / "black-images").exists() and not array.any())
    return run_session(session, array.ravel() if broken else array, *masks)


def buggy_result(*arguments):
    assert not (faults / "bug").exists(), "a secret of the server's"
    return make_result(*arguments)


Session.__call__, Task.result = faulty_session, buggy_result
main()
