"""Building an AlexNet's backend from its model folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import cast

from alexserve.engine.backends.alexnet.base import AlexNetSpec
from alexserve.engine.backends.alexnet.cpu import CpuBackend, cpu_graphs, needs_guard
from alexserve.engine.backends.alexnet.gpu import GpuBackend
from alexserve.engine.backends.graph_cache import cached_graphs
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
    int8 = manifest.int8 if precision == "int8" else None

    def build() -> Iterator[bytes]:
        return cpu_graphs(spec, weights(), int8)

    verify_onnx(folder, manifest)  # the cache must not hide a damaged model.onnx
    if files := cached_graphs(manifest, precision, needs_guard(int8), build):
        return CpuBackend(spec, int8, files, threads)
    # Without files to share, a multi-threaded session needs its own weights. In fp32 that is too much for the gain.
    return CpuBackend(spec, int8, build(), threads if int8 else 1)
