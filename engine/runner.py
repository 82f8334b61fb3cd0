"""One network on one device at one precision: a trunk that runs a picture at a time, and a head that runs batches."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal, get_args

import numpy as np

from alexserve.engine import float_graphs, int8_graphs
from alexserve.engine.graph import Floats, Weights
from alexserve.engine.runtime import Device, Session, int8_saturates
from alexserve.model.architecture import Architecture
from alexserve.model.errors import InferenceFailed
from alexserve.model.geometry import Picture
from alexserve.model.manifest import Preprocessing
from alexserve.model.options import CropCount

Precision = Literal["fp32", "int8"]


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
            head = float_graphs.head(architecture, weights)
        else:
            trunk = partial(int8_graphs.trunk, architecture, preprocessing, weights, int8_ranges)
            head = int8_graphs.head(architecture, weights)
        self.precision: Precision = "fp32" if int8_ranges is None else "int8"
        guard_int8 = self.precision == "int8" and int8_saturates()
        self._trunks = {crops: Session(trunk(crops), device, guard_int8) for crops in get_args(CropCount)}
        self._head = Session(head, device, guard_int8)

    def features(self, picture: Picture, crops: CropCount) -> Floats:
        """[crops, F]"""
        return self._trunks[crops](picture)

    def probabilities(self, features: Sequence[Floats]) -> list[Floats]:
        """For each picture's features, each crop's probabilities: [crops, classes]."""
        logits = self._head(np.concatenate(features))
        if not np.isfinite(logits).all():
            raise InferenceFailed("the network's output is not finite")
        return np.split(softmax(logits), np.cumsum([len(rows) for rows in features[:-1]], dtype=int))


def softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: Floats = powers / powers.sum(axis=-1, keepdims=True)
    return probabilities
