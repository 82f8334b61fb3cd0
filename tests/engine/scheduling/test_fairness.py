"""Cheap work never waits for costly work. These tests check the order in which work ends, and not its speed."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from PIL import Image

from alexserve import Classifier
from alexserve.engine.engine import Engine, NamedImage
from alexserve.engine.scheduling import lanes
from alexserve.engine.scheduling.batcher import Batcher
from alexserve.engine.tasks import Explain, Predict, Uncertainty
from alexserve.options import ExplainOptions, PredictOptions, UncertaintyOptions
from tests.support.images import encoded, photo, png_claiming
from tests.support.processes import ROOT, eventually, serving

PHOTO = NamedImage(None, photo())
DOT = encoded(Image.new("L", (1, 1)))


class Held:
    """Makes each decode wait, except those of PHOTO. It stands for a step that takes as long as a test likes."""

    def __init__(self, decode):
        self.decode, self.released, self.waiting = decode, threading.Event(), []

    def __call__(self, source, *options):
        if source is not PHOTO.source:
            self.waiting.append(source)
            assert self.released.wait(60)
        return self.decode(source, *options)


@pytest.fixture
def engine(small_model):
    with closing(Engine({"small": small_model}, "cpu", threads=2)) as engine:
        yield engine


@pytest.fixture
def held(engine, monkeypatch):
    monkeypatch.setattr(engine.decoder, "decode", held := Held(engine.decoder.decode))
    yield held
    held.released.set()


def test_a_small_request_ends_while_every_kind_of_heavy_one_is_under_way(engine, held):
    model, dot, huge = engine.model(), NamedImage(None, DOT), NamedImage(None, png_claiming(14_000, 15_000))
    alone = engine.submit(Predict(model, PredictOptions(crops=10)), [PHOTO]).result(30)
    for task, images in [
        (Uncertainty(model, UncertaintyOptions(crops=10, samples=1024)), [dot] * 256),
        (Uncertainty(model, UncertaintyOptions(crops=10, samples=1024)), [dot]),
        (Predict(model, PredictOptions(crops=1)), [huge] * 256),
        (Predict(model, PredictOptions(crops=1)), [huge]),
        (Explain(model, ExplainOptions()), [dot] * 256),
        (Predict(model, PredictOptions(crops=10)), [dot] * 256),
    ]:
        heavy = [engine.submit(task, images) for _ in range(4)]
        eventually(lambda: len(held.waiting) >= engine.threads)
        assert engine.submit(Predict(model, PredictOptions(crops=10)), [PHOTO]).result(30) == alone
        assert not any(future.done() for future in heavy)


def test_a_small_request_does_not_wait_behind_a_stream_of_small_images(engine, held):
    task = Predict(engine.model(), PredictOptions(crops=10))
    with ThreadPoolExecutor(1) as pool:
        streamed = pool.submit(list, engine.stream(task, [PHOTO] * 4 + [NamedImage(None, photo())] * 30))
        try:
            eventually(lambda: len(held.waiting) == 2)
            [answer] = engine.submit(task, [PHOTO]).result(30)
        finally:
            held.released.set()
        assert streamed.result() == [answer] * 34


def test_uniform_traffic_has_one_thread_for_each_core(engine, held):
    sizes = [(320, 256), (200, 150), (640, 480), (500, 375)]
    futures = [
        engine.submit(Predict(engine.model(), PredictOptions(crops=10)), [NamedImage(None, photo(0, size))])
        for size in sizes * 4
    ]
    eventually(lambda: len(held.waiting) == 2)
    assert (engine.queue_depth, len(engine._lanes.batchers)) == (14, 1)
    held.released.set()
    assert all(future.result(30)[0].predictions for future in futures)


def test_a_heavy_request_has_every_thread_and_an_idle_lane_is_used_again(engine, held):
    engine.submit(Predict(engine.model(), PredictOptions(crops=1)), [PHOTO]).result(30)
    engine.submit(
        Uncertainty(engine.model(), UncertaintyOptions(crops=10, samples=1024)), [NamedImage(None, DOT)] * 256
    )
    eventually(lambda: len(held.waiting) == engine.threads)
    assert len(engine._lanes.batchers) == 1


def test_no_mix_of_costs_opens_more_than_six_lanes():
    released = threading.Event()
    every = lanes.Lanes(lambda: Batcher(released.wait, list, lambda _: 1, 1))
    futures = [every.submit([30], seconds=1.01**power) for power in range(-1000, 1000)]
    released.set()
    every.close(drain=True)
    assert len(every.batchers) == 6
    assert all(future.result(0) == [True] for future in futures)


def test_a_preview_of_a_huge_image_delays_no_small_request_and_can_be_cancelled(engine, held, monkeypatch):
    monkeypatch.setattr(engine.decoder, "preview", held)
    previews = [engine.preview(NamedImage(None, png_claiming(14_000, 15_000))) for _ in range(3)]
    eventually(lambda: engine.queue_depth == 1)
    assert engine.submit(Predict(engine.model(), PredictOptions(crops=1)), [PHOTO]).result(30)[0].predictions
    assert previews[-1].cancel()
    assert engine.queue_depth == 0


def test_closing_drops_waiting_work(engine, held):
    work = engine.submit(Predict(engine.model(), PredictOptions(crops=1)), [NamedImage(None, DOT)] * 100)
    work.add_done_callback(lambda _: held.released.set())
    eventually(lambda: len(held.waiting) == 2)
    engine.close()
    assert (work.cancelled(), len(held.waiting)) == (True, 2)
    with pytest.raises(RuntimeError, match="closed"):
        engine.preview(PHOTO)


def test_closing_a_classifier_finishes_what_was_asked(small_model):
    with Classifier(small_model, threads=1) as classifier:
        answers = classifier.stream([DOT] * 20)
        first = next(answers)
    assert list(answers) == [first] * 19


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_drops_the_work_of_other_threads(small_model):
    script = f"""
