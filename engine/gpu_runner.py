"""On a GPU, workers only decode. A batch of uint8 pictures goes up once, and only logits and peaks come back."""

from collections.abc import Sequence
from typing import Final, get_args

import numpy as np

from alexserve.engine import float_graphs
from alexserve.engine.graph import Weights
from alexserve.engine.head import head
from alexserve.engine.masks import Passes
from alexserve.engine.runner import GREY, Output, Prepared, Runner
from alexserve.engine.runtime import Device, Session
from alexserve.model.architecture import Architecture
from alexserve.model.geometry import Picture
from alexserve.model.manifest import Preprocessing
from alexserve.model.options import CropCount, Precision

BUCKETS: Final = (1, 4, 16)
"""A cuDNN convolution plans again whenever its shape changes. So each size has a session, and batches are padded."""


class GpuRunner(Runner):
    largest_batch = BUCKETS[-1]
    rows_at_once = 2048

    def __init__(
        self,
        architecture: Architecture,
        preprocessing: Preprocessing,
        weights: Weights,
        precision: Precision,
        device: Device = "cuda",
    ) -> None:
        """With `device="cpu"`, the same graphs can be checked where there is no GPU."""
        super().__init__(architecture, precision)
        dtype = np.float16 if precision == "fp16" else np.float32
        weights = {name: weight.astype(dtype, copy=False) for name, weight in weights.items()}
        self._trunks = {
            (crops, size): Session(float_graphs.trunk(architecture, preprocessing, weights, crops, size), device)
            for crops in get_args(CropCount)
            for size in BUCKETS
        }
        self._head = Session(head(architecture, weights, float_graphs.dense, dtype), device)
        if device == "cuda":
            for crops, size in self._trunks:
                self.run([GREY] * size, Passes(crops))

    def prepare(self, picture: Picture, crops: CropCount, alone: bool = False) -> Prepared:
        return [picture]

    def finish(
        self, batch: Sequence[Prepared], passes: Passes, seeds: Sequence[int] = (), alone: bool = False
    ) -> list[Output]:
        size = next(size for size in BUCKETS if size >= len(batch))
        padding = size - len(batch)
        pictures = np.stack([picture for [picture] in batch] + [GREY] * padding)
        features, peaks = self._trunks[passes.crops, size].keeping_first_output(pictures)
        return self._through(self._head, features, peaks, passes, [*seeds, *[0] * padding])[: len(batch)]
