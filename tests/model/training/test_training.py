"""`alexserve train`, on folders as people have them."""

import csv
import json

import numpy as np
import pytest
import timm
import torch

from alexserve import AlexserveError, Classifier
from alexserve.datasets.folders import find_images
from alexserve.datasets.splitting import split_for_training
from alexserve.model.network import normalise
from alexserve.model.sources import load_weights
from alexserve.model.training.config import RunConfig, TrainingOptions
from alexserve.model.training.data import prepare
from alexserve.model.training.distillation import teacher_maps
from alexserve.model.training.distributed import DistributedContext
from alexserve.model.training.trainer import Trainer
from alexserve.workflows.exporting import export_model
from alexserve.workflows.training import train
from tests.conftest import few_synthetic_images
from tests.support.class_folders import HASTY, TINTS, TINY, recipe_file, tinted, write_classes
from tests.support.images import photo, scene
from tests.support.narrow import narrow_checkpoint
from tests.support.processes import error_line, run

ALONE = DistributedContext(torch.device("cpu"))


def labels_given(model, labels=TINTS):
    with Classifier(model) as classifier:
        return [result.label for result in classifier.predict([tinted(label, 100) for label in labels])]


def test_train_learns_and_leaves_a_model_that_can_be_exported_again(tmp_path, caplog):
    data = write_classes(tmp_path / "data", 10)
    (data / "sky/broken.jpg").write_bytes(photo()[:500])
    done = run("train", data, "--out", out := tmp_path / "run", "--epochs", 20)
    assert done.returncode == 0, done.stderr
    assert done.stderr.index("broken.jpg") < done.stderr.index("Epoch 1 ")
    assert json.loads((out / "manifest.json").read_bytes())["int8"]["check"]["checked_on"] == "held-out"
    assert labels_given(out) == list(TINTS)
    written = {path.name for path in out.iterdir()}
    assert written == {"checkpoint.pt", "curves.svg", "fingerprints.npz", "manifest.json", "metrics.csv", "model.onnx"}
    epochs = list(csv.DictReader((out / "metrics.csv").read_text().splitlines()))
    assert (epochs[-1]["epoch"], epochs[-1]["held_out_top1"]) == ("20", "1")

    export_model(str(out), tmp_path / "again", data=data)
    assert "Leaving out 24 of 30 held-out images" in caplog.text
    assert (tmp_path / "again/model.onnx").read_bytes() == (out / "model.onnx").read_bytes()
    assert "already exists" in error_line(run("train", data, "--out", out))


def test_the_seed_decides_the_weights(tmp_path):
    data = write_classes(tmp_path / "data", 3)
    for name, seed in [("first", 1), ("same", 1), ("other", 2)]:
        train(data, tmp_path / name, recipe=recipe_file(tmp_path), epochs=2, seed=seed)
    first, same, other = ((tmp_path / name / "model.onnx").read_bytes() for name in ("first", "same", "other"))
    assert first == same != other


def test_two_unbalanced_classes_with_an_odd_val_are_learnt(tmp_path):
    write_classes(tmp_path / "train", 30, ["sky"])
    write_classes(tmp_path / "train", 2, ["turf"])
    (write_classes(tmp_path / "val", 3, ["turf"]) / "turf").rename(tmp_path / "val/Turf")
    train(tmp_path, tmp_path / "run", recipe=recipe_file(tmp_path, HASTY), epochs=40)
    assert labels_given(tmp_path / "run", ["sky", "turf"]) == ["sky", "turf"]


@pytest.mark.parametrize(
    "network",
    [
        'activation = "tanh"\nnormalisation = "none"',
        'overlapping_pooling = false\nnormalisation = "local-response"',
        'normalisation = "batch"\ndropout = 0',
    ],
)
def test_what_a_recipe_switches_is_served_as_it_was_trained(network, tmp_path):
    choices = {"arch": "paper", "recipe": recipe_file(tmp_path, TINY + network), "epochs": 2}
    train(write_classes(tmp_path / "data", 3), tmp_path / "run", **choices)
    checkpoint, image = load_weights(str(tmp_path / "run/checkpoint.pt")), tinted("sky", 0).resize((256, 256))
    crop = torch.tensor(np.array(image.crop((16, 16, 240, 240)))).permute(2, 0, 1)[None]
    expected = checkpoint.network(normalise(crop, checkpoint.preprocessing)).softmax(1)[0].tolist()
    for precision, tolerance in [("fp32", 1e-4), ("auto", 0.05)]:
        with Classifier(tmp_path / "run", precision=precision) as classifier:
            served = sorted(classifier.predict(image, crops=1).predictions, key=lambda each: each.index)
        assert [each.probability for each in served] == pytest.approx(expected, abs=tolerance)


def test_init_keeps_the_weights_and_replaces_the_last_layer(torchvision_weights, torchvision_network, tmp_path):
    data = write_classes(tmp_path / "data", 3)
    with few_synthetic_images():
        train(data, tmp_path / "run", init=str(torchvision_weights), epochs=3)
    tuned = load_weights(str(tmp_path / "run/checkpoint.pt"))
    assert (tuned.labels, tuned.provenance["init"]) == (tuple(TINTS), "alexnet.pth")
    moved = [(tuned.network.features[n].weight - torchvision_network.features[n].weight).abs().max() for n in (6, 8)]
    assert moved[0] == 0 < moved[1] < 1e-3  # conv3 is frozen, and conv4 is not
    with pytest.raises(AlexserveError, match="leave out --arch"):
        train(data, tmp_path / "other", arch="compact", init=torchvision_weights)


