import json
import re
from pathlib import Path
from statistics import harmonic_mean

import numpy as np
import pytest

from alexserve import Classifier
from alexserve.datasets.names import match_folders
from alexserve.evaluation.evaluator import SampleResult
from alexserve.evaluation.report import accuracy_by_share_answered, confusion
from alexserve.evaluation.scores import auroc, score, score_classes, thresholds
from tests.support.images import photo
from tests.support.processes import error_line, run
from tests.support.tiny_model import write_tiny_model


def write_folders(data, names, each):
    for number, name in enumerate(names):
        (data / name).mkdir(parents=True)
        for seed in range(number * each, (number + 1) * each):
            (data / name / f"{seed}.jpg").write_bytes(photo(seed))
    return data


def sample(truth, predicted, confidence=0.5):
    return SampleResult(Path(), truth, predicted, confidence, True, None, None, None)


@pytest.mark.parametrize("crops", [1, 10])
def test_the_figures_are_those_of_the_answers_served(tmp_path, crops):
    other = write_folders(tmp_path / "other", ["a", "b", "c", "deep/down"], each=3)  # some have labelled twins
    (other / "deep/broken.png").write_text("?")
    data = write_folders(tmp_path / "data", ["Daisy", "tulips", "roses", "weeds"], each=8)
    (data / "roses/broken.jpg").write_text("?")
    done = run("evaluate", data, "--json", "--crops", crops, "--coverage=0.97", "--other", other)
    summary = json.loads(done.stdout)
    paths = [path for path in data.glob("*/[0-9]*") if path.parent.name != "weeds"]
    with Classifier() as classifier:
        answers = list(zip(classifier.predict(paths, crops=crops, coverage=0.97), paths, strict=True))
        others = classifier.predict(other.rglob("*.jpg"), crops=crops)
    expected = {
        "images": 24,
        "top1": np.mean([result.label == path.parent.name.lower() for result, path in answers]),
        "coverage": np.mean([path.parent.name.lower() in result.prediction_set for result, path in answers]),
        "mean_set_size": np.mean([len(result.prediction_set) for result, _ in answers]),
        "unfamiliar": np.mean([result.unfamiliar for result, _ in answers]),
    }
    assert {name: summary[name] for name in expected} == pytest.approx(expected)
    assert summary["ece"] == summary["ten_crop" if crops == 10 else "centre_crop"]["ece"]
    assert np.mean([each["top1"] for each in summary["classes"]]) == pytest.approx(summary["top1"])
    assert (summary["unmatched_folders"], len(summary["unreadable"])) == (["weeds"], 1)
    assert "weeds" in done.stderr
    assert "broken.jpg" in done.stderr

    for each in summary["classes"]:
        sets = [result.prediction_set for result, path in answers if path.parent.name.lower() == each["label"]]
        assert each["coverage"] == pytest.approx(np.mean([each["label"] in members for members in sets]))
    wrong = {f"{path.parent.name}/{path.name}": r.label for r, path in answers if r.label != path.parent.name.lower()}
    assert {each["path"]: each["predicted"] for each in summary["mistakes"]} == wrong

    gaps = np.subtract.outer([result.novelty for result in others], [result.novelty for result, _ in answers])
    expected = {
        "unfamiliar": np.mean([result.unfamiliar for result in others]),
        "auroc": (np.sign(gaps).mean() + 1) / 2,
    }
    assert summary["other"]["ten_crop" if crops == 10 else "centre_crop"] == pytest.approx(expected)
    assert {name: summary["other"][name] for name in expected} == pytest.approx(expected)
    assert (summary["other"]["images"], len(summary["other"]["unreadable"])) == (12, 1)
    assert "broken.png" in done.stderr


def test_calibration_error_and_the_answering_curve():
    samples = [sample(0, 0, 0.9), sample(0, 1, 0.88), sample(0, 0, 1.0), sample(0, 1, 0.3)]
    assert score(samples).ece == pytest.approx((2 * 0.39 + 0 + 0.3) / 4)
    assert accuracy_by_share_answered(samples) == [(0.25, 1), (0.5, 1), (0.75, 2 / 3), (1, 0.5)]


