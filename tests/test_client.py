"""What is particular to `Client`. tests/test_python_api.py has what it shares with `Classifier`."""

import itertools
import socket
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer

import numpy as np
import pytest

from alexserve import AlexserveError, Classifier, Client, Failure, export_model
from alexserve.client import Unreachable
from alexserve.errors import TooLarge, UnknownModel
from tests.support import onnx_graphs
from tests.support.images import encoded, photo, png_claiming, scene
from tests.support.processes import eventually, run, serving

KEY = "voilà"
PHOTOS = [photo(seed) for seed in range(7)]


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """Its images have another size and filter than AlexNet's, and an odd margin around the crop."""
    file, labels = onnx_graphs.save(onnx_graphs.model(), folder := tmp_path_factory.mktemp("imported"))
    preprocessing = {"mean": (0.5,) * 3, "std": (0.5,) * 3, "crop_share": 32 / 37, "interpolation": "lanczos"}
    return export_model(file, folder / "net", labels=labels, **preprocessing)


@pytest.fixture(scope="module")
def strict(imported):
    limits = ["--max-images=3", "--max-request-mb=0.5", "--max-queued-mb=0.5", "--max-samples=8", "--root-path=/vision"]
    with serving(imported, "flowers", *limits, env={"ALEXSERVE_API_KEY": KEY}) as running:
        yield running


@pytest.fixture
def client(strict):
    with Client(strict.url, f"{KEY}\n", model="flowers") as client:
        yield client


def test_it_gives_a_classifiers_answers_within_the_servers_limits(client):
    with Classifier("flowers") as local:
        for name in ("labels", "version", "device", "precision"):
            assert getattr(client, name) == getattr(local, name)
        for method, options in [("predict", {"top_k": 2}), ("uncertainty", {"seed": 1, "samples": 4}), ("explain", {})]:
            ours, expected = (getattr(each, method)(PHOTOS, **options) for each in (client, local))
            assert [(type(each), each.label, each.prediction_set) for each in ours] == [
                (type(each), each.label, each.prediction_set) for each in expected
            ]
            assert [each.probability for each in ours] == pytest.approx([e.probability for e in expected], abs=1e-4)


def test_pixels_are_scaled_as_the_servers_model_needs(strict, imported):
    image = scene(size=(901, 640))
    with Client(strict.url, KEY) as client, Classifier(imported) as local:
        expected = local.embed(encoded(image), crops=10).embedding
        assert client.embed(np.asarray(image), crops=10).embedding == pytest.approx(expected, abs=1e-6)


def test_one_call_has_one_seed(client):
    assert len({each.seed for each in client.uncertainty(PHOTOS * 3, samples=2)}) == 1


def test_a_long_list_keeps_its_order(server):
    images = [b"" if number % 11 == 0 else PHOTOS[number % 7] for number in range(90)]
    with Client(server.url) as client:
        alone = {image: client.predict(image, crops=1).probability for image in PHOTOS} | {b"": None}
        answers = [getattr(each, "probability", None) for each in client.predict(images, crops=1)]
    assert answers == pytest.approx([alone[image] for image in images], abs=1e-4)


def test_a_long_list_has_several_requests_under_way():
    all_arrived = threading.Barrier(3)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            all_arrived.wait(timeout=20)
            self.send_error(502)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=lambda: [server.handle_request() for _ in range(3)], daemon=True).start()
        client = Client(f"http://127.0.0.1:{server.server_port}", retries=0, concurrency=3)
        with client, pytest.raises(AlexserveError, match="502"):
            client.predict(PHOTOS * 100)


def test_a_slow_source_gets_its_answers_before_the_next_batch_is_read(server):
    def camera():
        yield from (PHOTOS * 3)[:16]
        eventually(lambda: all(each.name != "alexserve-client" for each in threading.enumerate()))
        yield from itertools.repeat(PHOTOS[0], 100)

    with Client(server.url) as client:
        assert next(client.stream(frames := camera(), crops=1)).label
    assert len(list(frames)) >= 99


def test_a_stream_gives_every_answer_that_came_before_an_error(server, monkeypatch):
    with Client(server.url) as client:
        send = client._request

        def failing_on_the_last_batch(verb, route, files):
            if len(files) == 5:
                raise Unreachable("the connection broke")
            return send(verb, route, files)

        monkeypatch.setattr(client, "_request", failing_on_the_last_batch)
        results = client.stream(PHOTOS * 3, crops=1)
        assert all(next(results).label for _ in range(16))
        with pytest.raises(Unreachable):
            next(results)


IN_A_THREAD = """
import sys, threading, alexserve
def work():
    threading.main_thread().join()
    print(len(alexserve.Client(sys.argv[1]).predict([b""] * 40)))
alexserve.Client
threading.Thread(target=work).start()
"""


def test_a_thread_that_outlives_the_main_one_can_still_ask(server):
    done = run("-c", IN_A_THREAD, server.url, command=[sys.executable])
    assert done.stdout == "40\n", done.stderr


def test_only_the_image_that_is_over_a_limit_fails(client):
    results = client.predict([PHOTOS[0], PHOTOS[1] + bytes(8_000_000), png_claiming(10**5, 10**5), PHOTOS[2]], crops=1)
    assert [isinstance(each, Failure) and each.error.code for each in results] == [
        False,
        "too_large",
        "too_large",
        False,
    ]
    with pytest.raises(TooLarge, match="samples"):
        client.uncertainty(PHOTOS, samples=9)


def test_a_stream_reads_only_a_little_ahead(client):
    files = iter(PHOTOS * 1000)
    assert next(client.stream(files, crops=1)).label
    assert len(list(files)) > 6900


def test_a_wrong_key_or_model_raises(strict):
    with Client(strict.url, "wrong") as client, pytest.raises(AlexserveError) as refusal:
        client.predict(PHOTOS)
    assert refusal.value.code == "unauthorized"
    with Client(strict.url, KEY, model="roses") as client:
        for ask in (lambda: client.predict(PHOTOS), lambda: client.labels):
            with pytest.raises(UnknownModel, match="flowers"):
                ask()


def test_a_full_queue_is_retried(strict, client):
    head = f"POST /v1/predict HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 499000\r\n\r\n"
    with socket.create_connection(("127.0.0.1", strict.http.base_url.port)) as hog:
        hog.sendall(head.encode() + bytes(490_000))
        eventually(lambda: strict.metric("alexserve_queued_bytes") >= 490_000)
        with Client(strict.url, KEY, retries=0) as impatient, pytest.raises(AlexserveError) as refusal:
            impatient.predict(PHOTOS[0])
        assert refusal.value.code == "overloaded"
        threading.Timer(0.3, hog.close).start()
        assert client.predict(PHOTOS[0]).label


@contextmanager
def other_server(status):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request).start()
        yield f"http://127.0.0.1:{server.server_port}"


@pytest.mark.parametrize(("status", "code"), [(200, "bad_reply"), (502, "bad_reply"), (413, "too_large")])
def test_a_proxys_page_is_an_error(status, code):
    with (
        other_server(status) as url,
        Client(url) as client,
        pytest.raises(AlexserveError, match=str(status)) as refusal,
    ):
        client.predict(PHOTOS[0])
    assert refusal.value.code == code


def test_no_server_is_an_error():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(AlexserveError, match="no answer from") as refusal:
            Client(f"http://127.0.0.1:{silent.getsockname()[1]}", retries=0).predict(PHOTOS[0])
    assert refusal.value.code == "unreachable"
    with pytest.raises(AlexserveError, match="must start with http"):
        Client("localhost:8000")