def test_a_new_last_layer_is_fitted_before_the_first_step(tmp_path):
    origin = narrow_checkpoint("compact")
    data = prepare(*split_for_training(write_classes(tmp_path, 8), 0), ALONE, None)
    trainer = Trainer(RunConfig.of(TrainingOptions(init="origin"), origin), data, ALONE, origin)
    assert trainer.logits(data.held_out).argmax(1).tolist() == data.classes_of(data.held_out).tolist()


def test_a_training_folder_can_be_fine_tuned(tmp_path):
    first, second = write_classes(tmp_path / "first", 3), write_classes(tmp_path / "second", 5, ["sky", "turf"])
    train(first, tmp_path / "a", recipe=recipe_file(tmp_path), epochs=2)
    train(second, tmp_path / "b", init=str(tmp_path / "a"), epochs=2)
    before, after = (load_weights(str(tmp_path / name / "checkpoint.pt")) for name in "ab")
    assert (after.network.architecture, after.preprocessing) == (before.network.architecture, before.preprocessing)
    assert after.trained_on > before.trained_on
    wider = recipe_file(tmp_path, "[network]\nhidden_width = 64")
    with pytest.raises(AlexserveError, match="the weights settle"):
        train(second, tmp_path / "c", init=str(tmp_path / "a"), recipe=wider)


def test_a_teacher_moves_the_convolutions_towards_its_maps(tmp_path):
    torch.manual_seed(0)
    timm.models.save_for_hf(timm.create_model("test_vit"), tmp_path / "teacher", safe_serialization=True)
    taught = recipe_file(tmp_path, f'{HASTY}[distillation]\nteacher = "local-dir:{tmp_path}/teacher"')
    data = prepare(*split_for_training(write_classes(tmp_path / "data", 4), 0), ALONE, None)
    trainer = Trainer(RunConfig.of(TrainingOptions(recipe=taught, epochs=40)), data, ALONE)
    distances = []
    trainer._module.imitation.register_forward_hook(lambda _, __, distance: distances.append(distance.item()))
    for _ in range(trainer.epochs):
        trainer.train_epoch()
    assert distances[0] > 0.9 > 0.7 > np.mean(distances[-5:])


@pytest.mark.parametrize("family", ["beit_base_patch16_224", "vit_relpos_small_patch16_224", "cait_xxs24_224"])
def test_a_teacher_with_a_fixed_input_size_works(family, tmp_path):
    sizes = {"embed_dim": 12, "num_heads": 2, "depth": 1}
    timm.models.save_for_hf(timm.create_model(family, **sizes), tmp_path, model_args=sizes, safe_serialization=True)
    maps = teacher_maps(f"local-dir:{tmp_path}", np.array([scene(0), scene(1)]), ALONE, None)
    assert maps.shape == (2, 14, 14, 12)
    assert maps.std() > 0


def test_a_run_that_diverges_says_so(tmp_path):
    wild = recipe_file(tmp_path, f"{TINY}[optimisation]\nrate = 1e6")
    with pytest.raises(AlexserveError, match="diverged"):
        train(write_classes(tmp_path / "data", 3), tmp_path / "run", arch="paper", recipe=wild)


def test_without_val_a_share_of_each_class_is_held_out(tmp_path):
    training, held_out = split_for_training(write_classes(tmp_path, 20), seed=0)
    assert [example.label for example in held_out] == list(np.repeat(list(TINTS), 3))
    assert len({*training, *held_out}) == len(training) + len(held_out) == 60


def test_val_is_matched_to_train_by_name(tmp_path):
    write_classes(tmp_path / "train", 2)
    write_classes(tmp_path / "val", 3, ["turf"])  # the first two are copies of training images
    training, held_out = split_for_training(tmp_path, seed=0)
    assert (len(training), [example.label for example in held_out]) == (6, ["turf"])


def test_train_can_be_a_class(tmp_path):
    write_classes(tmp_path, 2, ["sky", "turf"])
    (tmp_path / "turf").rename(tmp_path / "train")
    assert [example.label for example in split_for_training(tmp_path, seed=0)[0]] == ["sky", "train"]


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({}, "no labelled images"),
        ({"Valid": TINTS, "Test": TINTS}, "no training split"),
        ({".": ["sky"]}, "two classes"),
        ({"train": ["sky", "turf"], "val": ["blé"]}, "blé"),
    ],
)
def test_unusable_data_is_explained(layout, cause, tmp_path):
    for part, labels in layout.items():
        write_classes(tmp_path / part, 2, labels)
    with pytest.raises(AlexserveError, match=cause):
        train(tmp_path, tmp_path / "out", epochs=1)


def test_images_are_found_among_stray_files(tmp_path):
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    for name in ["a.JPeG", "deep/er/b.heic", "no-extension", "._a.jpg"]:
        (tmp_path / name).write_bytes(photo())
    for name in ["notes.txt", "Thumbs.db", ".DS_Store"]:
        (tmp_path / name).write_text("stray")
    assert [path.name for path in find_images(tmp_path)] == ["a.JPeG", "b.heic", "no-extension"]
