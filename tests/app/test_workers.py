"""`serve --workers`."""

import shutil
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
import pytest
from loky import cpu_count

from tests.support.images import photo
from tests.support.processes import FAULTY_SERVE, error_line, eventually, has_ended, run, serving
from tests.support.rollouts import point
from tests.support.sockets import Caller, head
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
        with suppress(psutil.NoSuchProcess):
            worker.resume()


def ports_held(worker):
    return {each.raddr.port for each in worker.net_connections() if each.status == psutil.CONN_ESTABLISHED}


@pytest.mark.skipif(cpu_count() < 2, reason="needs two CPUs")
def test_by_default_each_cpu_has_a_worker_with_its_share_of_the_callers():
    with serving(env={"ALEXSERVE_WORKERS": "", "LOKY_MAX_CPU_COUNT": "2"}) as several, ExitStack() as stack:
        idle, busy = workers_of(several)
        idle.suspend()
        callers = [stack.enter_context(Caller(several, head())) for _ in range(32)]
        assert [caller.reply().status for caller in callers] == [200] * 32  # a stuck worker is passed over
        idle.resume()

        def has_evened_out():
            for position, caller in enumerate(callers):
                caller.send(head())
                if caller.reply().headers["connection"] == "close":
                    callers[position] = stack.enter_context(Caller(several))
            return len(ports_held(idle)) >= 13 and len(ports_held(busy)) >= 13

        eventually(has_evened_out)


def test_the_limits_are_shared_and_a_dead_worker_gives_back_its_part():
    padded = photo().ljust(800_000, b"\0")
    with serving("--workers=2", "--max-request-mb=1", "--max-queued-mb=1", "--max-connections=8") as several:
        with several.start_upload(len(padded), padded[:-1]) as upload:
            eventually(lambda: several.metric("alexserve_queued_bytes") == len(padded) - 1)
            [holder] = [each for each in workers_of(several) if upload.getsockname()[1] in ports_held(each)]
            with avoiding(holder, several) as http:
                assert http.post("/v1/predict", content=padded).status_code == 503
                holder.kill()
                eventually(lambda: http.post("/v1/predict", content=padded).status_code == 200)
        eventually(lambda: "has taken over" in several.log)
        with ExitStack() as stack:
            silent = [stack.enter_context(Caller(several)) for _ in range(16)]
            assert stack.enter_context(Caller(several, head())).reply().status == 200
            for caller in silent:
                caller.socket.setblocking(False)
            eventually(lambda: sum(bool(caller.file.peek()) for caller in silent) >= 9, seconds=5)


def test_one_failing_worker_makes_the_server_unready(tmp_path):
    with serving("--workers=2", command=FAULTY_SERVE, env={"FAULTS": str(tmp_path)}) as several:
        failing, sound = workers_of(several)
        (tmp_path / "everything").touch()
        with avoiding(sound, several) as http:
            assert http.post("/v1/predict", content=photo()).status_code == 500
            assert http.get("/readyz").status_code == 503

        def sound_worker_says(status):
            with avoiding(failing, several) as http:
                return http.get("/readyz").status_code == status

        eventually(lambda: sound_worker_says(503))
        (tmp_path / "everything").unlink()
        eventually(lambda: sound_worker_says(200))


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
        eventually(lambda: all(map(has_ended, workers)))


def test_a_model_that_does_not_load_is_one_line(small_model, tmp_path):
    (shutil.copytree(small_model, tmp_path / "broken") / "model.onnx").write_bytes(b"")
    assert "is damaged" in error_line(run("serve", tmp_path / "broken", "--workers=2", "--port=0"))
