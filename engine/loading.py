"""A model folder, loaded and warm."""

from pathlib import Path
from typing import get_args

import numpy as np

from alexserve.engine.graph import weights_in
from alexserve.engine.head import class_count
from alexserve.engine.runner import Runner
from alexserve.engine.runtime import Device
from alexserve.engine.trust import Trust
from alexserve.model.errors import UnusableModel, one_line
from alexserve.model.geometry import PICTURE_SIZE
from alexserve.model.manifest import read_model_folder
from alexserve.model.options import CropCount, PrecisionChoice


class LoadedModel:
    def __init__(self, name: str, folder: Path, device: Device, precision: PrecisionChoice) -> None:
        self.name = name
        self.folder = folder
        self.device = device
        self.manifest, onnx_model = read_model_folder(folder)
        manifest, labels = self.manifest, self.manifest.labels
        int8 = manifest.int8 if device == "cpu" and precision == "auto" else None
        try:
            weights = weights_in(onnx_model)
            del onnx_model
            if (outputs := class_count(weights)) != len(labels):
                raise ValueError(f"it has {len(labels)} labels for {outputs} outputs")
            ranges = int8.ranges if int8 and int8.check.passed else None
            self.runner = Runner(manifest.architecture, manifest.preprocessing, weights, device, ranges)
            self.try_out()
        except Exception as error:  # a manifest that is at odds with the weights can fail anywhere in numpy or ONNX
            raise UnusableModel(f"the model in {folder} does not run: {one_line(error)}") from error
        self.trust: dict[CropCount, Trust] = {}
        """Empty for a model that was not calibrated."""
        if calibration := manifest.calibration:
            fits = (fit for fit in calibration.fits if fit.precision == self.runner.precision)
            self.trust = {fit.crops: Trust(calibration, fit) for fit in fits}

    def try_out(self) -> None:
        """Run every graph, which also warms it. Raises `InferenceFailed`."""
        grey = np.full((PICTURE_SIZE, PICTURE_SIZE, 3), 128, np.uint8)
        for crops in get_args(CropCount):
            self.runner.logits(self.runner.features(grey, crops)[None])
