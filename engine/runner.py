"""One network on one device at one precision: a trunk that runs a picture at a time, and a head that runs batches."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Final, get_args

import numpy as np

from alexserve.engine import float_graphs, int8_graphs
from alexserve.engine.graph import Floats, Weights
from alexserve.engine.head import head
from alexserve.engine.runtime import Device, Session, int8_saturates
from alexserve.model.architecture import Architecture
from alexserve.model.errors import InferenceFailed
from alexserve.model.geometry import Picture
from alexserve.model.manifest import Preprocessing
from alexserve.model.options import CropCount, Precision

ROWS_A_PASS: Final = 256
"""Enough for the arithmetic to outweigh reading the head's weights."""


class Runner:
    def __init__(
        self,
        architecture: Architecture,
        preprocessing: Preprocessing,
        weights: Weights,
        device: Device,
        int8_ranges: Mapping[str, float] | None = None,
    ) -> None:
        """It runs in int8 if given ranges."""
        if int8_ranges is None:
            trunk = partial(float_graphs.trunk, architecture, preprocessing, weights)
            dense = float_graphs.dense
        else:
            trunk = partial(int8_graphs.trunk, architecture, preprocessing, weights, int8_ranges)
            dense = int8_graphs.dense
        self.precision: Precision = "fp32" if int8_ranges is None else "int8"
        guard_int8 = self.precision == "int8" and int8_saturates()
        self._trunks = {crops: Session(trunk(crops), device, guard_int8) for crops in get_args(CropCount)}
        self._head = Session(head(architecture, weights, dense), device, guard_int8)
        self._keep_rate = 1 - architecture.dropout
        self._mask_widths = list(architecture.dropped_inputs.values())

    def features(self, picture: Picture, crops: CropCount) -> Floats:
        """[crops, F]"""
        return self._trunks[crops](picture)

    def logits(self, features: Floats, samples: int = 0, seeds: Sequence[int] = ()) -> Floats:
        """[pictures, rows, F] -> [pictures, 1 + samples, rows, classes]: the ordinary pass, then the dropout samples.

        A sample is one thinned network, so its masks are the same for all of a picture's rows. They depend only on
        the picture's seed.
        """
        generators = [np.random.PCG64(seed) for seed in seeds] if samples else []
        step = max(1, ROWS_A_PASS // (features.shape[0] * features.shape[1]))
        passes = [
            self._head(features[:, None], *self._masks(generators, first, min(step, 1 + samples - first)))
            for first in range(0, 1 + samples, step)
        ]
        logits = np.concatenate(passes, axis=1)
        if not np.isfinite(logits).all():
            raise InferenceFailed("the network's output is not finite")
        return logits

    def _masks(self, generators: Sequence[np.random.PCG64], first: int, count: int) -> list[Floats]:
        """As PyTorch drops out: what is kept is scaled up, so that the expected value stays the same."""
        if not generators:
            return [np.ones((1, 1, 1, width), np.float32) for width in self._mask_widths]
        first_width, width = self._mask_widths[0], sum(self._mask_widths)
        # Each sample takes whole 64-bit words, so its draws do not depend on how the samples are cut into passes.
        words = np.array([generator.random_raw((count, 1, math.ceil(width / 4))) for generator in generators])
        kept = words.view(np.uint16) < round(self._keep_rate * 2**16)
        masks = [
            part * np.float32(1 / self._keep_rate) for part in (kept[..., :first_width], kept[..., first_width:width])
        ]
        if first == 0:
            for mask in masks:
                mask[:, 0] = 1
        return masks
