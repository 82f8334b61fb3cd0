"""`alexserve` with faults that a test switches on by making files in the folder that $FAULTS names."""

import os
import time
from pathlib import Path

from alexserve.cli.main import main
from alexserve.engine.backends.sessions import Session
from alexserve.engine.tasks import Predict

faults = Path(os.environ["FAULTS"])
run_session, make_answer = Session.__call__, Predict.answer


def faulty_session(session, array, *masks):
    while (faults / "pause").exists():
        time.sleep(0.005)
    # Given a wrong shape, ONNX Runtime itself raises.
    broken = (faults / "everything").exists() or ((faults / "black-images").exists() and not array.any())
    return run_session(session, array.ravel() if broken else array, *masks)


def buggy_result(*arguments):
    assert not (faults / "bug").exists(), "a secret of the server's"
    return make_answer(*arguments)


Session.__call__, Predict.answer = faulty_session, buggy_result
main()