def test_each_class_counts_the_same_in_balanced_accuracy_and_macro_f1():
    samples = [sample(0, 0)] * 6 + [sample(0, 1)] * 2 + [sample(1, 1), sample(1, 3), sample(2, 0)]
    assert score(samples).balanced_accuracy == pytest.approx((6 / 8 + 1 / 2 + 0) / 3)
    assert score(samples).macro_f1 == pytest.approx((harmonic_mean([6 / 8, 6 / 7]) + harmonic_mean([1 / 2, 1 / 3])) / 3)
    classes = [(each.label, each.top1, each.precision) for each in score_classes(samples, "abcd")]
    assert classes == [("c", 0, None), ("b", 1 / 2, 1 / 3), ("a", 6 / 8, 6 / 7)]


def test_a_threshold_is_true_of_the_number_shown():
    samples = [sample(0, 0, 0.99), sample(0, 0, 0.8009), sample(0, 1, 0.8001), sample(0, 1, 0.3)]
    assert [tuple(vars(each).values()) for each in thresholds(samples)] == [(0.3, 1, 1 / 2), (0.8, 3 / 4, 2 / 3)]


def test_auroc_counts_a_tie_as_half():
    assert auroc([0.1, 0.5, 1.0], [0.5, 1.0]) == pytest.approx((1.5 + 2.5) / 6)
    assert auroc([1.0, 1.0], [1.0]) == 0.5


def test_the_matrix_has_the_worst_classes_though_others_make_more_mistakes():
    samples = [sample(n, predicted) for n in range(990) for predicted in [n, n, n, n + 1, n + 1]]
    samples += [sample(995, 30), sample(995, 30), sample(995, 995), sample(999, 995), *[sample(700, 5)] * 3]
    matrix = confusion(samples, [each.index for each in score_classes(samples, [""] * 1000)])
    assert list(matrix.rows)[:3] == [999, 995, 700]
    assert 30 in matrix.rows
    assert len(matrix.rows) <= 25
    assert matrix.rows[995] == [{995: 1, 30: 2}.get(predicted, 0) for predicted in matrix.rows] + [0]
    assert matrix.rows[30][-1] == 2  # taken for class 31, which has no column
    assert matrix.mix_ups[0] == (700, 5, 3)


def test_wordnet_ids_name_imagenets_classes(big_model, tmp_path):
    write_folders(tmp_path, ["n01440764", "n11939491", "golf_ball"], each=1)
    table = run("evaluate", tmp_path, "--model", big_model).stdout
    assert re.findall(r"- +1  (.*)", table) == ["golf ball", "tench", "daisy"]
    assert "not calibrated" in table


def test_a_loose_match_is_never_a_guess():
    matches = match_folders(["Cardigan", "cardigan", "CARDIGAN", "Sea-Lion"], ["Cardigan", "cardigan", "sea lion"])
    assert matches == {"Cardigan": 0, "cardigan": 1, "CARDIGAN": None, "Sea-Lion": 2}


def test_the_report_is_self_contained_and_keeps_text_as_text(tmp_path):
    model = write_tiny_model(tmp_path / "<u>model", ["<script>", "=bee()", "dog\x1b[2J"])
    data = write_folders(tmp_path / "data", ["<script>", "=bee()", "<iframe>"], each=2)
    assert run("evaluate", data, "--model", model, "--report", tmp_path / "new/report.html").returncode == 0
    page = (tmp_path / "new/report.html").read_text()
    assert "&lt;script&gt;" in page
    assert r"dog\x1b[2J" in page
    assert not re.search("<script|<iframe|<u>|<link|url\\(|href=", page)
    assert {source[:23] for source in re.findall(r'src="(.*?)"', page)} == {"data:image/jpeg;base64,"}
    assert page.count("<svg") == 2


def test_other_needs_images_and_a_calibrated_model(tmp_path):
    model = write_tiny_model(tmp_path / "model", ["ant", "bee"])
    data = write_folders(tmp_path / "data", ["ant", "roses"], each=1)
    (other := tmp_path / "other").mkdir()
    assert "not calibrated" in error_line(run("evaluate", data, "--other", data, "--model", model))
    assert f"no images in {other}" in error_line(run("evaluate", data, "--other", other))
    (other / "broken.jpg").touch()
    assert f"none of the images in {other}" in error_line(run("evaluate", data, "--other", other))


def test_mistakes_are_caught_before_the_work(tmp_path):
    write_folders(tmp_path, ["weeds"], each=1)
    assert "such as 'daisy'" in error_line(run("evaluate", tmp_path))
    assert "must end in .html" in error_line(run("evaluate", tmp_path, "--report", tmp_path / "weeds/0.jpg"))
