"""Exporting an AlexNet from its checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Final

from alexserve.datasets.decoded import Dataset
from alexserve.datasets.seen import SeenImages
from alexserve.engine.backends.alexnet.cpu import CpuBackend, cpu_graphs
from alexserve.engine.backends.alexnet.gpu import GpuBackend
from alexserve.engine.backends.interface import Backend
from alexserve.export.exportable import Exportable, Measurements
from alexserve.export.model_folder import write_model_folder
from alexserve.export.onnx_writer import centre_crops, require_parity, stored_model
from alexserve.export.synthetic_images import synthetic_images
from alexserve.export.weights import activation_ranges, folded_weights
from alexserve.images.preprocessing import Pixels
from alexserve.labels import Labels
from alexserve.manifest import Manifest, Quantisation
from alexserve.model.checkpoint import Checkpoint
from alexserve.options import Precision

_BATCH_SIZE: Final = 16
_ENOUGH_PHOTOS: Final = 100
# Deep layers' activations are up to twice as large on photos as on synthetic images. Clipping hurts more than rounding.
_HEADROOM_WITHOUT_PHOTOS: Final = {"conv3": 1.5, "conv4": 2, "conv5": 2.5}


def export(
    checkpoint: Checkpoint, folder: Path, dataset: Dataset | None = None, others: Sequence[Pixels] = ()
) -> Manifest:
    return write_model_folder(ExportableAlexNet(checkpoint), folder, dataset, others)


class ExportableAlexNet(Exportable):
    def __init__(self, checkpoint: Checkpoint) -> None:
        """Fails unless the ONNX model agrees with PyTorch."""
        network, preprocessing = checkpoint.network.eval(), checkpoint.preprocessing
        self._checkpoint, self._weights = checkpoint, folded_weights(network)
        onnx_model = stored_model(network.architecture, self._weights)
        require_parity(onnx_model, network, centre_crops(synthetic_images(8, seed=0), preprocessing))
        labels = Labels(checkpoint.labels, checkpoint.wordnet_ids)
        seen = SeenImages(checkpoint.trained_on, checkpoint.held_out)
        super().__init__(onnx_model, network.architecture, labels, preprocessing, checkpoint.provenance, seen)

    def measure(self, synthetic: Sequence[Pixels], photos: Sequence[Pixels]) -> Measurements:
        images, network = [*synthetic, *photos], self._checkpoint.network
        batches = (images[start : start + _BATCH_SIZE] for start in range(0, len(images), _BATCH_SIZE))
        observed = activation_ranges(network, (centre_crops(each, self.preprocessing) for each in batches))
        headroom = {} if len(photos) >= _ENOUGH_PHOTOS else _HEADROOM_WITHOUT_PHOTOS
        ranges = {name: value * headroom.get(name, 1) for name, value in observed.items()}
        largest = max([*ranges.values(), *(max(each.max(), -each.min()) for each in self._weights.values())])
        has_int8 = network.architecture.activation == "relu"  # those graphs take no negative activations
        return Measurements(largest, [[Quantisation(ranges=ranges)]] if has_int8 else [])

    def backend(self, precision: Precision, quantisation: Quantisation | None = None) -> Backend:
        if precision == "fp16":
            return GpuBackend(self._checkpoint, self._weights, precision, "cpu")
        return CpuBackend(self._checkpoint, quantisation, cpu_graphs(self._checkpoint, self._weights, quantisation))
