"""Naming models, and replacing one while the server runs."""

import gc
import shutil
import signal
import weakref
from contextlib import closing
from http.client import HTTPResponse

import pytest

from alexserve import Classifier
from alexserve.engine.engine import Engine, NamedImage
from alexserve.engine.tasks import Predict
from alexserve.manifest import BUILT_IN, read_manifest
from alexserve.options import PredictOptions
from alexserve.workflows.exporting import export_model
from tests.support import onnx_graphs
from tests.support.images import photo
from tests.support.processes import error_line, eventually, run, serving
from tests.support.rollouts import point, under_load
from tests.support.tiny_model import write_tiny_model

PHOTO = photo()


@pytest.fixture
def old(tmp_path):
    return write_tiny_model(tmp_path / "old", ["ant", "bee"])


@pytest.fixture
def new(tmp_path):
    return write_tiny_model(tmp_path / "new", ["ant", "bee", "cat"])


def version_of(folder):
    return read_manifest(folder).version


def workers_serving(server, **labels):
    return server.metric("alexserve_model_workers", **labels)


def wait_for(server, folder):
    eventually(lambda: workers_serving(server, version=version_of(folder)) == workers_serving(server))


def test_names_and_default_crops(old, new, tmp_path):
    shutil.copytree(old, tmp_path / "lr=0.1")
    shutil.copytree(new, tmp_path / "runs" / "wd=5")
    with serving("live=old", "lr=0.1", "runs/wd=5", "b.2=runs/wd=5", "--crops=1", cwd=tmp_path) as server:
        listed = [(each["name"], each["version"]) for each in server.http.get("/v1/models").json()["models"]]
        assert listed == [*zip(["live", "lr=0.1", "wd=5", "b.2"], map(version_of, [old, old, new, new]), strict=True)]
        assert f"version {version_of(old)}" in server.log
        assert [server.predict(PHOTO, **asked).json()["crops"] for asked in ({}, {"crops": 10})] == [1, 10]
        for path in ("/hf/live", "/predictions/live"):
            default, one, ten = (server.http.post(path + q, content=PHOTO).text for q in ("", "?crops=1", "?crops=10"))
            assert default == one != ten


def test_two_models_cannot_have_one_name(old, new):
    assert "both be called 'old'" in error_line(run("serve", old, f"old={new}", "--port=0"))


@pytest.mark.parametrize("workers", [1, 2])
def test_rollouts_and_a_broken_model_fail_no_request(old, new, tmp_path, workers):
    broken = shutil.copytree(new, tmp_path / "broken")
    (broken / "model.onnx").write_bytes((new / "model.onnx").read_bytes()[:1000])
    live = point(tmp_path / "live", old)
    with serving(live, f"--workers={workers}") as server, under_load(server, PHOTO) as replies:
        for folder in (new, old, new, broken, old):
            point(live, folder)
            server.process.send_signal(signal.SIGHUP)
            if folder == broken:
                eventually(lambda: server.metric("alexserve_rollout_failed", model="live") == workers)
                assert "model.onnx is damaged" in server.log
            wait_for(server, new if folder == broken else folder)
            enough = len(replies) + 10
            eventually(lambda enough=enough: len(replies) > enough)
        eventually(lambda: server.metric("alexserve_rollouts_total", outcome="loaded") == 4 * workers)
        assert server.metric("alexserve_rollouts_total", outcome="failed") == workers
        assert server.metric("alexserve_rollout_failed") == 0
    assert {reply.status_code for reply in replies} == {200}
    answers = {
        (reply.json()["version"], reply.json()["results"][0]["predictions"][0]["probability"]) for reply in replies
    }
    expected = {}
    for folder in (old, new):
        with Classifier(folder) as classifier:
            expected[version_of(folder)] = classifier.predict(PHOTO, crops=1).predictions[0].probability
    assert {version for version, _ in answers} == set(expected)
    assert all(probability == pytest.approx(expected[version], abs=1e-5) for version, probability in answers)


def test_watch_follows_a_link_and_waits_out_a_slow_copy(old, new, tmp_path):
    live, copy = point(tmp_path / "live", old), tmp_path / "copy"
    with serving(live, "--watch", "--workers=2") as server:
        with server.start_upload(len(PHOTO), PHOTO[:100]) as upload:
            eventually(lambda: server.metric("alexserve_queued_bytes") == 100)
            point(live, new)
            wait_for(server, new)
            upload.sendall(PHOTO[100:])
            with HTTPResponse(upload) as reply:
                reply.begin()
                assert version_of(old).encode() in reply.read()

        copy.mkdir()
        shutil.copy(old / "manifest.json", copy)
        point(live, copy)
        eventually(lambda: server.metric("alexserve_rollout_failed") == 2)
        assert server.predict(PHOTO).json()["version"] == version_of(new)
        assert server.http.get("/readyz").status_code == 200
        shutil.copy(old / "model.onnx", copy)
        wait_for(server, old)
        assert server.metric("alexserve_rollouts_total", outcome="failed") == 2


def test_another_kind_of_network_rolls_out_and_says_what_it_lacks(old, tmp_path):
    file, labels = onnx_graphs.save(onnx_graphs.model(onnx_graphs.with_softmax_spelt_out), tmp_path)
    preprocessing = {"mean": (0, 0, 0), "std": (1, 1, 1), "crop_share": 0.8}
    other = export_model(file, tmp_path / "other", labels=labels, **preprocessing)
    live = point(tmp_path / "live", old)
    with serving(live, "--watch") as server:
        point(live, other)
        wait_for(server, other)
        [described] = server.http.get("/v1/models").json()["models"]
        assert (described["preprocessing"]["resize"], described["preprocessing"]["crop"]) == (40, 32)
        for route, reason in (("uncertainty", "dropout"), ("explain", "heat maps")):
            assert described[route] is False
            assert reason in server.http.post(f"/v1/{route}", content=PHOTO).json()["detail"]
        for path in ("/v1/predict", "/v1/embed", "/hf/live"):
            assert server.http.post(path, content=PHOTO).status_code == 200
        assert server.http.get("/v1/monitor").json()["images"] == 2


def test_a_replaced_model_finishes_its_work_and_needs_no_collector_to_be_freed(new):
    """The server freezes the objects that it starts with, so a cycle would keep the first model for good."""
    gc.disable()
    try:
        with closing(Engine({"live": BUILT_IN})) as engine:
            backend = weakref.ref(engine.model().backend)
            task = Predict(engine.model(), PredictOptions())
            engine.load("live", new)
            [result] = engine.submit(task, [NamedImage(None, PHOTO)]).result()
            assert result.label in task.model.labels != engine.model().labels
            del task
            eventually(lambda: backend() is None, seconds=10)
    finally:
        gc.enable()
