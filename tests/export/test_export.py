import json
import pathlib
import signal
import sys
from collections import OrderedDict

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from alexserve import AlexserveError, Classifier
from alexserve.datasets.decoded import Dataset
from alexserve.export.exporter import export
from alexserve.export.held_out import NO_CLASS, evenly_spaced
from alexserve.export.precision import check_precision
from alexserve.model.checkpoint import save_checkpoint
from alexserve.model.sources import load_source
from alexserve.workflows.exporting import export_model
from tests.conftest import untrained_checkpoint
from tests.support.images import scene
from tests.support.narrow import narrow_checkpoint
from tests.support.processes import run
from tests.support.reference import by_index, distance, torch_probabilities


@pytest.mark.parametrize(("preset", "make"), [("compact", untrained_checkpoint), ("paper", narrow_checkpoint)])
def test_a_preset_is_served_as_pytorch_runs_it(preset, make, tmp_path):
    checkpoint = make(preset)
    if preset == "paper":  # loud enough for local response normalisation to matter
        checkpoint.network.features[0].weight.data *= 50
        checkpoint.network.features[-3].weight.data /= 10
    export(checkpoint, tmp_path)
    with Classifier(tmp_path, device="cpu", precision="fp32") as exact, Classifier(tmp_path, device="cpu") as fast:
        assert fast.precision == "int8"
        distances = []
        for seed, crops in enumerate([1, 10] * 4):
            expected = torch_probabilities(checkpoint.network, scene(seed), crops)
            np.testing.assert_allclose(by_index(exact.predict(scene(seed), crops=crops)), expected, rtol=1e-4)
            distances.append(distance(by_index(fast.predict(scene(seed), crops=crops)), expected))
    assert np.mean(distances) < 0.025
    assert max(distances) < 0.05


def test_stock_onnx_runtime_runs_the_stored_model_at_any_batch_size(big_model, torchvision_network):
    onnx.checker.check_model(big_model / "model.onnx", full_check=True)
    assert [opset.domain for opset in onnx.load(big_model / "model.onnx").opset_import] == [""]
    session = onnxruntime.InferenceSession(big_model / "model.onnx", providers=["CPUExecutionProvider"])
    for batch in (1, 3):
        crops = torch.randn(batch, 3, 224, 224)
        [logits] = session.run(None, {"crops": crops.numpy()})
        np.testing.assert_allclose(logits, torchvision_network(crops).detach(), atol=1e-4)


def test_a_thousand_outputs_get_imagenets_labels(big_model):
    labels = json.loads((big_model / "manifest.json").read_text())["labels"]
    assert (len(labels), labels[0], labels[985]) == (1000, "tench", "daisy")


def test_nothing_is_written_if_onnx_disagrees_with_pytorch(tmp_path):
    checkpoint = untrained_checkpoint("compact")
    checkpoint.network.features[3] = torch.nn.LeakyReLU()
    with pytest.raises(AlexserveError, match="differ from PyTorch"):
        export(checkpoint, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_diverged_weights_are_refused(tmp_path):
    checkpoint = untrained_checkpoint("compact")
    checkpoint.network.classifier[-1].bias.data[0] = torch.nan
    with pytest.raises(AlexserveError, match="NaN"):
        export(checkpoint, tmp_path)


def test_a_model_that_int8_would_spoil_is_served_in_fp32(tmp_path):
    checkpoint = narrow_checkpoint("compact")
    # One loud channel, which the next layer ignores, leaves the others no levels.
    checkpoint.network.features[1].weight.data[0] *= 1000
    checkpoint.network.features[4].weight.data[:, 0] = 0
    assert not export(checkpoint, tmp_path).int8.check.passed
    with Classifier(tmp_path) as classifier:
        assert classifier.precision == "fp32"


def test_pairs_are_not_limited_where_that_alone_fails_the_check(tmp_path, monkeypatch):
    checkpoint = narrow_checkpoint("compact")
    # Each pair sums to twice its weights, so limiting them halves the levels.
    for layer in checkpoint.network.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear) and layer.weight.shape[1] % 2 == 0:
            layer.weight.data[:, 1::2] = layer.weight.data[:, ::2]
    limited = export(checkpoint, tmp_path / "limited").int8
    monkeypatch.setattr("alexserve.export.precision._MEAN_DISTANCE_LIMIT", 0.99 * limited.check.mean_distance)
    unlimited = export(checkpoint, tmp_path / "unlimited").int8
    assert (limited.limit_pairs, unlimited.limit_pairs, unlimited.check.passed) == (True, False, True)


def test_dead_channels_and_rows_survive_int8(tmp_path):
    checkpoint = untrained_checkpoint("compact")
    checkpoint.network.features[5].weight.data[:48] *= 1e-12
    checkpoint.network.features[5].bias.data[:48] = 3
    checkpoint.network.classifier[1].weight.data[:9] = 0
    assert export(checkpoint, tmp_path).int8.check.passed


