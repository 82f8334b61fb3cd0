"""The GPU backend. It uploads each batch once as uint8, and downloads only logits and pooled features."""

from collections.abc import Sequence
from functools import partial
from typing import Final, get_args

import numpy as np

from alexserve.engine.backends.alexnet import gpu_graphs, graphs
from alexserve.engine.backends.alexnet.base import AlexNetBackend, AlexNetSpec
from alexserve.engine.backends.interface import ModelOutput, Passes, Prepared
from alexserve.engine.backends.sessions import Session
from alexserve.images.preprocessing import Pixels
from alexserve.model.architecture import Weights
from alexserve.options import CropCount, Device, Precision

BUCKETS: Final = (1, 4, 8, 16)
"""Batches are padded to these sizes, each with its own session, because cuDNN replans whenever a shape changes."""


class GpuBackend(AlexNetBackend):
    max_batch_size = BUCKETS[-1]
    max_head_rows = 2048

    def __init__(self, spec: AlexNetSpec, weights: Weights, precision: Precision, device: Device = "cuda") -> None:
        """With `device="cpu"`, the same graphs can be checked where there is no GPU."""
        super().__init__(spec, "cuda", precision)
        architecture, preprocessing = spec.architecture, spec.preprocessing
        dtype = np.float16 if precision == "fp16" else np.float32
        weights = {name: weight.astype(dtype, copy=False) for name, weight in weights.items()}
        session = partial(Session, device=device, fp16=precision == "fp16", channels_last=precision == "fp16")
        self._convolutions = {
            (crops, size): session(gpu_graphs.convolutions(architecture, preprocessing, weights, crops, size))
            for crops in get_args(CropCount)
            for size in BUCKETS
        }
        self._unpad = session(gpu_graphs.unpadding(architecture, dtype))
        self._head = session(graphs.head(architecture, weights, graphs.dense, dtype))
        if device == "cuda":
            self.warm_up()

    def warm_up(self) -> None:
        """Plan every convolution, and reserve the head's memory. The largest runs go first, so the rest reuse it."""
        images, seeds = [self.grey_image()] * self.max_batch_size, range(self.max_batch_size)
        self.run(images, Passes(1, samples=self.max_head_rows // self.max_batch_size - 1), seeds)
        self.run(images, Passes(1, heatmap=True))
        for crops, size in self._convolutions:
            self.run(images[:size], Passes(crops))

    def prepare(self, image: Pixels, crops: CropCount, all_cores: bool = False) -> Prepared:
        return [image]

    def run_batch(
        self, batch: Sequence[Prepared], passes: Passes, seeds: Sequence[int] = (), all_cores: bool = False
    ) -> list[ModelOutput]:
        size = next(size for size in BUCKETS if size >= len(batch))
        images = np.stack([image for [image] in batch] + [self.grey_image()] * (size - len(batch)))
        # The features leave the session's memory before it runs again. Otherwise that memory would fragment, and grow.
        with (convolutions := self._convolutions[passes.crops, size]).running:
            features, [pooled_features] = convolutions.keeping_first_output(images)
            features, _ = self._unpad.keeping_first_output(features, np.arange(len(batch), dtype=np.int64))
        return self._run_head(self._head, features, pooled_features[: len(batch)], passes, seeds)
