import csv
import json
import os
import shutil
import socket
import sys

import pytest

from alexserve import Classifier
from tests.support.images import photo
from tests.support.processes import error_line, run, serving
from tests.support.tiny_model import write_tiny_model


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("models") / "small", ["ant", "=bee()", "chat noir é", "dog\x1b[2J"])


@pytest.fixture
def album(tmp_path):
    (tmp_path / "trip").mkdir()
    for seed, name in enumerate(["a.jpg", "trip/été.jpg"]):
        (tmp_path / name).write_bytes(photo(seed))
    return tmp_path


def test_predict_gives_the_engines_answers(album, tiny_model):
    done = run("predict", album, "--model", tiny_model, "--format", "jsonl", "--crops", 1, "--top-k", 2)
    assert done.returncode == 0
    with Classifier(tiny_model) as classifier:
        expected = classifier.predict([album / "a.jpg", album / "trip/été.jpg"], crops=1, top_k=2)
    assert [json.loads(line) for line in done.stdout.splitlines()] == [result.model_dump() for result in expected]


def test_output_is_utf8_in_any_locale(album):
    assert "été.jpg" in run("predict", album, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout


def test_predict_goes_on_past_a_bad_file(album):
    (album / "b.jpg").write_text("not an image")
    done = run("predict", album, album / "missing.png", "--format", "jsonl")
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert ["error" in line for line in lines] == [False, True, False, True]
    assert (done.returncode, error_line(done)) == (1, "alexserve: 2 of 4 files could not be read")
    assert "five flowers" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse these file names")
def test_names_and_labels_stay_text(tmp_path, tiny_model):
    for name in ["=1+1.jpg", 'two\nlines,"quoted".jpg', os.fsdecode(b"latin-\xe9.jpg")]:
        (tmp_path / name).write_bytes(photo())
    table, sheet = (
        run("predict", ".", "--model", tiny_model, "--format", kind, cwd=tmp_path) for kind in ("table", "csv")
    )
    assert len(table.stdout.splitlines()) == 3 * 5
    assert "\x1b" not in table.stdout
    rows = list(csv.DictReader(sheet.stdout.splitlines()))
    assert {row["filename"] for row in rows} == {"'=1+1.jpg", r'two\nlines,"quoted".jpg', r"latin-\xe9.jpg"}
    assert {row["label"] for row in rows} == {"ant", "'=bee()", "chat noir é", r"dog\x1b[2J"}
    assert sum(float(row["probability"]) for row in rows) == pytest.approx(3)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar(album):
    script = "import os, pty, sys, termios; reader, writer = pty.openpty(); termios.tcsetwinsize(writer, (24, 80));"
    script += "import subprocess; subprocess.run(sys.argv[1:], stderr=writer); print(os.read(reader, 9999))"
    assert (
        "0/2" in run("-m", "alexserve", "predict", album, command=[sys.executable, "-c", script, sys.executable]).stdout
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve", "roses"], "no model 'roses'"),
        (["serve", "~no-such-user/model"], "there is no model"),
        (["serve", "trip"], "not a model folder"),
        (["serve", "--port", "high"], "port"),
        (["serve", "--device", "tpu"], "'auto', 'cuda' or 'cpu'"),
        (["serve", "--cors-origin", "example.com"], "cors_origin"),
        (["predict", "a.jpg", "--crops", "5"], "--crops"),
        (["predict", "a.jpg", "--model", "a.jpg"], "alexserve export"),
        (["export", "a.jpg", "--out", "out"], "neither a PyTorch file"),
        (["export", "imagenet", "--out", "a.jpg/out"], "cannot write"),
        (["train", "nowhere", "--out", "out"], "does not exist"),
    ],
)
def test_a_mistake_is_one_line(arguments, cause, album):
    done = run(*arguments, cwd=album)
    assert cause in error_line(done)
    assert len(done.stderr.splitlines()) == 1


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in error_line(run("serve", "--port", port))


def test_two_models_cannot_share_a_name(tiny_model, tmp_path):
    twin = shutil.copytree(tiny_model, tmp_path / "small")
    assert "both be called 'small'" in error_line(run("serve", tiny_model, twin))


def test_a_model_folder_here_goes_before_the_built_in_name(tiny_model, tmp_path, monkeypatch):
    shutil.copytree(tiny_model, tmp_path / "flowers")
    monkeypatch.chdir(tmp_path)
    with Classifier("flowers") as named, Classifier() as default:
        assert (named.labels[0], default.labels[0]) == ("ant", "daisy")


def test_options_are_also_variables_and_options_win(tiny_model):
    variables = {"ALEXSERVE_MODEL": f"{tiny_model}, flowers", "ALEXSERVE_PRECISION": "fp32", "ALEXSERVE_THREADS": "7"}
    with serving("--threads=3", env=variables) as server:
        models = server.http.get("/v1/models").json()["models"]
        assert [(model["name"], model["precision"]) for model in models] == [("small", "fp32"), ("flowers", "fp32")]
        assert "Threads per lane: 3" in server.log
