"""What earlier releases stored still opens.

They wrote everything in `tests/stored`, and `answer.json` is the last release's answer for `PATTERN`. `unfinished-1` is
the run that made `format-2`, stopped after three of its six epochs. `format-3` is that model exported again, and its
answer is in int8.
"""

import shutil

import numpy as np
import pytest
from PIL import Image

from alexserve import Classifier, Result
from alexserve.manifest import weights_in
from alexserve.workflows.exporting import export_model
from alexserve.workflows.training import train
from tests.support.class_folders import write_classes
from tests.support.processes import ROOT

STORED = ROOT / "tests/stored"
# Integer arithmetic, because what Pillow draws changes between its releases.
PATTERN = Image.fromarray(np.fromfunction(lambda y, x, c: (x * y // 97 + c * x + y) % 256, (256, 256, 3)).astype("u1"))


def weights_of(folder):
    return weights_in((folder / "model.onnx").read_bytes())


@pytest.mark.parametrize(("version", "precision"), [(1, "fp32"), (2, "fp32"), (3, "auto")])
def test_an_old_model_folder_gives_the_same_answer(version, precision):
    folder = STORED / f"format-{version}"
    then = Result.model_validate_json((folder / "answer.json").read_bytes())
    with Classifier(folder, device="cpu", precision=precision) as classifier:
        now = classifier.predict(PATTERN)
    assert (now.prediction_set, now.novelty) == (then.prediction_set, then.novelty)
    probabilities = [{each.label: each.probability for each in result.predictions} for result in (now, then)]
    assert probabilities[0] == pytest.approx(probabilities[1], abs=1e-5)


@pytest.mark.parametrize("folder", [STORED / "format-1", STORED / "format-2"])
def test_an_old_checkpoint_exports_the_same_network(folder, tmp_path):
    export_model(str(folder), tmp_path)
    ours, theirs = weights_of(tmp_path), weights_of(folder)
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        assert ours[name] == pytest.approx(weight, rel=1e-5)


def test_an_old_unfinished_run_goes_on_from_where_it_stopped(tmp_path, caplog):
    caplog.set_level("INFO", "alexserve")
    data = shutil.copytree(STORED / "unfinished-1", tmp_path / "data")
    write_classes(data / "val", 2)
    (run := tmp_path / "run").mkdir()
    shutil.move(data / "progress.pt", run)
    train(data, run, resume=True)
    assert "Resuming after epoch 3" in caplog.text
    assert len((run / "metrics.csv").read_text().splitlines()) == 1 + 6
    # Not to the bit, as another CPU rounds differently.
    assert weights_of(run)["fc8.weight"] == pytest.approx(weights_of(STORED / "format-2")["fc8.weight"], abs=0.05)

    finished = shutil.copytree(STORED / "format-2", tmp_path / "finished")
    train(data, finished, resume=True)
    assert "already finished" in caplog.text
