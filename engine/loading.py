"""A model folder, loaded and warm."""

from pathlib import Path
from typing import get_args

from alexserve.engine.cpu_runner import CpuRunner, Graphs, cpu_graphs
from alexserve.engine.gpu_runner import GpuRunner
from alexserve.engine.graph import Weights, weights_in
from alexserve.engine.graph_cache import cached_graphs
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
        verify_onnx(folder, self.manifest)
        try:
            self.runner = self._runner(precision == "auto", threads)
            self.try_out()
        except Exception as error:  # a manifest that is at odds with the weights can fail anywhere in numpy or ONNX
            raise UnusableModel(f"the model in {folder} does not run: {one_line(error)}") from error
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
        ranges = manifest.int8.ranges if may_reduce and manifest.int8 and manifest.int8.check.passed else None

        def derive() -> Graphs:
            return cpu_graphs(architecture, manifest.preprocessing, self._weights(), ranges)

        if ranges:
            return CpuRunner(architecture, "int8", cached_graphs(manifest, derive), threads)
        return CpuRunner(architecture, "fp32", derive(), threads)

    def _weights(self) -> Weights:
        return weights_in(read_onnx(self.folder, self.manifest))
