"""Loading a model folder and warming it up. This is the only place that chooses a backend."""

from pathlib import Path

from alexserve.engine.backends.alexnet.loading import load_alexnet
from alexserve.engine.backends.interface import Passes
from alexserve.engine.calibrator import Calibrator, embedding
from alexserve.errors import UnusableModel, one_line
from alexserve.manifest import read_manifest
from alexserve.options import CropCount, Device, PrecisionChoice


class LoadedModel:
    def __init__(self, name: str, folder: Path, device: Device, precision: PrecisionChoice, threads: int = 1) -> None:
        manifest = read_manifest(folder)
        try:
            self.backend = load_alexnet(folder, manifest, device, precision, threads)
            self.backend.self_test()
            [output] = self.backend.run([self.backend.grey_image()], Passes(1))
        except UnusableModel:
            raise
        except Exception as error:  # a manifest that does not match the weights can fail anywhere in numpy or ONNX
            raise UnusableModel(f"the model in {folder} does not run: {one_line(error)}") from error
        self.name, self.folder, self.sha256 = name, folder, manifest.onnx_sha256
        self.version, self.embedding_size = manifest.version, len(embedding(output.pooled_features))
        self.labels, self.wordnet_ids = self.backend.labels, manifest.wordnet_ids
        self.device, self.precision = self.backend.device, self.backend.precision
        self.calibrators: dict[CropCount, Calibrator] = {}
        """Empty for a model that was not calibrated."""
        if calibration := manifest.calibration:
            # fp16 is close enough to fp32 to use its calibration.
            fits = [fit for fit in calibration.fits if (fit.precision == "int8") == (self.precision == "int8")]
            self.calibrators = {fit.crops: Calibrator(calibration, fit) for fit in fits}
