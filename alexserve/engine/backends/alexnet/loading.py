"""Choosing the fastest AlexNet backend whose precision passed the export's check."""

from pathlib import Path

from alexserve.engine.backends.alexnet.cpu import CpuBackend, cpu_graphs
from alexserve.engine.backends.alexnet.gpu import GpuBackend
from alexserve.engine.backends.alexnet.graph_cache import load_graphs, store_graphs
from alexserve.engine.backends.interface import Backend
from alexserve.manifest import Manifest, read_onnx, verify_onnx, weights_in
from alexserve.model.architecture import Weights
from alexserve.options import Device, PrecisionChoice


def load_alexnet(folder: Path, manifest: Manifest, device: Device, precision: PrecisionChoice, threads: int) -> Backend:
    def weights() -> Weights:
        return weights_in(read_onnx(folder, manifest))

    may_reduce = precision == "auto"
    if device == "cuda":
        in_fp16 = may_reduce and manifest.fp16 and manifest.fp16.passed
        return GpuBackend(manifest, weights(), "fp16" if in_fp16 else "fp32")
    if not (may_reduce and manifest.int8 and manifest.int8.check.passed):
        return CpuBackend(manifest, "fp32", cpu_graphs(manifest, weights(), None), threads)
    if graphs := load_graphs(manifest):
        verify_onnx(folder, manifest)  # the cache must not hide a damaged model.onnx
    else:
        store_graphs(manifest, graphs := list(cpu_graphs(manifest, weights(), manifest.int8.ranges)))
    return CpuBackend(manifest, "int8", iter(graphs), threads)
