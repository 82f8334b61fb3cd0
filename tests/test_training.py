import json

import numpy as np
import pytest
from PIL import Image

from alexserve import AlexserveError, Classifier
from alexserve.export.jobs import export_source, train_and_export
from alexserve.model.folders import find_pictures, split_for_training
from tests.pictures import photo, scene
from tests.processes import error_line, run

TINTS = {"blé": "gold", "sky": "blue", "turf": "green"}


def tinted(label, seed):
    return Image.blend(scene(seed, (64, 64)), Image.new("RGB", (64, 64), TINTS[label]), 0.6)


def write_classes(folder, count, labels=TINTS):
    for label in labels:
        (folder / label).mkdir(parents=True)
        for seed in range(count):
            tinted(label, seed).save(folder / label / f"{seed}.JPG", "JPEG")
    return folder


def test_train_learns_and_leaves_a_model_that_can_be_exported_again(tmp_path, caplog):
    data = write_classes(tmp_path / "data", 10)
    (data / "sky/broken.jpg").write_bytes(photo()[:500])
    done = run("train", data, "--out", tmp_path / "run", "--epochs", 30)
    assert done.returncode == 0, done.stderr
    assert done.stderr.index("broken.jpg") < done.stderr.index("Epoch 1 ")
    assert json.loads((tmp_path / "run/manifest.json").read_bytes())["int8"]["check"]["checked_on"] == "held-out"

    unseen = [tinted(label, seed) for label in TINTS for seed in (100, 101)]
    with Classifier(tmp_path / "run") as classifier:
        assert [result.label for result in classifier.predict(unseen)] == list(np.repeat(list(TINTS), 2))

    export_source(str(tmp_path / "run"), tmp_path / "again", data, None)
    assert "Leaving out 24 of 30 held-out pictures" in caplog.text
    assert (tmp_path / "again/model.onnx").read_bytes() == (tmp_path / "run/model.onnx").read_bytes()
    assert "already exists" in error_line(run("train", data, "--out", tmp_path / "run"))


def test_the_seed_decides_the_weights(tmp_path):
    data = write_classes(tmp_path / "data", 3)
    for name, seed in [("first", 1), ("same", 1), ("other", 2)]:
        train_and_export(data, tmp_path / name, "compact", 2, seed)
    first, same, other = ((tmp_path / name / "model.onnx").read_bytes() for name in ("first", "same", "other"))
    assert first == same != other


def test_without_val_a_share_of_each_class_is_held_out(tmp_path):
    training, held_out = split_for_training(write_classes(tmp_path, 20), seed=0)
    assert [example.label for example in held_out] == list(np.repeat(list(TINTS), 3))
    assert len({*training, *held_out}) == len(training) + len(held_out) == 60


def test_val_is_matched_to_train_by_name(tmp_path):
    write_classes(tmp_path / "train", 2)
    write_classes(tmp_path / "val", 1, ["turf"])
    training, held_out = split_for_training(tmp_path, seed=0)
    assert (len(training), [example.label for example in held_out]) == (6, ["turf"])


def test_train_can_be_a_class(tmp_path):
    write_classes(tmp_path, 2, ["sky", "turf"])
    (tmp_path / "turf").rename(tmp_path / "train")
    assert [example.label for example in split_for_training(tmp_path, seed=0)[0]] == ["sky", "train"]


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({}, "no labelled pictures"),
        ({"Training": TINTS, "Test": TINTS}, "look like splits"),
        ({".": ["sky"]}, "two classes"),
        ({"train": ["sky", "turf"], "val": ["blé"]}, "blé"),
    ],
)
def test_unusable_data_is_explained(layout, cause, tmp_path):
    for part, labels in layout.items():
        write_classes(tmp_path / part, 2, labels)
    with pytest.raises(AlexserveError, match=cause):
        train_and_export(tmp_path, tmp_path / "out", "compact", 1, 0)


def test_pictures_are_found_among_stray_files(tmp_path):
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    for name in ["a.JPeG", "deep/er/b.heic", "no-extension", "._a.jpg"]:
        (tmp_path / name).write_bytes(photo())
    for name in ["notes.txt", "Thumbs.db", ".DS_Store"]:
        (tmp_path / name).write_text("stray")
    assert [path.name for path in find_pictures(tmp_path)] == ["a.JPeG", "b.heic", "no-extension"]
