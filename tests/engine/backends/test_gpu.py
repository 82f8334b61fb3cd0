"""The GPU's graphs against PyTorch. Each test runs on the CPU provider, and again on CUDA where there is a GPU."""

from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

from alexserve import Classifier
from alexserve.engine.backends.alexnet.gpu import GpuBackend
from alexserve.engine.backends.alexnet.masks import masks
from alexserve.engine.backends.interface import Passes
from alexserve.engine.backends.sessions import Session
from alexserve.engine.probabilities import mean_of_crops
from alexserve.export.exporter import export
from alexserve.export.synthetic_images import synthetic_images
from alexserve.export.weights import folded_weights
from alexserve.manifest import read_manifest
from alexserve.model.architecture import PRESETS
from alexserve.workflows.training import train
from tests.conftest import untrained_checkpoint
from tests.support.class_folders import HASTY, TINTS, recipe_file, tinted, write_classes
from tests.support.gpu import DEVICES, on_a_gpu
from tests.support.images import photo
from tests.support.narrow import narrow_checkpoint
from tests.support.processes import serving
from tests.support.reference import (
    by_index,
    distance,
    torch_crops,
    torch_dropout_logits,
    torch_heatmap_logits,
    torch_probabilities,
)

IMAGES = synthetic_images(5, seed=3)
TOLERANCES = {"fp32": 1e-4, "fp16": 0.005}


def parts(checkpoint):
    return checkpoint, folded_weights(checkpoint.network)


@cache
def checkpoint_for(preset, device):
    """Only a GPU is quick enough at full size."""
    return narrow_checkpoint(preset) if device == "cpu" else untrained_checkpoint(preset)


@pytest.fixture
def head_runs(monkeypatch):
    """For each run of a head: its images, its rows, and the size of its masks."""
    runs, run = [], Session.__call__

    def recorded(session, features, boost, *masks):
        [logits] = run(session, features, boost, *masks)
        runs.append((features.shape()[0], logits[..., 0].size, sum(mask.size for mask in masks)))
        return [logits]

    monkeypatch.setattr(Session, "__call__", recorded)
    return runs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("preset", PRESETS)
def test_crops_dropout_and_heat_maps_agree(preset, precision, device):
    checkpoint, image, tolerance = checkpoint_for(preset, device), Image.fromarray(IMAGES[0]), TOLERANCES[precision]
    backend, network = GpuBackend(*parts(checkpoint), precision, device), checkpoint.network
    for crops in (1, 10):
        [output] = backend.run(IMAGES[:1], Passes(crops))
        assert distance(mean_of_crops(output.logits[0]), torch_probabilities(network, image, crops)) < tolerance
    pooled = network.features(torch_crops(image, 1)).detach().amax((2, 3)).numpy()
    np.testing.assert_allclose(output.pooled_features[:1], pooled, atol=tolerance * pooled.max())

    [[_, *drawn]] = masks(checkpoint.architecture, Passes(1, samples=8), [7], max_passes=9)
    for passes, expected in {
        Passes(1, samples=8): torch_dropout_logits(network, image, [mask[0, 1:, 0] for mask in drawn[-2:]]),
        Passes(1, heatmap=True): torch_heatmap_logits(network, image),
    }.items():
        [output] = backend.run(IMAGES[:1], passes, [7])
        assert np.ptp(expected, axis=0).max() > 0.02, "the masks must matter, or this shows nothing"
        assert np.abs(mean_of_crops(output.logits[1:]) - mean_of_crops(expected[:, None])).max() < tolerance


@pytest.mark.parametrize("device", DEVICES)
def test_features_alone_do_not_run_the_head(device, head_runs):
    backend = GpuBackend(*parts(narrow_checkpoint("compact")), "fp32", device)
    expected = [each.pooled_features for each in backend.run(IMAGES[:3], Passes(10))]
    head_runs.clear()
    outputs = backend.run(IMAGES[:3], Passes(10, features_only=True))
    np.testing.assert_allclose([each.pooled_features for each in outputs], expected, atol=1e-5)
    assert not head_runs


@pytest.mark.parametrize("device", DEVICES)
def test_padding_a_batch_changes_no_answer_and_skips_the_head(device, head_runs):
    backend, passes = GpuBackend(*parts(narrow_checkpoint("compact")), "fp32", device), Passes(10, samples=30)
    alone = [backend.run([image], passes, [seed])[0].logits for seed, image in enumerate(IMAGES)]
    for size in (2, 4, 5):
        together = [output.logits for output in backend.run(IMAGES[:size], passes, range(size))]
        np.testing.assert_allclose(together, alone[:size], atol=1e-4)
        assert head_runs[-1][:2] == (size, size * 10 * 31)


@pytest.mark.parametrize("preset", ["compact", "paper"])
def test_no_batch_asks_more_of_the_head_than_the_warm_up_did(preset, head_runs):
    backend = GpuBackend(*parts(narrow_checkpoint(preset)), "fp32", "cpu")
    backend.warm_up()
    warm = np.max(head_runs, axis=0)
    for passes in [Passes(1, heatmap=True), Passes(1, samples=200), Passes(10, samples=40), Passes(1, samples=5000)]:
        size = max(1, int(1 / backend.batch_share(passes)))
        backend.run(IMAGES[:1] * size, passes, range(size))
    assert np.array_equal(np.max(head_runs, axis=0), warm)


@pytest.mark.parametrize(("precision", "use_tf32"), [("fp32", "0"), ("fp16", "1")])
def test_cuda_is_asked_for_true_fp32_or_tensor_cores_and_no_memory_patterns(precision, use_tf32, monkeypatch):
    def stop_at_the_device(_graph, options, providers, **_):
        [(name, settings)] = providers
        raise LookupError(name, settings["use_tf32"], options.enable_mem_pattern)

    monkeypatch.setattr("onnxruntime.InferenceSession", stop_at_the_device)
    with pytest.raises(LookupError) as asked:
        GpuBackend(*parts(narrow_checkpoint("compact")), precision, "cuda")
    assert asked.value.args == ("CUDAExecutionProvider", use_tf32, False)


def test_export_passes_fp16_unless_it_could_overflow(small_model, tmp_path):
    check = read_manifest(small_model).fp16
    assert check.passed
    assert 0 < check.mean_distance < 0.002
    checkpoint = narrow_checkpoint("compact")
    first, second, *_ = checkpoint.network.named_layers().values()
    first.weight.data *= 2e4
    second.weight.data /= 2e4
    assert export(checkpoint, tmp_path / "loud").fp16 is None


@on_a_gpu
def test_the_server_runs_fp16_on_cuda():
    with serving("--device=cuda", "--workers=2") as server, Classifier(device="cpu", precision="fp32") as exact:
        reply = server.predict(files=[("f", (None, photo(seed))) for seed in range(40)]).json()
        assert (reply["device"], reply["precision"]) == ("cuda", "fp16")
        for seed, result in enumerate(reply["results"]):
            assert distance(by_index(result), by_index(exact.predict(photo(seed)))) < 0.01


@on_a_gpu
def test_training_runs_on_cuda(tmp_path):
    torch.cuda.reset_peak_memory_stats()
    choices = {"recipe": recipe_file(tmp_path, f"{HASTY}batch_size = 8"), "epochs": 25}
    train(write_classes(tmp_path / "data", 8), tmp_path / "run", **choices)
    assert torch.cuda.max_memory_allocated() > 1e6
    with Classifier(tmp_path / "run") as classifier:
        assert [result.label for result in classifier.predict([tinted(label, 100) for label in TINTS])] == list(TINTS)
