"""`serve --capture`."""

import json
import shutil

import pytest
from filelock import FileLock

from alexserve.sorting import label_of
from tests.support.images import encoded, photo, scene
from tests.support.processes import error_line, eventually, run, serving
from tests.support.tiny_model import write_tiny_model

LABELS = ["../up", "/tmp/a\nb"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("models") / "tiny", LABELS)


def wait_for(server, outcome, count):
    eventually(lambda: server.metric("alexserve_captures_total", outcome=outcome) == count)


def test_only_doubtful_uploads_are_kept_with_their_answers(model, tmp_path):
    folder, png = tmp_path / "review", encoded(scene(1))
    with serving("flowers", model, "--capture", folder, "--capture-below=0") as server:
        assert server.predict(photo(), model="tiny").status_code == 200  # never unfamiliar, nor below 0
        reply = server.predict(files=[("f", ("../../mine.exe", png)), ("f", ("bad", b"?"))]).json()
        wait_for(server, "saved", 1)
        [image] = folder.rglob("*.png")
        assert image.read_bytes() == png
        assert "mine" not in str(image.relative_to(folder))
        assert image.parent == folder / reply["results"][0]["predictions"][0]["label"]
        answer = json.loads(image.with_suffix(".json").read_text())
        assert answer.items() >= {**reply["results"][0], "model": "flowers", "version": reply["version"]}.items()

        (folder / "corrected").mkdir()
        image.rename(folder / "corrected" / image.name)
        server.http.post("/hf/flowers", content=png)
        wait_for(server, "duplicate", 1)
        assert sorted(path.suffix for path in folder.glob("*/*")) == [".json", ".png"]


def test_workers_share_the_cap_and_labels_stay_inside_the_folder(model, tmp_path):
    folder = tmp_path / "review"
    with serving(model, "--capture", folder, "--capture-below=1", "--max-capture-mb=0.2", "--workers=2") as server:
        for seed in range(30):
            assert server.predict(photo(seed), {"connection": "close"}, crops=1).status_code == 200
        eventually(lambda: server.metric("alexserve_captures_total") == 30)
        assert "--max-capture-mb" in server.log
    assert list(tmp_path.iterdir()) == [folder]
    assert {label_of(path.parent.name) for path in folder.glob("*/*")} <= set(LABELS)
    assert 100_000 < sum(path.stat().st_size for path in folder.glob("*/*")) <= 200_000


def test_a_stuck_or_failing_disk_neither_delays_nor_fails_a_request(model, tmp_path):
    (folder := tmp_path / "review").mkdir()
    with serving(model, "--capture", folder, "--capture-below=1") as server:
        with FileLock(folder / ".lock"):
            assert server.predict(photo(0)).status_code == 200
            assert server.metric("alexserve_captures_total") == 0
        wait_for(server, "saved", 1)

        shutil.rmtree(folder)
        folder.write_text("in the way")
        assert [server.predict(photo(seed)).status_code for seed in (1, 2)] == [200, 200]
        wait_for(server, "failed", 2)
        assert server.log.count("Not capturing uploads") == 1

        folder.unlink()
        server.predict(photo(3))
        wait_for(server, "saved", 2)


def test_a_folder_that_cannot_be_made_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    assert "not a writable folder" in error_line(run("serve", "--capture", tmp_path / "file" / "review", "--port=0"))
