"""Runs that are killed, and runs in several processes."""

import shutil
import subprocess
import sys

import pytest
import torch

from alexserve import AlexserveError, Classifier
from alexserve.model.sources import load_weights
from alexserve.workflows.exporting import export_model
from alexserve.workflows.training import train
from tests.support.class_folders import HASTY, TINTS, recipe_file, tinted, write_classes
from tests.support.processes import ALEXSERVE, ROOT, eventually, run

EPOCHS = 25


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("data"), 8)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return recipe_file(tmp_path_factory.mktemp("recipe"), f"{HASTY}batch_size = 8\nepochs = {EPOCHS}")


@pytest.fixture(scope="module")
def killed_run(data, recipe, tmp_path_factory):
    out = tmp_path_factory.mktemp("killed")
    with subprocess.Popen([*ALEXSERVE, "train", data, "--out", out, "--recipe", recipe, "--seed", "7"]) as process:
        try:
            eventually((out / "metrics.csv").exists, seconds=300)
            with pytest.raises(AlexserveError, match="another run"):
                train(data, out, resume=True)
        finally:
            process.kill()
    assert not (out / "checkpoint.pt").exists()
    return out


@pytest.fixture
def unfinished(killed_run, tmp_path):
    return shutil.copytree(killed_run, tmp_path / "unfinished")


def test_an_interrupted_run_can_be_exported_and_fine_tuned(data, unfinished, tmp_path):
    saved = torch.load(unfinished / "progress.pt")["trainer"]["weights"]
    with Classifier(export_model(unfinished, tmp_path / "model")) as classifier:
        assert classifier.labels == tuple(sorted(folder.name for folder in data.iterdir()))
    network = load_weights(str(unfinished / "progress.pt")).network
    assert torch.equal(network.classifier[6].weight, saved["network.classifier.6.weight"])
    tuned = train(data, tmp_path / "tuned", init=unfinished, epochs=1)
    assert load_weights(str(tuned)).provenance["init"] == "unfinished"


def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(data, recipe, unfinished, tmp_path, caplog):
    caplog.set_level("INFO", "alexserve")
    train(data, unfinished, resume=True)
    assert "Resuming after epoch" in caplog.text
    assert "Training should take about" in caplog.text
    assert "Epoch 1 of" not in caplog.text
    train(data, tmp_path / "unbroken", recipe=recipe, seed=7, resume=True)
    assert (unfinished / "model.onnx").read_bytes() == (tmp_path / "unbroken/model.onnx").read_bytes()
    assert len((unfinished / "metrics.csv").read_text().splitlines()) == 1 + EPOCHS

    train(data, unfinished, resume=True)
    assert "already finished" in caplog.text
    with pytest.raises(AlexserveError, match="other options"):
        train(data, unfinished, epochs=3, resume=True)
    relabelled = shutil.copytree(data, tmp_path / "relabelled")
    (relabelled / "sky").rename(relabelled / "was-sky")
    (relabelled / "turf").rename(relabelled / "sky")
    (relabelled / "was-sky").rename(relabelled / "turf")
    with pytest.raises(AlexserveError, match="not the ones"):
        train(relabelled, unfinished, resume=True)


def test_a_kill_during_the_export_can_be_resumed_with_the_same_options(data, recipe, unfinished):
    for name in ("checkpoint.pt", "model.onnx"):
        (unfinished / name).write_bytes(b"written just before the kill")
    train(data, unfinished, arch="compact", recipe=recipe, seed=7, resume=True)
    assert load_weights(str(unfinished / "checkpoint.pt")).provenance["epochs"] == EPOCHS


@pytest.mark.parametrize(
    ("choices", "resume", "cause"),
    [
        ({}, False, "add --resume"),
        ({"seed": 8}, True, "other options"),
        ({"epochs": 3}, True, "other options"),
        ({"arch": "paper"}, True, "other options"),
    ],
)
def test_an_unfinished_run_is_never_changed_into_another(choices, resume, cause, data, unfinished):
    before = (unfinished / "progress.pt").read_bytes()
    with pytest.raises(AlexserveError, match=cause):
        train(data, unfinished, resume=resume, **choices)
    assert (unfinished / "progress.pt").read_bytes() == before


def test_other_images_are_refused(unfinished, tmp_path):
    with pytest.raises(AlexserveError, match="not the ones"):
        train(write_classes(tmp_path / "more", 9), unfinished, resume=True)


def test_three_processes_resume_to_the_same_weights(data, recipe):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = run(
        data, recipe, command=[*torchrun, "--nproc-per-node=3", "-m", "tests.support.resume_in_processes"], cwd=ROOT
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("the same weights") == 3


def test_two_processes_train_one_model_on_all_the_images(data, recipe, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "alexserve"]
    done = run("train", data, "--out", tmp_path / "run", "--recipe", recipe, command=command, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("in 2 processes: 21 images") == done.stderr.count("Epoch 1 of") == 1
    assert len(load_weights(str(tmp_path / "run/checkpoint.pt")).trained_on) == 21
    with Classifier(tmp_path / "run") as classifier:
        assert [result.label for result in classifier.predict([tinted(label, 100) for label in TINTS])] == list(TINTS)
