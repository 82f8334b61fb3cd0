"""`--other`: a model learns what it is not for."""

import shutil

import numpy as np
import pytest
from PIL import Image

from alexserve import AlexserveError, Classifier
from alexserve.export.probe import fit_probe
from alexserve.manifest import BUILT_IN, read_manifest
from alexserve.workflows.exporting import export_model
from alexserve.workflows.training import train
from tests.support.class_folders import HASTY, TINTS, recipe_file, tinted, write_classes
from tests.support.images import scene
from tests.support.processes import run


def stranger(seed):
    return Image.blend(scene(seed, (64, 64)), Image.new("RGB", (64, 64), ["magenta", "darkred"][seed % 2]), 0.6)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    (root / "other/nested").mkdir(parents=True)
    for seed in range(20):
        stranger(seed).save(root / f"other/nested/{seed}.png")
    write_classes(root / "data/train", 10)
    for label in TINTS:
        (root / "data/val" / label).mkdir(parents=True)
        for seed in range(50, 62):
            tinted(label, seed).save(root / f"data/val/{label}/{seed}.png")
    return root / "data", root / "other"


@pytest.fixture(scope="module")
def trained(folders, tmp_path_factory):
    out, (data, other) = tmp_path_factory.mktemp("run"), folders
    choices = {"recipe": recipe_file(other.parent, f"{HASTY}batch_size = 10"), "epochs": 15}
    train(data, out, **choices, other=other)
    return out


def test_new_strangers_are_unfamiliar_and_get_no_confident_label(trained):
    with Classifier(trained) as classifier:
        own = classifier.predict([tinted(label, seed) for seed in range(100, 110) for label in TINTS])
        strangers = classifier.predict(map(stranger, range(100, 120)))
    assert [result.label for result in own] == list(TINTS) * 10
    assert sum(result.unfamiliar for result in own) <= 5
    assert all(result.unfamiliar for result in strangers)
    assert np.mean([result.predictions[0].probability for result in strangers]) < 0.7
    assert read_manifest(trained).provenance["training_pictures"] == 30


def test_a_model_folder_is_calibrated_again_without_its_checkpoint(trained, folders, tmp_path):
    data, other = folders
    bare = shutil.copytree(trained, tmp_path / "bare", ignore=shutil.ignore_patterns("*.pt"))
    with_copy = shutil.copytree(other, tmp_path / "other")
    shutil.copy(data / "val/sky/50.png", with_copy)
    done = run("export", bare, "--out", tmp_path / "again", "--data", data, "--other", with_copy)
    assert "Leaving out 1 of the other images" in done.stderr
    before, after = read_manifest(trained), read_manifest(tmp_path / "again")
    assert (after.onnx_sha256, after.labels) == (before.onnx_sha256, before.labels)
    np.testing.assert_allclose(after.calibration.fits[0].probe, before.calibration.fits[0].probe, rtol=1e-3)

    export_model(str(bare), tmp_path / "plain", data=data)
    assert read_manifest(tmp_path / "plain").calibration.fits[0].probe is None


def test_the_built_in_model_is_a_source(tmp_path):
    export_model("flowers", tmp_path)
    assert (tmp_path / "model.onnx").read_bytes() == (BUILT_IN / "model.onnx").read_bytes()


def test_mistakes_with_other_are_named_before_any_work(folders, tmp_path):
    data, other = folders
    with pytest.raises(AlexserveError, match="--other needs --data"):
        export_model("flowers", tmp_path / "out", other=other)
    (tmp_path / "empty").mkdir()
    for wrong, cause in [(tmp_path / "empty", "found no images"), (data / "val/sky", "both"), (data.parent, "both")]:
        with pytest.raises(AlexserveError, match=cause):
            train(data, tmp_path / "out", other=wrong)
        with pytest.raises(AlexserveError, match=cause):
            export_model("flowers", tmp_path / "out", data=data, other=wrong)


def test_the_probe_flags_one_new_familiar_image_in_twenty_even_where_it_overfits():
    random = np.random.default_rng(0)

    def features(count, shift):
        return np.column_stack([random.normal(shift, 1, (count, 128)), np.ones(count)]).astype(np.float32)

    weights, scores = fit_probe(features(200, 0), np.arange(200) % 2, features(200, 0.4))
    threshold = np.quantile(scores, 0.95)
    assert 0.01 < (features(5000, 0) @ weights > threshold).mean() < 0.08
    assert (features(5000, 0.4) @ weights > threshold).mean() > 0.8
