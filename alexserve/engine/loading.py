"""Loading a model folder and warming it up. This is the only place that chooses a backend."""

import socket
from functools import partial
from pathlib import Path

import onnx

from alexserve.engine.backends.alexnet.loading import load_alexnet
from alexserve.engine.backends.graph_cache import cached_graphs
from alexserve.engine.backends.interface import Backend, Passes
from alexserve.engine.backends.onnx.backend import OnnxBackend
from alexserve.engine.backends.remote import ModelSource, RemoteBackend
from alexserve.engine.calibrator import Calibrator, embedding
from alexserve.errors import UnusableModel, one_line
from alexserve.manifest import Manifest, OnnxNetwork, read_manifest, read_onnx
from alexserve.options import CropCount, Device, Precision, PrecisionChoice


class LoadedModel:
    def __init__(
        self,
        name: str,
        folder: Path,
        device: Device,
        precision: PrecisionChoice,
        threads: int = 1,
        gpu_door: socket.socket | None = None,
    ) -> None:
        """With `gpu_door`, the network is loaded in the GPU's process."""
        manifest = read_manifest(folder)
        source = ModelSource(folder, manifest, fastest_precision(manifest, device, precision))
        try:
            self.backend = RemoteBackend(gpu_door, source) if gpu_door else load_backend(source, device, threads)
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


def fastest_precision(manifest: Manifest, device: Device, choice: PrecisionChoice) -> Precision:
    """A reduced precision is only used if it passed the export's check."""
    if choice == "auto" and device == "cuda" and manifest.fp16 and manifest.fp16.passed:
        return "fp16"
    if choice == "auto" and device == "cpu" and manifest.int8 and manifest.int8.check.passed:
        return "int8"
    return "fp32"


def load_backend(source: ModelSource, device: Device, threads: int = 1) -> Backend:
    folder, manifest, precision = source
    if not isinstance(network := manifest.architecture, OnnxNetwork):
        return load_alexnet(folder, manifest, device, precision, threads)
    stored = onnx.load_from_string(read_onnx(folder, manifest))
    cache = partial(cached_graphs, manifest, precision) if device == "cpu" else None
    return OnnxBackend(
        stored, network, manifest.labels, manifest.preprocessing, device, precision, manifest.int8, threads, cache
    )