import alexserve, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
classifier = alexserve.Classifier({str(small_model)!r}, threads=1)
def ask():
    try:
        classifier.uncertainty([{DOT!r}] * 30, samples=1024, crops=10)
    except BaseException as error:
        print(type(error).__name__)
with classifier:
    (asking := threading.Thread(target=ask)).start()
    while classifier._engine.queue_depth < 25:
        pass
    print("busy", flush=True)
    threading.Event().wait(60)
"""
    with subprocess.Popen([sys.executable, "-Pc", script], stdout=-1, stderr=-1, text=True) as process:
        assert process.stdout.readline() == "busy\n"
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=60)
    assert errors.endswith("KeyboardInterrupt\n")
    assert output in ("CancelledError\n", "RuntimeError\n")


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def server(small_model, faults):
    """With one thread, and little patience for stuck work."""
    script = (
        "from alexserve.engine.scheduling import lanes; lanes._STUCK_SECONDS = 0; import tests.support.faulty_server"
    )
    options = [small_model, "--threads=1", "--max-samples=20000"]
    command, env = [sys.executable, "-c", script, "serve"], {"FAULTS": str(faults)}
    with serving(*options, command=command, env=env, cwd=ROOT) as running:
        yield running


def test_on_a_server_small_requests_overtake_a_heavy_image(server):
    alone = server.predict(PHOTO.source).json()["results"]
    before = server.metric("alexserve_stage_seconds_count", stage="convolutions")
    with ThreadPoolExecutor(1) as pool:
        heavy = pool.submit(server.http.post, "/v1/uncertainty?samples=20000&crops=10", content=DOT)
        eventually(lambda: server.metric("alexserve_stage_seconds_count", stage="convolutions") > before)
        assert [server.predict(PHOTO.source).json()["results"] for _ in range(3)] == [alone] * 3
        assert not heavy.done()
        assert heavy.result().status_code == 200


def test_readyz_is_red_while_inference_is_stuck(server, faults):
    (faults / "pause").touch()
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(server.predict, DOT, crops=1)
        try:
            eventually(lambda: server.http.get("/readyz").status_code == 503)
        finally:
            (faults / "pause").unlink()
        assert stuck.result().status_code == 200
    assert server.http.get("/readyz").status_code == 200
    assert "stuck" in server.log
