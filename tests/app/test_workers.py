"""`serve --workers`."""

import re
import shutil

import httpx
import psutil
import pytest

from tests.support.images import photo
from tests.support.processes import error_line, eventually, run, serving


def workers_of(server):
    return [child for child in psutil.Process(server.process.pid).children() if "spawn_main" in str(child.cmdline())]


def test_each_worker_answers_and_all_drain(server):
    with serving("--workers=2") as several:
        numbers = set()
        for paused in (workers := workers_of(several)):
            paused.suspend()  # so that the other one accepts
            try:
                with httpx.Client(base_url=several.url, trust_env=False, timeout=60) as http:
                    assert http.post("/v1/predict", content=photo()).json() == server.predict(photo()).json()
                    numbers |= set(re.findall(r'worker="(\d)"', http.get("/metrics").text))
            finally:
                paused.resume()
        assert numbers == {"0", "1"}
        with several.start_upload(len(photo()), photo()[:100]) as upload:
            eventually(lambda: httpx.get(f"{several.url}/metrics", trust_env=False).text.count("} 100.0"))
            several.process.terminate()
            upload.sendall(photo()[100:])
            assert upload.recv(12) == b"HTTP/1.1 200"
        assert several.process.wait(30) == 0
        assert not any(worker.is_running() for worker in workers)


@pytest.mark.parametrize("victim", ["worker", "parent"])
def test_no_process_outlives_a_killed_one(victim):
    with serving("--workers=2") as several:
        workers = workers_of(several)
        (workers[0] if victim == "worker" else several.process).kill()
        assert several.process.wait(30) != 0
        eventually(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in workers))
        assert ("so all have stopped" in several.log) == (victim == "worker")


def test_a_model_that_does_not_load_is_one_line(small_model, tmp_path):
    (shutil.copytree(small_model, tmp_path / "broken") / "model.onnx").write_bytes(b"")
    assert "is damaged" in error_line(run("serve", tmp_path / "broken", "--workers=2", "--port=0"))
