"""`serve --workers`."""

import shutil
from contextlib import contextmanager

import httpx
import psutil

from tests.support.images import photo
from tests.support.processes import error_line, eventually, run, serving
from tests.support.rollouts import point
from tests.support.tiny_model import write_tiny_model


def workers_of(server):
    return psutil.Process(server.process.pid).children()


@contextmanager
def avoiding(worker, server):
    """A client that the other worker accepts."""
    worker.suspend()
    try:
        with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http:
            yield http
    finally:
        worker.resume()


def test_workers_answer_alike_count_as_one_and_drain(server):
    with serving("--workers=2") as several:
        for paused in (workers := workers_of(several)):
            with avoiding(paused, several) as http:
                assert http.post("/v1/predict", content=photo()).json() == server.predict(photo()).json()
                assert http.get("/metrics").status_code == 200  # a stuck worker does not hold up a scrape for long
        eventually(lambda: several.http.get("/v1/monitor").json()["images"] == 2)
        assert several.metric("alexserve_requests_total", route="/v1/predict") == 2
        assert several.metric("alexserve_predictions_total") == 2
        with several.start_upload(len(photo()), photo()[:100]) as upload:
            eventually(lambda: several.metric("alexserve_queued_bytes") == 100)
            several.process.terminate()
            upload.sendall(photo()[100:])
            assert upload.recv(12) == b"HTTP/1.1 200"
        assert several.process.wait(30) == 0
        assert not any(worker.is_running() for worker in workers)


def test_a_dead_worker_is_replaced_even_while_the_path_is_broken(tmp_path):
    live = point(tmp_path / "live", write_tiny_model(tmp_path / "good", ["ant", "bee"]))
    with serving(live, "--workers=2") as several:
        several.http.headers["connection"] = "close"
        several.http.get("/healthz")  # closes the connection that is open, which may be to the victim
        victim, survivor = workers_of(several)
        with avoiding(survivor, several) as http:
            answer = http.post("/v1/predict", content=photo()).json()
        assert several.metric("alexserve_predictions_total") == 1
        point(live, tmp_path / "nowhere")
        victim.kill()
        eventually(lambda: "Starting another" in several.log)
        assert several.predict(photo()).json() == answer
        eventually(lambda: several.metric("alexserve_model_workers") == 2)
        with avoiding(survivor, several) as http:
            assert http.post("/v1/predict", content=photo()).json() == answer
        assert several.metric("alexserve_predictions_total") == 3
        assert several.metric("alexserve_worker_deaths_total") == 1

        shutil.rmtree(tmp_path / "good")
        for worker in workers_of(several):
            worker.kill()
        assert several.process.wait(60) == 1  # with nothing left to serve, it must not hold the port


def test_no_worker_outlives_the_supervisor():
    with serving("--workers=2") as several:
        workers = workers_of(several)
        several.process.kill()
        eventually(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in workers))


def test_a_model_that_does_not_load_is_one_line(small_model, tmp_path):
    (shutil.copytree(small_model, tmp_path / "broken") / "model.onnx").write_bytes(b"")
    assert "is damaged" in error_line(run("serve", tmp_path / "broken", "--workers=2", "--port=0"))
