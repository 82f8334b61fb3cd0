"""One network on one device at one precision: a trunk that runs a picture at a time, and a head that runs batches."""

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

_MOST_ROWS_A_PASS: Final = 160
_DRAWS: Final = 1 << 16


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
            trunk, dense = partial(float_graphs.trunk, architecture, preprocessing, weights), float_graphs.dense
        else:
            trunk, dense = (
                partial(int8_graphs.trunk, architecture, preprocessing, weights, int8_ranges),
                int8_graphs.dense,
            )
        self.precision: Precision = "fp32" if int8_ranges is None else "int8"
        guard_int8 = self.precision == "int8" and int8_saturates()
        self._trunks = {crops: Session(trunk(crops), device, guard_int8) for crops in get_args(CropCount)}
        self._head = Session(head(architecture, weights, dense), device, guard_int8)
        self._keep_rate = 1 - architecture.dropout
        self._keep_all = [np.ones((1, 1, width), np.float32) for width in architecture.dropped_inputs.values()]

    def features(self, picture: Picture, crops: CropCount) -> Floats:
        """[crops, F]"""
        return self._trunks[crops](picture)

    def logits(self, batch: Sequence[Floats]) -> list[Floats]:
        """For each block of features [rows, F], its [rows, classes]. All go through the head together."""
        [logits] = self._run_head(np.concatenate(batch), self._keep_all)
        return np.split(logits, np.cumsum([len(rows) for rows in batch[:-1]], dtype=int))

    def dropout_logits(self, features: Floats, samples: int, seed: int) -> Floats:
        """[samples, crops, classes]. A sample is one thinned network, so its masks are the same for every crop."""
        random, step = np.random.default_rng(seed), _MOST_ROWS_A_PASS // len(features)
        masks = (self._draw_masks(random, min(step, samples - done)) for done in range(0, samples, step))
        return np.concatenate([self._run_head(features, pair) for pair in masks])

    def _draw_masks(self, random: np.random.Generator, samples: int) -> list[Floats]:
        """As PyTorch drops out: what is kept is scaled up, so that the expected value stays the same."""
        draws = (random.integers(_DRAWS, size=(samples, *ones.shape[1:]), dtype=np.uint16) for ones in self._keep_all)
        return [(draw < round(self._keep_rate * _DRAWS)) * np.float32(1 / self._keep_rate) for draw in draws]

    def _run_head(self, features: Floats, masks: Sequence[Floats]) -> Floats:
        logits = self._head(features, *masks)
        if not np.isfinite(logits).all():
            raise InferenceFailed("the network's output is not finite")
        return logits
