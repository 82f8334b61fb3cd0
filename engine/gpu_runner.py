"""On a GPU, workers only decode. A batch of uint8 pictures goes up once, and only logits and peaks come back."""

from collections.abc import Sequence
from functools import partial
from typing import Final, get_args

import numpy as np
from numpy.typing import DTypeLike

from alexserve.engine import float_graphs
from alexserve.engine.graph import Graph, Shape, Weights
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
        session = partial(Session, device=device, fp16=precision == "fp16")
        self._trunks = {
            (crops, size): session(float_graphs.trunk(architecture, preprocessing, weights, crops, size))
            for crops in get_args(CropCount)
            for size in BUCKETS
        }
        self._pick = session(_picking_graph(architecture, dtype))
        self._head = session(head(architecture, weights, float_graphs.dense, dtype))
        if device == "cuda":
            self.warm_up()

    def warm_up(self) -> None:
        """Plan every convolution, and reserve the head's memory. Its largest runs go first, so that the rest fit."""
        images, seeds = [GREY] * self.largest_batch, range(self.largest_batch)
        self.run(images, Passes(1, samples=self.rows_at_once // self.largest_batch - 1), seeds)
        self.run(images, Passes(1, blanks=True))
        for crops, size in self._trunks:
            self.run(images[:size], Passes(crops))
        self.run(images[1:], Passes(10))  # the most that is ever picked out of a padded batch

    def prepare(self, picture: Picture, crops: CropCount, alone: bool = False) -> Prepared:
        return [picture]

    def finish(
        self, batch: Sequence[Prepared], passes: Passes, seeds: Sequence[int] = (), alone: bool = False
    ) -> list[Output]:
        size = next(size for size in BUCKETS if size >= len(batch))
        padding = size - len(batch)
        pictures = np.stack([picture for [picture] in batch] + [GREY] * padding)
        features, [peaks] = self._trunks[passes.crops, size].keeping_first_output(pictures)
        if padding:
            features, _ = self._pick.keeping_first_output(features, np.arange(len(batch), dtype=np.int64))
        return self._through(self._head, features, peaks[: len(batch)], passes, seeds)


def _picking_graph(architecture: Architecture, dtype: DTypeLike) -> bytes:
    """Features and some images' indices -> those images' features. It drops the padding without leaving the device."""
    shape: Shape = [1, "crops", architecture.feature_count]
    graph = Graph("features", dtype, ["padded", *shape])
    picked = graph("Gather", graph.input, graph.add_input("indices", np.int64, ["images"]))
    graph.add_output("picked", picked, ["images", *shape], dtype)
    return graph.finish()
