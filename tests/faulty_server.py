"""`alexserve` with faults that a test switches on by making files in the folder that $FAULTS names."""

import os
import time
from pathlib import Path

from alexserve.cli import main
from alexserve.engine import core
from alexserve.engine.runtime import Session

faults = Path(os.environ["FAULTS"])
run_session, top_predictions = Session.__call__, core.top_predictions


def faulty_session(session, array):
    while (faults / "pause").exists():
        time.sleep(0.005)
    # Given a wrong shape, ONNX Runtime itself raises.
    broken = (faults / "everything").exists() or ((faults / "black-pictures").exists() and not array.any())
    return run_session(session, array.ravel() if broken else array)


def buggy_predictions(*arguments):
    assert not (faults / "bug").exists(), "a secret of the server's"
    return top_predictions(*arguments)


Session.__call__, core.top_predictions = faulty_session, buggy_predictions
main()
