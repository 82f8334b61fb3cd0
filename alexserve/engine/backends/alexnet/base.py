"""The base of AlexNet's CPU and GPU backends: it runs the head and estimates costs."""

from collections.abc import Sequence
from typing import ClassVar, Protocol

import numpy as np

from alexserve.engine.backends.alexnet.masks import masks, pass_count
from alexserve.engine.backends.interface import Backend, Floats, ModelOutput, Passes, require_finite
from alexserve.engine.backends.sessions import Session, SessionInput
from alexserve.images.preprocessing import CROP_SIZE, Preprocessing
from alexserve.model.architecture import FINAL_MAP_SIZE, POOL_STRIDE, Architecture
from alexserve.options import Device, Precision


class AlexNetSpec(Protocol):
    """A manifest, or a checkpoint that is being exported."""

    @property
    def architecture(self) -> Architecture: ...
    @property
    def labels(self) -> tuple[str, ...]: ...
    @property
    def preprocessing(self) -> Preprocessing: ...


class AlexNetBackend(Backend):
    max_head_rows: ClassVar[int]
    """Rows (images x crops x passes) per run of the head: enough to amortise reading its weights from memory."""

    def __init__(self, spec: AlexNetSpec, device: Device, precision: Precision) -> None:
        self._architecture = net = spec.architecture
        # The fraction of the central square's side that the last feature map's grid of cells covers.
        span = FINAL_MAP_SIZE * net.total_stride / spec.preprocessing.resize
        super().__init__(net.preset, spec.labels, spec.preprocessing, device, precision, net.dropout > 0, span)
        self._convolution_cost = _convolution_multiplications(net)
        self._head_cost = net.hidden_width * (net.feature_count + net.hidden_width + len(spec.labels))

    def estimated_seconds(self, passes: Passes) -> float:
        return self._seconds_for(passes.crops * (self._convolution_cost + pass_count(passes) * self._head_cost))

    def batch_share(self, passes: Passes) -> float:
        return max(1 / self.max_batch_size, passes.crops * pass_count(passes) / self.max_head_rows)

    def _run_head(
        self, head: Session, features: SessionInput, pooled_features: Floats, passes: Passes, seeds: Sequence[int]
    ) -> list[ModelOutput]:
        if passes.features_only:
            no_logits = np.empty((0, passes.crops, len(self.labels)), np.float32)
            return [ModelOutput(no_logits, each) for each in require_finite(pooled_features)]
        max_passes = max(1, self.max_head_rows // (len(pooled_features) * passes.crops))
        parts = [head(features, *inputs)[0] for inputs in masks(self._architecture, passes, seeds, max_passes)]
        logits = require_finite(parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1))
        return list(map(ModelOutput, logits, pooled_features))


def _convolution_multiplications(architecture: Architecture) -> int:
    total, side, channels = 0, CROP_SIZE, 3
    for stage in architecture.stages:
        side = (side + 2 * stage.padding - stage.kernel) // stage.stride + 1
        total += (side * stage.kernel) ** 2 * channels * stage.width // stage.groups
        side, channels = side // POOL_STRIDE if stage.pool else side, stage.width
    return total
