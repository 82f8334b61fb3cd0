"""Workers that share one GPU process. Without a GPU, that process runs the GPU's graphs on the CPU provider."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from alexserve import Classifier
from tests.support.gpu import DEVICES
from tests.support.images import photo
from tests.support.processes import ALEXSERVE, ROOT, error_line, eventually, has_ended, run, serving
from tests.support.reference import by_index, distance
from tests.support.rollouts import point, under_load
from tests.support.tiny_model import write_tiny_model

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture
def env(device):
    paths = [str(ROOT / "tests/support/pretend_gpu"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)} if device == "cpu" else {}


def gpu_process_of(supervisor):
    children = [each for each in psutil.Process(supervisor.pid).children() if not has_ended(each)]
    return next((child for child in children if "spawn_main" in str(child.cmdline())), None)


def test_each_caller_gets_its_own_answer_through_rollouts_and_a_crash(env, tmp_path):
    live = point(tmp_path / "live", write_tiny_model(tmp_path / "first", ["ant", "bee", "cat"]))
    asked = [(kind, seed) for seed in range(8) for kind in ("predict", "uncertainty", "explain")]
    with serving(live, "--workers=2", env=env) as server, Classifier(live, device="cpu") as exact:

        def check(question):
            kind, seed = question
            options = {"seed": seed} if kind == "uncertainty" else {}
            reply = server.http.post(f"/v1/{kind}", content=photo(seed), params=options).json()
            assert reply["device"] == "cuda"
            expected = getattr(exact, kind)(photo(seed), **options)
            assert distance(by_index(reply["results"][0]), by_index(expected)) < 1e-4

        with ThreadPoolExecutor(12) as pool:
            list(pool.map(check, asked))
        [embedded] = server.http.post("/v1/embed", content=photo()).json()["results"]
        assert embedded["embedding"] == pytest.approx(exact.embed(photo()).embedding, abs=1e-4)

        first = gpu_process_of(server.process)
        threads_with_a_model = first.num_threads()
        with under_load(server, photo()) as replies:
            for labels in ("ab", "abcd"):
                point(live, write_tiny_model(tmp_path / labels, labels))
                server.process.send_signal(signal.SIGHUP)
                eventually(lambda labels=labels: server.metric("alexserve_rollouts_total") == len(labels))
            eventually(lambda: first.num_threads() <= threads_with_a_model + 2)  # the old models are freed
            first.kill()
            before = len(replies)
            eventually(lambda: len(replies) > before + 8)
        assert {reply.status_code for reply in replies} == {200}
        assert len(replies[-1].json()["results"][0]["predictions"]) == 4
        assert "The GPU's process ended with status -9" in server.log

        second = gpu_process_of(server.process)
        with server.start_upload(len(photo()), photo()[:100]) as upload:
            eventually(lambda: server.metric("alexserve_queued_bytes") == 100)
            for process in (second, server.process):  # as a service manager does
                process.terminate()
            upload.sendall(photo()[100:])
            assert upload.recv(12) == b"HTTP/1.1 200"
        assert server.process.wait(30) == 0
        assert has_ended(second)
        assert "Traceback" not in server.log


def test_it_does_not_outlive_a_killed_server(env, tmp_path):
    with serving(write_tiny_model(tmp_path / "tiny", "ab"), "--workers=2", env=env) as server:
        process = gpu_process_of(server.process)
        server.process.kill()
        eventually(lambda: has_ended(process))


def test_a_hangup_and_ctrl_c_while_it_starts(env):
    command = [*ALEXSERVE, "serve", "--workers=2", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=os.environ | env, start_new_session=True) as server:
        try:
            process = eventually(lambda: gpu_process_of(server))
            eventually(lambda: process.cpu_times().user > 0.1)  # it is in the middle of its imports
            for number in (signal.SIGHUP, signal.SIGINT):
                os.killpg(server.pid, number)
            assert b"Traceback" not in server.communicate(timeout=30)[1]
            assert server.returncode == 130
        finally:
            server.kill()


def test_a_model_that_does_not_load_there_is_one_line(env, tmp_path):
    (write_tiny_model(tmp_path / "tiny", "ab") / "model.onnx").write_bytes(b"cut")
    done = run("serve", tmp_path / "tiny", "--workers=2", "--port=0", env=os.environ | env)
    assert "model.onnx is damaged" in error_line(done)
