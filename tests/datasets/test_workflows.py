"""Training, retraining and comparing, from Python and from the command line."""

import json
import shutil

import numpy as np
import pytest

from alexserve import AlexserveError, Classifier
from alexserve.datasets.seen import read_seen
from alexserve.evaluation.comparison import paired_interval
from alexserve.manifest import read_manifest
from alexserve.model.training.trainer import Trainer
from alexserve.workflows.evaluating import evaluate
from alexserve.workflows.exporting import export_model
from alexserve.workflows.training import train
from tests.support.class_folders import recipe_file
from tests.support.data_sets import class_files, image, laid_out, write_files
from tests.support.processes import ROOT, run
from tests.support.tiny_model import write_tiny_model


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("data"), laid_out("{split}/{label}/{seed}.jpg"))


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return train(data, folder / "old", recipe=recipe_file(folder), epochs=2)


def interrupted(monkeypatch, *arguments, **options):
    """Train, and stop at the start of the first epoch."""

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_epoch", interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(*arguments, **options)


def test_a_zip_from_kaggle_gives_its_clean_twins_model_and_scores(data, model, tmp_path):
    files = laid_out("{split}/{split}/{label}/{seed}.jpg", train="seg_train", val="seg_valid", test="seg_test")
    archive = shutil.make_archive(tmp_path / "archive", "zip", write_files(tmp_path / "files", files))
    twin = train(archive, tmp_path / "run", recipe=recipe_file(tmp_path), epochs=2)
    exported = export_model(twin, tmp_path / "exported", data=archive)
    assert len({read_manifest(each).version for each in (model, twin, exported)}) == 1
    ours, theirs = (evaluate(source, exported, split="test") for source in (archive, data))
    assert (ours.split, ours.trained_on, ours.ten_crop) == ("seg_test", 0, theirs.ten_crop)


def test_evaluate_says_what_the_model_was_trained_on(model, tmp_path):
    write_files(tmp_path, {f"{name}.renamed.jpg": content for name, content in class_files(range(2, 5)).items()})
    result = evaluate(tmp_path, model, report=tmp_path / "report.html")
    assert (result.images, result.trained_on, result.unseen.images) == (9, 6, 3)
    assert result.unseen.top1 == pytest.approx(1 - sum("4.jpg" in each.path for each in result.mistakes) / 3)
    for text in (str(result), result._repr_html_(), (tmp_path / "report.html").read_text()):
        assert "trained on 6 of these 9 images" in text
        assert f"version {read_manifest(model).version}" in text


def test_copies_of_training_images_do_not_count_as_held_out(data, model, tmp_path):
    result = evaluate(write_files(tmp_path, class_files(range(3, 6))), model)
    clean = evaluate(data, model)
    assert (result.images, result.trained_on, result.top1, result.ece) == (6, 3, clean.top1, pytest.approx(clean.ece))
    assert result.skipped == {"trained_on": ["blé/3.jpg", "sky/3.jpg", "turf/3.jpg"]}
    assert "The figures leave out 3 images" in str(result)
    assert "Left out" not in str(clean)


def test_retraining_from_a_served_folder_resumes_with_the_old_hold_out(tmp_path, monkeypatch):
    old = write_files(tmp_path / "old", class_files(range(7)))
    first = train(old, tmp_path / "first", recipe=recipe_file(tmp_path), epochs=1, seed=9)
    (first / "checkpoint.pt").unlink()
    files = {"sky/a.jpg": image("turf", 20), "sky/a.json": "{}", "_unsure/b.jpg": image("sky", 21)}
    both = [old, write_files(tmp_path / "corrected", files)]
    interrupted(monkeypatch, both, second := tmp_path / "second", init=first, epochs=1)
    for _ in ("unfinished", "finished"):
        train(both, second, resume=True)
    before, after = read_seen(first), read_seen(second)
    assert (after.held_out, len(after.trained_on - before.trained_on)) == (before.held_out, 1)
    assert read_manifest(second).labels == read_manifest(first).labels


def test_a_run_of_version_0_1_keeps_its_split_through_two_resumes(tmp_path, monkeypatch):
    """That version ignored `valid/`, and held out a copy of a training image."""
    stored = ROOT / "tests/stored/unfinished-1"
    data = shutil.copytree(stored / "train", tmp_path / "data/train").parent
    write_files(data / "valid", class_files(range(10, 12)))
    for label, held_out in [("blé", 0), ("sky", 1), ("turf", 3)]:  # the one of five that it chose with seed 0
        file = data / f"train/{label}/{held_out}.JPG"
        shutil.copy(file, file.with_stem("4"))
    (out := tmp_path / "run").mkdir()
    shutil.copy(stored / "progress.pt", out)
    interrupted(monkeypatch, data, out, resume=True)
    assert read_manifest(train(data, out, resume=True)).provenance["held_out_pictures"] == 3


def test_against_compares_the_same_images(data, model, tmp_path):
    other = write_tiny_model(tmp_path / "<other>", ["turf", "Sky", "weeds"])
    report = tmp_path / "report.html"
    done = run("evaluate", data, "--split=train", "--model", model, "--against", other, "--json", "--report", report)
    against, paths = json.loads(done.stdout)["against"], sorted(data.glob("train/[st]*/*"))
    right = []
    for folder in (model, other):
        with Classifier(folder) as classifier:
            results = zip(paths, classifier.predict(paths), strict=True)
            right.append({f"train/{p.parent.name}/{p.name}" for p, r in results if r.label.lower() == p.parent.name})
    ours, theirs = right
    assert ours != theirs
    assert [against[name] for name in ("images", "model_top1", "top1")] == [8, len(ours) / 8, len(theirs) / 8]
    assert against["interval"][0] < against["difference"] == (len(ours) - len(theirs)) / 8 < against["interval"][1]
    assert {each["path"] for each in against["only_model_wrong"]} == theirs - ours
    assert {each["path"] for each in against["only_against_wrong"]} == ours - theirs
    table = str(evaluate(data, model, split="train", against=other))
    for text in (table, report.read_text().replace("&lt;", "<").replace("&gt;", ">")):
        assert f"<other>, version {read_manifest(other).version}" in text
        assert f"The difference is {100 * against['difference']:+.1f} points" in text
        assert f"Only <other> is wrong about {len(ours - theirs)} image" in text


@pytest.mark.parametrize(("images", "win", "loss"), [(30, 0.1, 0.02), (200, 0.01, 0.01), (1000, 0.08, 0.05)])
def test_the_interval_holds_the_true_difference_95_times_in_100(images, win, loss):
    draws = np.random.default_rng(0).multinomial(images, [win, loss, 1 - win - loss], 2000)
    intervals = np.array([paired_interval(wins, losses, images) for wins, losses, _ in draws])
    assert 0.94 < np.mean((intervals[:, 0] <= win - loss) & (win - loss <= intervals[:, 1])) < 0.999


@pytest.mark.parametrize(
    "wrong", [{"epochs": 0}, {"seed": -1}, {"arch": "vgg"}, {"other": "nowhere"}, {"recipe": "nowhere"}, {"data": []}]
)
def test_train_checks_its_arguments(wrong, data, tmp_path):
    with pytest.raises(AlexserveError, match=next(iter(wrong))):
        train(**{"data": data, "out": tmp_path / "run"} | wrong)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("wrong", [{"crops": 5}, {"coverage": 90}, {"device": "tpu"}, {"other": "nowhere"}])
def test_evaluate_checks_its_arguments(wrong, data):
    with pytest.raises(AlexserveError, match=next(iter(wrong))):
        evaluate(data, **wrong)
