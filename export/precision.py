"""Checking that int8 and fp16 stay close to fp32, on the held-out images or else on synthetic ones."""

import logging
from collections.abc import Mapping, Sequence
from typing import Final

import numpy as np
import torch
from torch import Tensor

from alexserve.engine.backends.alexnet.cpu import CpuBackend, cpu_graphs
from alexserve.engine.backends.alexnet.gpu import GpuBackend
from alexserve.engine.backends.interface import Floats
from alexserve.engine.probabilities import mean_of_crops
from alexserve.errors import InferenceFailed
from alexserve.export.held_out import NO_CLASS, DatasetOutputs, HeldOut, evenly_spaced, run_dataset
from alexserve.export.synthetic_images import synthetic_images
from alexserve.export.weights import activation_ranges
from alexserve.images.preprocessing import CROPS, Pixels, Preprocessing
from alexserve.manifest import Int8, PrecisionCheck
from alexserve.model.architecture import Weights
from alexserve.model.checkpoint import Checkpoint
from alexserve.model.network import normalise

log = logging.getLogger(__name__)

_MAX_FP16_IMAGES: Final = 32  # a CPU runs fp16 slowly, and its errors are tiny unless it overflows
_LARGEST_FP16_ACTIVATION: Final = float(np.finfo(np.float16).max) / 4
_MAX_RANGE_IMAGES: Final = 128
_ENOUGH_PHOTOS: Final = 100
_SYNTHETIC_IMAGES: Final = 64
_BATCH_SIZE: Final = 16
# Deep layers' activations are up to twice as large on photos as on synthetic images. Clipping hurts more than rounding.
_HEADROOM_WITHOUT_PHOTOS: Final = {"conv3": 1.5, "conv4": 2, "conv5": 2.5}
_MEAN_DISTANCE_LIMIT: Final = 0.025
_PERCENTILE_99_DISTANCE_LIMIT: Final = 0.15
_TOP1_LOSS_LIMIT: Final = 0.005


class PrecisionChecker:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, held_out: HeldOut | None) -> None:
        self._checkpoint, self._weights = checkpoint, weights
        self._images = held_out.images if held_out else synthetic_images(_SYNTHETIC_IMAGES, seed=2)
        self._classes = held_out.classes if held_out else None
        self._ranges = _ranges(checkpoint, held_out)
        self._others = held_out.others if held_out else []
        backend = self._cpu_backend(None)
        self._reference = run_dataset(self._images, backend)
        self.served = [self._with_others(self._reference, backend)]
        """The outputs at each precision that needs a calibration of its own: the held-out images, then the others."""

    def int8(self) -> Int8 | None:
        if self._checkpoint.architecture.activation != "relu":
            return None
        reduced = run_dataset(self._images, backend := self._cpu_backend(self._ranges))
        check = check_precision(reduced.logits, self._reference.logits, self._classes)
        if check.passed:
            self.served.append(self._with_others(reduced, backend))
        log.info(
            "On %d %s images, int8 moved the probabilities by %.3f on average, so CPUs will run it in %s.",
            *(check.pictures, check.checked_on, check.mean_distance, "int8" if check.passed else "fp32"),
        )
        return Int8(ranges=self._ranges, check=check)

    def fp16(self) -> PrecisionCheck | None:
        """None if fp16 might overflow. A CPU run may not show that, since it keeps 32 bits between layers."""
        sizes = [*self._ranges.values(), *(max(each.max(), -each.min()) for each in self._weights.values())]
        if max(sizes) > _LARGEST_FP16_ACTIVATION:
            return None
        rows = evenly_spaced(range(len(self._images)), _MAX_FP16_IMAGES)
        try:
            backend = GpuBackend(self._checkpoint, self._weights, "fp16", "cpu")
            reduced = run_dataset([self._images[row] for row in rows], backend)
        except InferenceFailed:
            return None
        classes = None if self._classes is None else self._classes[rows]
        return check_precision(reduced.logits, self._reference.logits[rows], classes)

    def _cpu_backend(self, ranges: Mapping[str, float] | None) -> CpuBackend:
        graphs = cpu_graphs(self._checkpoint, self._weights, ranges)
        return CpuBackend(self._checkpoint, "int8" if ranges else "fp32", graphs)

    def _with_others(self, outputs: DatasetOutputs, backend: CpuBackend) -> DatasetOutputs:
        return outputs.concatenate(run_dataset(self._others, backend)) if self._others else outputs


def _ranges(checkpoint: Checkpoint, held_out: HeldOut | None) -> dict[str, float]:
    # Use every second photo, so that the check includes unseen ones. Synthetic images widen dull photos' ranges.
    photos = evenly_spaced(held_out.images[::2], _MAX_RANGE_IMAGES) if held_out else []
    images = [*synthetic_images(_SYNTHETIC_IMAGES, seed=1), *photos]
    batches = (images[start : start + _BATCH_SIZE] for start in range(0, len(images), _BATCH_SIZE))
    largest = activation_ranges(checkpoint.network, (centre_crops(each, checkpoint.preprocessing) for each in batches))
    headroom = {} if len(photos) >= _ENOUGH_PHOTOS else _HEADROOM_WITHOUT_PHOTOS
    return {name: value * headroom.get(name, 1) for name, value in largest.items()}


def centre_crops(images: Sequence[Pixels], preprocessing: Preprocessing) -> Tensor:
    crops = torch.from_numpy(np.array([CROPS[0].of(image) for image in images]))
    return normalise(crops.permute(0, 3, 1, 2), preprocessing)


def check_precision(reduced: Floats, reference: Floats, classes: np.ndarray | None) -> PrecisionCheck:
    """Compares logits [images, 10 crops, classes]. Each figure is the worse of the centre-crop and ten-crop values.

    `classes` is None for generated images.
    """
    actual, expected = (np.array([mean_of_crops(x[:, :1]), mean_of_crops(x)]) for x in (reduced, reference))
    distances = np.abs(actual - expected).sum(axis=-1) / 2
    mean, percentile_99 = float(distances.mean(axis=1).max()), float(np.percentile(distances, 99, axis=1).max())
    passed = mean <= _MEAN_DISTANCE_LIMIT and percentile_99 <= _PERCENTILE_99_DISTANCE_LIMIT

    top1_loss = None
    if classes is not None and (labelled := int((classes != NO_CLASS).sum())):
        correct, baseline = ((side.argmax(axis=-1) == classes).sum(axis=1) for side in (actual, expected))
        lost = int((baseline - correct).max())
        top1_loss = lost / labelled
        passed &= lost <= 1 or top1_loss <= _TOP1_LOSS_LIMIT  # in a small set, one near tie proves nothing
    return PrecisionCheck(
        passed=passed,
        checked_on="generated" if classes is None else "held-out",
        pictures=len(reference),
        mean_distance=mean,
        percentile_99_distance=percentile_99,
        top1_loss=top1_loss,
    )
