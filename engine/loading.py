"""A model folder, loaded and warm."""

from collections.abc import Mapping
from pathlib import Path
from typing import get_args

from alexserve.engine.cost import NetworkCost
from alexserve.engine.cpu_runner import CpuRunner, Graphs, cpu_graphs
from alexserve.engine.gpu_runner import GpuRunner
from alexserve.engine.graph import Weights, weights_in
from alexserve.engine.graph_cache import load_graphs, store_graphs
from alexserve.engine.masks import Passes
from alexserve.engine.runner import GREY, Runner
from alexserve.engine.runtime import Device
from alexserve.engine.trust import Trust
from alexserve.model.errors import UnusableModel, one_line
from alexserve.model.manifest import read_manifest, read_onnx, verify_onnx
from alexserve.model.options import CropCount, PrecisionChoice


class LoadedModel:
    def __init__(self, name: str, folder: Path, device: Device, precision: PrecisionChoice, threads: int = 1) -> None:
        self.name = name
        self.folder = folder
        self.device = device
        self.manifest = read_manifest(folder)
        try:
            self.runner = self._runner(precision == "auto", threads)
            self.try_out()
        except UnusableModel:
            raise
        except Exception as error:  # a manifest that is at odds with the weights can fail anywhere in numpy or ONNX
            raise UnusableModel(f"the model in {folder} does not run: {one_line(error)}") from error
        self.cost = NetworkCost(self.manifest.architecture, len(self.manifest.labels), device, self.runner.precision)
        self.trust: dict[CropCount, Trust] = {}
        """Empty for a model that was not calibrated."""
        if calibration := self.manifest.calibration:
            # fp16's answers are too near to fp32's to need a fit of their own.
            fitted = "int8" if self.runner.precision == "int8" else "fp32"
            self.trust = {fit.crops: Trust(calibration, fit) for fit in calibration.fits if fit.precision == fitted}

    def try_out(self) -> None:
        """Run every graph, which also warms it. Raises `InferenceFailed`."""
        for crops in get_args(CropCount):
            for alone in (False, True):
                [output] = self.runner.finish([self.runner.prepare(GREY, crops, alone)], Passes(crops), alone=alone)
        if (outputs := output.logits.shape[-1]) != len(self.manifest.labels):
            raise ValueError(f"it has {len(self.manifest.labels)} labels for {outputs} outputs")

    def _runner(self, may_reduce: bool, threads: int) -> Runner:
        manifest, architecture = self.manifest, self.manifest.architecture
        if self.device == "cuda":
            in_fp16 = may_reduce and manifest.fp16 and manifest.fp16.passed
            return GpuRunner(architecture, manifest.preprocessing, self._weights(), "fp16" if in_fp16 else "fp32")
        if may_reduce and manifest.int8 and manifest.int8.check.passed:
            return CpuRunner(architecture, "int8", self._int8_graphs(manifest.int8.ranges), threads)
        return CpuRunner(architecture, "fp32", self._derive_graphs(None), threads)

    def _int8_graphs(self, ranges: Mapping[str, float]) -> Graphs:
        if graphs := load_graphs(self.manifest):
            verify_onnx(self.folder, self.manifest)  # a damaged folder must not seem sound until the cache is cleared
        else:
            store_graphs(self.manifest, graphs := list(self._derive_graphs(ranges)))
        return iter(graphs)

    def _derive_graphs(self, ranges: Mapping[str, float] | None) -> Graphs:
        return cpu_graphs(self.manifest.architecture, self.manifest.preprocessing, self._weights(), ranges)

    def _weights(self) -> Weights:
        return weights_in(read_onnx(self.folder, self.manifest))
