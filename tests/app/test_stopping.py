"""SIGTERM and Ctrl-C, in one process and in several."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.support.images import photo
from tests.support.processes import FAULTY_SERVE, eventually, has_ended, serving
from tests.support.sockets import Caller, head

UPLOAD = head("POST /v1/predict", f"Content-Length: {len(photo())}", "Expect: 100-continue")


def refuses_connections(server):
    try:
        with Caller(server):
            return False
    except ConnectionRefusedError:
        return True


@pytest.mark.parametrize(("second_signal", "status"), [(None, 0), (signal.SIGTERM, 143)])
def test_a_stuck_engine_does_not_keep_the_process(tmp_path, second_signal, status):
    command = [*FAULTY_SERVE, f"--drain-timeout={60 if second_signal else 0.3}"]
    with serving(command=command, env={"FAULTS": str(tmp_path)}) as server, Caller(server, UPLOAD) as caller:
        (tmp_path / "pause").touch()
        assert caller.reply().status == 100
        caller.send(photo())
        eventually(lambda: server.metric("alexserve_stage_seconds_count", stage="decode"))
        server.process.terminate()
        if second_signal:
            eventually(lambda: refuses_connections(server))
            server.process.send_signal(second_signal)
        else:
            reply = caller.reply()
            assert reply.status == 503
            assert "at most 0.3 seconds" in reply.json()["detail"]
        assert server.process.wait(10) == status


def test_a_sigterm_that_arrives_during_a_fork_is_not_lost():
    program = (
        "import os, signal; from alexserve.cli.main import main;"
        "os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGTERM)); main()"
    )
    command = [sys.executable, "-P", "-c", program, "serve", "--workers=2", "--port=0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0
    assert "Traceback" not in done.stderr


def test_workers_stop_accepting_and_reset_nobody():
    with serving("--workers=2") as server, ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        family = psutil.Process(server.process.pid).children()
        finishing, stalled = (stack.enter_context(Caller(server, UPLOAD)) for _ in range(2))
        assert finishing.reply().status == stalled.reply().status == 100
        half_a_head = stack.enter_context(Caller(server, head()[:9]))
        for each in family:
            each.suspend()  # so that only the kernel has accepted these
        waiting = [stack.enter_context(Caller(server, head())) for _ in range(300)]
        server.process.send_signal(signal.SIGINT)
        for each in family:
            each.send_signal(signal.SIGINT)  # as a terminal does, which must not count as a second signal
            each.resume()
        assert list(pool.map(lambda caller: caller.reply().status, waiting)) == [200] * 300
        time.sleep(0.3)
        eventually(lambda: refuses_connections(server), seconds=5)
        finishing.send(photo())
        half_a_head.send(head()[9:])
        for reply in (finishing.reply(), half_a_head.reply()):
            assert (reply.status, reply.headers["connection"]) == (200, "close")
        assert server.process.poll() is None
        server.process.terminate()
        assert server.process.wait(10) == 143
        eventually(lambda: all(map(has_ended, family)), seconds=10)
        assert "Traceback" not in server.log
