"""What earlier releases stored still opens. `format-1` was written by one, which gave `answer.json` for `scene()`."""

import pytest

from alexserve import Classifier, Result
from alexserve.engine.graph import weights_in
from alexserve.export.jobs import export_source
from tests.pictures import scene
from tests.processes import ROOT

FOLDER = ROOT / "tests/format-1"


def test_a_version_1_model_folder_gives_the_same_answer():
    then = Result.model_validate_json((FOLDER / "answer.json").read_bytes())
    with Classifier(FOLDER, precision="fp32") as classifier:
        now = classifier.predict(scene())
    assert (now.prediction_set, now.novelty) == (then.prediction_set, then.novelty)
    probabilities = [{each.label: each.probability for each in result.predictions} for result in (now, then)]
    assert probabilities[0] == pytest.approx(probabilities[1], abs=1e-5)


def test_a_version_1_checkpoint_exports_the_same_network(tmp_path):
    export_source(str(FOLDER), tmp_path, None, None)
    ours, theirs = (weights_in((folder / "model.onnx").read_bytes()) for folder in (tmp_path, FOLDER))
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        assert ours[name] == pytest.approx(weight, rel=1e-5)