def test_held_out_images_are_used_where_given(tmp_path, caplog):
    held_out = Dataset(np.array([scene(seed) for seed in range(5)]), ["ant", "bee", "bee", "dog", "emu"])
    check = export(narrow_checkpoint("compact"), tmp_path, held_out).int8.check
    assert (check.checked_on, check.pictures, check.top1_loss) == ("held-out", 5, 0)
    assert "match none of" in caplog.text
    assert "emu" in caplog.text


def test_close_probabilities_that_cost_accuracy_are_not_admitted():
    reduced, exact = (np.tile(np.log(pair), (4, 10, 1)) for pair in ([0.499, 0.501], [0.501, 0.499]))
    check = check_precision(reduced, exact, np.array([0, 0, NO_CLASS, NO_CLASS]))
    assert (check.passed, check.top1_loss) == (False, 1)
    assert check.mean_distance == pytest.approx(0.002)


def test_an_existing_model_is_never_replaced(small_model, torchvision_weights):
    before = {path: path.read_bytes() for path in small_model.iterdir()}
    with pytest.raises(AlexserveError, match="already exists"):
        export_model(str(torchvision_weights), small_model)
    with pytest.raises(AlexserveError, match="already exists"):
        export(narrow_checkpoint("compact"), small_model)
    assert {path: path.read_bytes() for path in small_model.iterdir()} == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_kill_while_writing_leaves_nothing_that_loads(tmp_path):
    save_checkpoint(narrow_checkpoint("compact"), tmp_path / "run")
    die_at_first_sync = "import os; os.fsync = lambda _: os.kill(os.getpid(), 9); import alexserve.__main__"
    killed = run(
        "export", tmp_path / "run", "--out", tmp_path / "out", command=[sys.executable, "-Pc", die_at_first_sync]
    )
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(AlexserveError, match="not a model folder"):
        Classifier(tmp_path / "out")
    export_model(str(tmp_path / "run"), tmp_path / "out")
    Classifier(tmp_path / "out").close()


def test_pickled_code_is_not_run(tmp_path):
    class Toucher:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "touched",)

    torch.save({"classifier.6.bias": Toucher()}, tmp_path / "weights.pth")
    with pytest.raises(AlexserveError, match="pickled code"):
        load_source(str(tmp_path / "weights.pth"))
    assert not (tmp_path / "touched").exists()


@pytest.fixture(scope="module")
def three_class_state(torchvision_network):
    """Each tensor is one number repeated, so the files are tiny."""
    shapes = {name: tensor.shape for name, tensor in torchvision_network.state_dict().items()}
    shapes |= {"classifier.6.weight": (3, 4096), "classifier.6.bias": (3,)}
    return OrderedDict((name, torch.full((1,), 0.5).expand(shape)) for name, shape in shapes.items())


@pytest.mark.parametrize(
    "saved",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "state_dict": {f"module.{name}": tensor for name, tensor in state.items()}},
        lambda state: {
            "model": {name: tensor.flatten()[:1].half().expand(tensor.shape) for name, tensor in state.items()}
        },
    ],
)
def test_state_dicts_and_labels_as_people_save_them(three_class_state, saved, tmp_path):
    torch.save(saved(three_class_state), tmp_path / "weights.pth")
    (tmp_path / "labels.txt").write_bytes("\ufeffcafé\r\ngreen tea \r\nmilk\r\n\r\n".encode())
    checkpoint = load_source(str(tmp_path / "weights.pth"), tmp_path / "labels.txt")
    assert checkpoint.labels == ("café", "green tea", "milk")
    assert checkpoint.network.features[0].bias.tolist() == [0.5] * 64


@pytest.mark.parametrize(
    ("labels", "cause"), [(None, "--labels"), (b"a\nb\n", "2 labels.*3 outputs"), ("a\nb\nc".encode("utf-16"), "UTF-8")]
)
def test_missing_or_wrong_labels_are_named(three_class_state, labels, cause, tmp_path):
    torch.save(three_class_state, tmp_path / "weights.pth")
    (tmp_path / "labels.txt").write_bytes(labels or b"")
    with pytest.raises(AlexserveError, match=cause):
        load_source(str(tmp_path / "weights.pth"), labels and tmp_path / "labels.txt")


@pytest.mark.parametrize("content", [{"fc.bias": torch.zeros(3)}, {"classifier.6.bias": torch.zeros(3)}])
def test_another_network_is_refused(content, tmp_path):
    torch.save(content, tmp_path / "weights.pth")
    with pytest.raises(AlexserveError, match="not in torchvision's AlexNet layout"):
        load_source(str(tmp_path / "weights.pth"))


def test_a_checkpoint_from_a_newer_release_is_refused(tmp_path):
    torch.save({"format_version": 3}, tmp_path / "checkpoint.pt")
    with pytest.raises(AlexserveError, match="format version 3"):
        load_source(str(tmp_path))


def test_a_large_held_out_set_is_sampled_across_all_of_it():
    assert evenly_spaced(range(100), 4) == [0, 25, 50, 75]
    assert evenly_spaced(range(3), 4) == [0, 1, 2]
