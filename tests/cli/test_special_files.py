"""Pipes, sockets, devices and links among the images, and Ctrl-C."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import chdir, contextmanager

import pytest

from alexserve.datasets.folders import find_images
from alexserve.datasets.splitting import split_for_training
from tests.support.class_folders import write_classes
from tests.support.images import photo
from tests.support.processes import ALEXSERVE, error_line, run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files and signals")

CAUSES = {
    "broken.jpg": "broken link to 'gone.jpg'",
    "device.jpg": "not a regular file",
    "loop.jpg": "broken link",
    "pipe.jpg": "not a regular file",
    "socket.jpg": "not a regular file",
}


@pytest.fixture
def data(tmp_path):
    """Two classes of two images. One also has a file for each of `CAUSES`, and some that are passed over."""
    data = tmp_path / "data"
    write_classes(data, 2, ["sky", "turf"])
    (data / "sky").rename(data / "roses")
    (data / "turf").rename(data / "daisy")
    with chdir(data / "roses"), socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket.jpg")
        os.mkfifo("pipe.jpg")
        os.mkfifo("pipe")
    links = {"broken.jpg": "gone.jpg", "device.jpg": os.devnull, "loop.jpg": "loop.jpg", "up": ".."}
    for name, target in links.items():
        (data / "roses" / name).symlink_to(target)
    return data


def assert_named(failures):
    details = {each["filename"].rpartition("/")[2]: each["error"]["detail"] for each in failures}
    assert details.keys() == CAUSES.keys()
    assert all(cause in details[name] for name, cause in CAUSES.items())


def test_predict_gives_each_an_error_and_goes_on(data):
    done = run("predict", data, "--format=jsonl")
    assert_named(line for line in map(json.loads, done.stdout.splitlines()) if "error" in line)
    assert error_line(done) == "alexserve: 5 of 9 files could not be read"


def test_evaluate_names_them(data):
    summary = json.loads(run("evaluate", data, "--other", data, "--json").stdout)
    for part in (summary, summary["other"]):
        assert_named(part["unreadable"])
        assert (part["images"], part["unsupported_files"]) == (4, ["roses/pipe"])


def test_training_skips_them_with_a_warning(data, caplog):
    (data / "tulips").symlink_to("unmounted")
    training, held_out = split_for_training(data, seed=0)
    assert sorted(path for path, _ in training + held_out) == sorted(data.glob("*/*.JPG"))
    assert all(name in caplog.text for name in [*CAUSES, "tulips"])
    assert list(find_images(data)) == sorted(data.glob("*/*.JPG"))


def test_a_pipe_that_the_user_names_is_read():
    done = subprocess.run([*ALEXSERVE, "predict", "/dev/stdin", "--format=jsonl"], input=photo(), capture_output=True)
    assert json.loads(done.stdout)["predictions"]


@contextmanager
def started(*arguments):
    """The command, once its engine is running."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on SIG_IGN
    process = subprocess.Popen([*ALEXSERVE, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, inherited)
    with process:
        try:
            assert any(line.startswith("Running on") for line in process.stderr)
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_two_quick_ctrl_cs_end_it_quietly(command, tmp_path):
    (tmp_path / "roses").mkdir()
    (tmp_path / "roses/0.jpg").write_bytes(photo())
    for number in range(1, 3000):
        (tmp_path / f"roses/{number}.jpg").hardlink_to(tmp_path / "roses/0.jpg")
    with started(command, tmp_path) as process:
        for pause in (0.3, 0.002):
            time.sleep(pause)
            process.send_signal(signal.SIGINT)
        _, messages = process.communicate(timeout=30)
    assert (process.returncode, messages.strip()) == (130, "")


def test_ctrl_c_ends_a_wait_on_a_pipe_and_keeps_the_output_so_far(tmp_path):
    (image := tmp_path / "a.jpg").write_bytes(photo())
    os.mkfifo(pipe := tmp_path / "pipe")
    with started("predict", image, pipe, "--format=csv") as process, pipe.open("wb"):  # opens once it is being read
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=30)
    assert process.returncode == 130
    assert output.startswith("filename,rank")
    assert output.endswith("\n")
