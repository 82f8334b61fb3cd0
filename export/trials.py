"""Trying each reduced precision beside fp32, on the held-out pictures or else on drawings."""

import logging
from collections.abc import Mapping, Sequence
from typing import Final

import numpy as np
import torch
from torch import Tensor

from alexserve.engine.cpu_runner import CpuRunner, cpu_graphs
from alexserve.engine.gpu_runner import GpuRunner
from alexserve.engine.graph import Weights
from alexserve.export.checks import check_precision
from alexserve.export.drawings import draw_pictures
from alexserve.export.held_out import HeldOut, Outputs, evenly_spaced, run_over
from alexserve.export.weights import activation_ranges
from alexserve.model.checkpoint import Checkpoint
from alexserve.model.errors import InferenceFailed
from alexserve.model.geometry import CROPS, Picture
from alexserve.model.manifest import Int8, PrecisionCheck, Preprocessing
from alexserve.model.network import normalise

log = logging.getLogger(__name__)

_MOST_FP16_PICTURES: Final = 32  # a CPU runs fp16 slowly, and its errors are tiny unless it overflows
_LARGEST_FP16_ACTIVATION: Final = float(np.finfo(np.float16).max) / 4
_MOST_RANGE_PICTURES: Final = 128
_ENOUGH_PHOTOS: Final = 100
_DRAWINGS: Final = 64
_BATCH_SIZE: Final = 16
# Deep layers fire up to twice as hard for real objects as for drawings, and clipping costs more than coarse steps.
_HEADROOM_WITHOUT_PHOTOS: Final = {"conv3": 1.5, "conv4": 2, "conv5": 2.5}


class Trials:
    def __init__(self, checkpoint: Checkpoint, weights: Weights, held_out: HeldOut | None) -> None:
        self._architecture = checkpoint.network.architecture
        self._preprocessing, self._weights = checkpoint.preprocessing, weights
        self._pictures = held_out.pictures if held_out else draw_pictures(_DRAWINGS, seed=2)
        self._classes = held_out.classes if held_out else None
        self._ranges = _ranges(checkpoint, held_out)
        self._others = held_out.others if held_out else []
        runner = self._cpu_runner(None)
        self._exact = run_over(self._pictures, runner)
        self.served = [self._with_others(self._exact, runner)]
        """The outputs at each precision that needs a calibration of its own: the held-out images, then the others."""

    def int8(self) -> Int8 | None:
        if self._architecture.activation != "relu":
            return None
        reduced = run_over(self._pictures, runner := self._cpu_runner(self._ranges))
        check = check_precision(reduced.logits, self._exact.logits, self._classes)
        if check.passed:
            self.served.append(self._with_others(reduced, runner))
        log.info(
            "On %d %s pictures, int8 moved the probabilities by %.3f on average, so CPUs will run it in %s.",
            *(check.pictures, check.checked_on, check.mean_distance, "int8" if check.passed else "fp32"),
        )
        return Int8(ranges=self._ranges, check=check)

    def fp16(self) -> PrecisionCheck | None:
        """None where it might overflow, which a CPU need not show: it keeps 32 bits between layers."""
        sizes = [*self._ranges.values(), *(max(each.max(), -each.min()) for each in self._weights.values())]
        if max(sizes) > _LARGEST_FP16_ACTIVATION:
            return None
        rows = evenly_spaced(range(len(self._pictures)), _MOST_FP16_PICTURES)
        try:
            runner = GpuRunner(self._architecture, self._preprocessing, self._weights, "fp16", "cpu")
            reduced = run_over([self._pictures[row] for row in rows], runner)
        except InferenceFailed:
            return None
        classes = None if self._classes is None else self._classes[rows]
        return check_precision(reduced.logits, self._exact.logits[rows], classes)

    def _cpu_runner(self, ranges: Mapping[str, float] | None) -> CpuRunner:
        graphs = cpu_graphs(self._architecture, self._preprocessing, self._weights, ranges)
        return CpuRunner(self._architecture, "int8" if ranges else "fp32", graphs)

    def _with_others(self, outputs: Outputs, runner: CpuRunner) -> Outputs:
        return outputs.followed_by(run_over(self._others, runner)) if self._others else outputs


def _ranges(checkpoint: Checkpoint, held_out: HeldOut | None) -> dict[str, float]:
    # Every other photo, so that the check also meets unseen ones. Drawings keep dull ones from making a range narrow.
    photos = evenly_spaced(held_out.pictures[::2], _MOST_RANGE_PICTURES) if held_out else []
    pictures = [*draw_pictures(_DRAWINGS, seed=1), *photos]
    batches = (pictures[start : start + _BATCH_SIZE] for start in range(0, len(pictures), _BATCH_SIZE))
    largest = activation_ranges(checkpoint.network, (centre_crops(each, checkpoint.preprocessing) for each in batches))
    headroom = {} if len(photos) >= _ENOUGH_PHOTOS else _HEADROOM_WITHOUT_PHOTOS
    return {name: value * headroom.get(name, 1) for name, value in largest.items()}


def centre_crops(pictures: Sequence[Picture], preprocessing: Preprocessing) -> Tensor:
    crops = torch.from_numpy(np.array([CROPS[0].of(picture) for picture in pictures]))
    return normalise(crops.permute(0, 3, 1, 2), preprocessing)
