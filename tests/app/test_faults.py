"""Overload, lost callers, failing inference and shutdown, each on a real server process."""

import http.client
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest
from PIL import Image

from tests.support.images import encoded, photo
from tests.support.processes import FAULTY_SERVE, eventually, serving

PHOTO = photo()
PADDED_PHOTO = PHOTO.ljust(900_000, b"\0")


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


def faulty_server(faults, *options):
    return serving("--threads=1", *options, command=FAULTY_SERVE, env={"FAULTS": str(faults)})


@pytest.fixture(scope="module")
def shared_server(faults):
    limits = ["--max-request-mb=1", "--max-queued-mb=3", "--upload-timeout=1"]
    with faulty_server(faults, "--workers=2", *limits) as running:
        yield running


@pytest.fixture
def server(shared_server):
    yield shared_server
    eventually(lambda: shared_server.metric("alexserve_queued_bytes") == 0)


@pytest.fixture
def own_server(faults):
    """One worker with the default limits, and free to be stopped."""
    with faulty_server(faults) as running:
        yield running


@pytest.fixture
def fault(faults):
    @contextmanager
    def switched_on(name):
        (faults / name).touch()
        try:
            yield
        finally:
            (faults / name).unlink()

    return switched_on


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as executor:
        yield executor


def counter(server, name, **labels):
    """A function that says how much the metric has grown since now."""
    start = server.metric(name, **labels)
    return lambda: server.metric(name, **labels) - start


def wait_until_queued(server, images):
    """Goes by the bytes, as the queue's depth depends on how many workers the images went to."""
    eventually(lambda: server.metric("alexserve_queued_bytes") >= sum(len(image) + 64_000 for image in images))


def status_from(connection):
    with http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status


def test_a_full_queue_says_when_to_retry_and_recovers(server, fault, pool):
    with fault("pause"):
        accepted = [pool.submit(server.predict, PADDED_PHOTO) for _ in range(3)]
        wait_until_queued(server, [PADDED_PHOTO] * 3)
        for body in (PADDED_PHOTO, [PADDED_PHOTO]):  # with a declared length, and chunked
            refused = server.predict(body)
            assert (refused.status_code, refused.json()["code"]) == (503, "overloaded")
            assert refused.headers["retry-after"] == "1"
            assert "limit of 3 MB" in refused.json()["detail"]
        assert server.http.get("/healthz").status_code == 200
    assert [reply.result().status_code for reply in accepted] == [200] * 3
    assert server.predict(PADDED_PHOTO).status_code == 200


def test_tiny_images_cannot_queue_without_end(server, fault, pool):
    dots = [("f", ("dot", encoded(Image.new("L", (1, 1)))))] * 100
    with fault("pause"):
        alone = pool.submit(server.predict, files=dots, crops=1)
        eventually(lambda: server.metric("alexserve_queue_depth") == 99)
        assert server.predict(files=dots).status_code == 503
    assert alone.result().status_code == 200


def test_an_oversized_request_is_refused_before_it_is_read(server):
    with server.start_upload(length=10**12) as connection:
        assert status_from(connection) == 413
    assert server.predict([PADDED_PHOTO] * 20).json()["code"] == "too_large"


def test_a_client_that_sends_everything_first_still_sees_its_refusal(server):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server.url}/v1/predict", bytes(50_000_000))
    with refusal.value:
        assert refusal.value.code == 413


def test_a_stalled_upload_times_out_and_frees_its_place(server):
    with server.start_upload(length=900_000, first_bytes=bytes(500_000)) as connection:
        assert status_from(connection) == 408
        assert server.metric("alexserve_queued_bytes") == 0


def test_a_trickle_times_out_but_a_slow_steady_upload_does_not(server):
    timeouts = counter(server, "alexserve_errors_total", code="upload_timeout")
    with server.start_upload(length=len(PADDED_PHOTO)) as steady, server.start_upload(length=1000) as trickle:
        for start in range(0, len(PADDED_PHOTO), 90_000):
            steady.sendall(PADDED_PHOTO[start : start + 90_000])
            trickle.sendall(b"\0")
            time.sleep(0.2)
        assert timeouts() == 1
        assert (status_from(steady), status_from(trickle)) == (200, 408)


def test_work_for_a_caller_who_left_is_dropped(server, fault):
    form = httpx.Request("POST", server.url, files=[("f", ("a.jpg", PHOTO))] * 20)
    body = form.read()
    left = counter(server, "alexserve_errors_total", code="caller_left")
    decoded = counter(server, "alexserve_stage_seconds_count", stage="decode")
    with fault("pause"):
        with server.start_upload(len(body), body, form.headers["content-type"]):
            eventually(lambda: server.metric("alexserve_queue_depth") == 19)
        server.start_upload(length=1000, first_bytes=b"half").close()
        eventually(lambda: left() == 2)
    assert server.predict(PHOTO).status_code == 200
    assert decoded() == 2


def test_a_large_request_does_not_starve_a_single_image(own_server, fault, pool):
    server, files = own_server, [("f", ("a.jpg", PHOTO))] * 256
    with fault("pause"):
        large = pool.submit(server.predict, files=files, crops=1, headers={"x-request-id": "large"})
        eventually(lambda: server.metric("alexserve_queue_depth") == 255)
        single = pool.submit(server.predict, PHOTO, crops=1, headers={"x-request-id": "single"})
        eventually(lambda: server.metric("alexserve_queue_depth") == 256)
    assert (single.result().status_code, large.result().status_code) == (200, 200)
    assert server.log.index("single POST") < server.log.index("large POST")


def test_a_failed_inference_fails_only_its_own_request(server, fault, pool):
    black = encoded(Image.new("RGB", (9, 9)))
    with fault("black-images"):
        with fault("pause"):
            replies = [pool.submit(server.predict, body) for body in (PHOTO, black, PHOTO)]
            wait_until_queued(server, (PHOTO, black, PHOTO))
        assert [reply.result().status_code for reply in replies] == [200, 500, 200]
        assert replies[1].result().json()["code"] == "inference_failed"
        assert server.http.get("/readyz").status_code == 200


def test_readyz_is_red_while_the_engine_cannot_recover(server, fault):
    with fault("everything"):
        assert server.predict(PHOTO).status_code == 500
        assert [server.http.get(path).status_code for path in ("/readyz", "/healthz")] == [503, 200]
    eventually(lambda: server.http.get("/readyz").status_code == 200, seconds=10)


def test_a_bug_goes_to_the_log_and_not_to_the_caller(server, fault):
    with fault("bug"):
        reply = server.predict(PHOTO)
    assert (reply.status_code, reply.json()["code"]) == (500, "internal_error")
    assert "secret" not in reply.text
    assert f"{reply.headers['x-request-id']} failed" in server.log
    assert "in buggy_result" in server.log
    assert server.predict(PHOTO).status_code == 200


def test_sigterm_finishes_every_accepted_request(own_server, fault, pool):
    server = own_server

    def refuses_connections():
        with suppress(ConnectionError), server.start_upload(length=0):
            return False
        return True

    with fault("pause"):
        accepted = [pool.submit(server.predict, PHOTO) for _ in range(6)]
        wait_until_queued(server, [PHOTO] * 6)
        with server.start_upload(len(PHOTO), PHOTO[:5000]) as uploading:
            server.http.get("/healthz")
            server.process.terminate()
            eventually(refuses_connections)
            uploading.sendall(PHOTO[5000:])
            finished_late = pool.submit(status_from, late := uploading.dup())
    with late:
        assert finished_late.result() == 200
    assert [reply.result().status_code for reply in accepted] == [200] * 6
    assert server.process.wait(30) == 0
