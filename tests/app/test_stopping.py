"""SIGTERM and Ctrl-C, in one process and in several."""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.support.images import photo
from tests.support.processes import ROOT, eventually, serving
from tests.support.sockets import Caller, head

UPLOAD = head("POST /v1/predict", f"Content-Length: {len(photo())}", "Expect: 100-continue")


def refuses_connections(server):
    try:
        with Caller(server):
            return False
    except ConnectionRefusedError:
        return True


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("second_signal", "status"), [(None, 0), (signal.SIGTERM, 143)])
def test_a_stuck_engine_does_not_keep_the_process(tmp_path, second_signal, status):
    command = [
        sys.executable,
        "-m",
        "tests.support.faulty_server",
        "serve",
        f"--drain-timeout={60 if second_signal else 0.3}",
    ]
    with serving(command=command, env={"FAULTS": str(tmp_path)}, cwd=ROOT) as server, Caller(server, UPLOAD) as caller:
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
