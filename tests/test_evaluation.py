import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from alexserve import Classifier
from alexserve.evaluation.report import accuracy_by_share_answered, confusion
from alexserve.evaluation.scores import score
from alexserve.evaluation.survey import Verdict
from alexserve.model.labels import match_folders
from tests.pictures import photo
from tests.processes import error_line, run


def write_folders(data, names, each):
    for number, name in enumerate(names):
        (data / name).mkdir(parents=True)
        for seed in range(number * each, (number + 1) * each):
            (data / name / f"{seed}.jpg").write_bytes(photo(seed))
    return data


def verdict(truth, guess, confidence=0.5):
    return Verdict(Path(), truth, guess, confidence, True, None, None, None)


@pytest.mark.parametrize("crops", [1, 10])
def test_the_figures_are_those_of_the_answers_served(tmp_path, crops):
    write_folders(tmp_path, ["Daisy", "tulips", "roses", "weeds"], each=8)
    (tmp_path / "roses/broken.jpg").write_text("?")
    done = run("evaluate", tmp_path, "--json", "--crops", crops, "--coverage=0.97")
    summary = json.loads(done.stdout)
    paths = [path for path in tmp_path.glob("*/[0-9]*") if path.parent.name != "weeds"]
    with Classifier() as classifier:
        answers = list(zip(classifier.predict(paths, crops=crops, coverage=0.97), paths, strict=True))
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


def test_calibration_error_and_the_answering_curve():
    verdicts = [verdict(0, 0, 0.9), verdict(0, 1, 0.88), verdict(0, 0, 1.0), verdict(0, 1, 0.3)]
    assert score(verdicts).ece == pytest.approx((2 * 0.39 + 0 + 0.3) / 4)
    assert accuracy_by_share_answered(verdicts) == [(0.25, 1), (0.5, 1), (0.75, 2 / 3), (1, 0.5)]


def test_a_thousand_classes_give_a_matrix_of_the_commonest_mix_ups():
    verdicts = [verdict(n, (n + 1) % 1000) for n in range(1000)] + [verdict(700, 30)] * 3 + [verdict(700, 700)]
    matrix = confusion(verdicts)
    assert (matrix.classes[:2], len(matrix.classes)) == ([700, 30], 20)
    assert matrix.rows[700] == [1, 3, *[0] * 18, 1]


def test_wordnet_ids_name_imagenets_classes(big_model, tmp_path):
    write_folders(tmp_path, ["n01440764", "n11939491", "golf_ball"], each=1)
    table = run("evaluate", tmp_path, "--model", big_model).stdout
    assert re.findall(r"% +1  (.*)", table) == ["golf ball", "tench", "daisy"]
    assert "not calibrated" in table


def test_a_loose_match_is_never_a_guess():
    matches = match_folders(["Cardigan", "cardigan", "CARDIGAN", "Sea-Lion"], ["Cardigan", "cardigan", "sea lion"])
    assert matches == {"Cardigan": 0, "cardigan": 1, "CARDIGAN": None, "Sea-Lion": 2}


def test_the_report_is_self_contained_and_keeps_text_as_text(small_model, tmp_path):
    model = shutil.copytree(small_model, tmp_path / "<u>model")
    manifest = model / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"ant"', '"<script>"'))
    data = write_folders(tmp_path / "data", ["<script>", "=bee()", "<iframe>"], each=2)
    assert run("evaluate", data, "--model", model, "--report", tmp_path / "new/report.html").returncode == 0
    page = (tmp_path / "new/report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not re.search("<script|<iframe|<u>|<link|url\\(|href=", page)
    assert {source[:23] for source in re.findall(r'src="(.*?)"', page)} == {"data:image/jpeg;base64,"}
    assert page.count("<svg") == 2


def test_mistakes_are_caught_before_the_work(tmp_path):
    write_folders(tmp_path, ["weeds"], each=1)
    assert "such as 'daisy'" in error_line(run("evaluate", tmp_path))
    assert "must end in .html" in error_line(run("evaluate", tmp_path, "--report", tmp_path / "weeds/0.jpg"))
