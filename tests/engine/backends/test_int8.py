import json
import platform
import shutil
import sys

import numpy as np
import pytest
import torch

from alexserve.engine.backends.alexnet.cpu import CpuBackend, cpu_graphs
from alexserve.engine.backends.alexnet.feature_maps import Layout
from alexserve.engine.backends.quantisation import quantise_dense, quantise_kernels
from alexserve.engine.backends.sessions import int8_saturates
from alexserve.export.exporter import export
from alexserve.export.weights import folded_weights
from alexserve.images.preprocessing import CROPS
from alexserve.manifest import BUILT_IN, Quantisation, read_manifest
from tests.support.images import scene
from tests.support.narrow import narrow_checkpoint
from tests.support.processes import run


@pytest.mark.parametrize("limit_pairs", [False, True])
def test_rounding_keeps_each_weight_and_each_kernels_sum_close(limit_pairs):
    weight = np.random.default_rng(0).normal(size=(8, 16, 1, 25)).astype(np.float32)
    levels, scale = quantise_kernels(weight, np.zeros(8, np.float32), limit_pairs)
    error = levels - weight / scale[:, None, None, None]
    assert np.abs(error).max() < 1
    assert np.abs(error.sum(axis=-1)).max() <= 0.501


@pytest.mark.parametrize(("channels", "taps"), [(16, 9), (3, 25), (7, 1), (1, 1)])
def test_limited_pairs_fit_in_16_bits(channels, taps):
    weight = np.random.default_rng(0).uniform(-1, 1, (500, channels, 1, taps)).astype(np.float32)
    kernels, _ = quantise_kernels(weight, np.zeros(500, np.float32), limit_pairs=True)
    dense, _ = quantise_dense(weight.reshape(500, -1), limit_pairs=True)
    for rows in (kernels.transpose(0, 2, 3, 1).reshape(500, -1), dense):
        sums = np.add.reduceat(rows.astype(int), range(0, channels * taps, 2), axis=1)
        assert 127 <= np.abs(sums).max() <= (2**15 - 1) // 255


def test_shared_windows_are_exactly_each_crops_own():
    random = np.random.default_rng(0)
    image = random.integers(1, 9, (256, 256))
    table, layout = image.ravel(), Layout.of_pixels()
    maps = np.array([crop.of(image) for crop in CROPS])
    for size, stride, padding in [(11, 4, 2), (3, 2, 0), (5, 1, 2), (3, 2, 0), (3, 1, 1), (3, 1, 1)]:
        kernel = random.integers(1, 9, (size, size))
        windows, layout = layout.windows(size, stride, padding)
        table = np.append(table, 0)[windows] @ kernel.ravel()
        padded = np.pad(maps, [(0, 0), (padding, padding), (padding, padding)])
        every = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]
        maps = (every * kernel).sum((3, 4))
        assert np.array_equal(table[layout.rows], maps)
        assert len(table) < maps.size


@pytest.mark.parametrize("preset", ["torchvision", "paper"])
def test_each_of_ten_crops_gets_exactly_the_features_that_it_would_as_the_centre_crop(preset):
    checkpoint = narrow_checkpoint(preset)
    names = [name for stage in checkpoint.architecture.stages for name in (stage.name, stage.lrn_name)]
    int8 = Quantisation(ranges=dict.fromkeys(names, 10), limit_pairs=True)
    backend = CpuBackend(checkpoint, int8, cpu_graphs(checkpoint, folded_weights(checkpoint.network), int8))
    image = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    [[together]], _ = backend.prepare(image, 10)
    assert len(np.unique(together, axis=0)) == 10
    for crop, features in zip(CROPS, together, strict=True):
        [[[alone]]], _ = backend.prepare(np.pad(crop.of(image), [(16, 16), (16, 16), (0, 0)]), 1)
        assert np.array_equal(alone, features)


ANSWERS = """
import json, sys, alexserve
from alexserve.engine.backends.sessions import int8_saturates
answers = []
for model in sys.argv[2:]:
    with alexserve.Classifier(model, device="cpu") as classifier:
        answers += [each.probability for each in classifier.predict(sys.argv[1], crops=1).predictions]
print(json.dumps([int8_saturates(), int8_saturates(limit_pairs=True), answers]))
"""


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64")
def test_int8_is_right_on_a_cpu_without_vnni(small_model, tmp_path):
    """With limited pairs, in plain and grouped convolutions, and with the guard that other folders need."""
    scene(0).save(image := tmp_path / "scene.png")
    export(narrow_checkpoint("paper"), grouped := tmp_path / "grouped")
    assert all(read_manifest(each).int8.limit_pairs for each in (small_model, grouped, BUILT_IN))
    manifest = shutil.copytree(small_model, tmp_path / "unlimited") / "manifest.json"
    manifest.write_bytes(manifest.read_bytes().replace(b'"limit_pairs": true', b'"limit_pairs": false'))

    arguments = ["-P", "-c", ANSWERS, image, small_model, grouped, manifest.parent]
    (*_, native), (*saturates, haswell) = (
        json.loads(run(*arguments, command=[*emulator, sys.executable]).stdout)
        for emulator in ([], ["qemu-x86_64", "-cpu", "Haswell"])
    )
    assert saturates == [True, False]
    np.testing.assert_allclose(haswell, native, atol=1e-4)


def test_a_cpu_with_vnni_is_spared_the_slow_guard():
    if not torch.cpu.get_capabilities().get("avx512_vnni"):
        pytest.skip("needs AVX-512 VNNI")
    assert not int8_saturates()
