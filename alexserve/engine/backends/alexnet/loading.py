"""Building an AlexNet's backend from its model folder."""

from pathlib import Path
from typing import cast

from alexserve.engine.backends.alexnet.base import AlexNetSpec
from alexserve.engine.backends.alexnet.cpu import CpuBackend, cpu_graphs
from alexserve.engine.backends.alexnet.gpu import GpuBackend
from alexserve.engine.backends.alexnet.graph_cache import load_graphs, store_graphs
from alexserve.engine.backends.interface import Backend
from alexserve.manifest import Manifest, read_onnx, verify_onnx, weights_in
from alexserve.model.architecture import Weights
from alexserve.options import Device, Precision


def load_alexnet(folder: Path, manifest: Manifest, device: Device, precision: Precision, threads: int) -> Backend:
    def weights() -> Weights:
        return weights_in(read_onnx(folder, manifest))

    spec = cast(AlexNetSpec, manifest)
    if device == "cuda":
        return GpuBackend(spec, weights(), precision)
    if precision == "fp32":
        return CpuBackend(spec, "fp32", cpu_graphs(spec, weights(), None), threads)
    assert manifest.int8
    if graphs := load_graphs(manifest):
        verify_onnx(folder, manifest)  # the cache must not hide a damaged model.onnx
    else:
        store_graphs(manifest, graphs := list(cpu_graphs(spec, weights(), manifest.int8.ranges)))
    return CpuBackend(spec, "int8", iter(graphs), threads)
