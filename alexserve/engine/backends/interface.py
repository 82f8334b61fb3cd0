"""The model-neutral interface through which the engine runs a network."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import ClassVar, Final, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from alexserve.errors import InferenceFailed
from alexserve.images.preprocessing import Pixels, Preprocessing
from alexserve.options import CropCount, Device, Precision

Floats = NDArray[np.float32]
Prepared = Sequence[np.ndarray]

_MULTIPLICATIONS_PER_SECOND: Final = {
    ("cpu", "int8"): 3e11,
    ("cpu", "fp32"): 6e10,
    ("cuda", "fp16"): 1e13,
    ("cuda", "fp32"): 3e12,
}
_MIN_SECONDS: Final = 0.0005


class Passes(NamedTuple):
    """The forward passes to run for an image: the ordinary one, and then dropout samples or a heat map's."""

    crops: CropCount
    samples: int = 0
    heatmap: bool = False
    features_only: bool = False
    """No logits are wanted, so a backend may leave out every pass of its head."""


class ModelOutput(NamedTuple):
    logits: Floats
    """[passes, crops, classes]. Pass 0 is the ordinary one. A heat map adds one with no cells, then one per cell."""
    pooled_features: Floats
    """[crops, channels]"""


@dataclass(eq=False)
class Backend(ABC):
    """One network on one device. `all_cores` means that nothing else is running, so a step may use every core."""

    architecture_name: str
    labels: tuple[str, ...]
    preprocessing: Preprocessing
    device: Device
    precision: Precision
    has_dropout: bool
    heatmap_span: float | None
    """The fraction of the central square's side that a heat map covers. None if heat maps are not supported."""
    max_batch_size: ClassVar[int] = 16

    @abstractmethod
    def prepare(self, image: Pixels, crops: CropCount, all_cores: bool = False) -> Prepared:
        """Do the unbatched work for one image. It runs on the thread that decoded the image."""

    @abstractmethod
    def run_batch(
        self, batch: Sequence[Prepared], passes: Passes, seeds: Sequence[int] = (), all_cores: bool = False
    ) -> list[ModelOutput]:
        """Finish a batch of prepared images. `seeds` has each image's dropout seed. Raises `InferenceFailed`."""

    @abstractmethod
    def batch_share(self, passes: Passes) -> float:
        """The fraction of a full batch that one image takes up."""

    @abstractmethod
    def estimated_seconds(self, passes: Passes) -> float:
        """A rough time for one image on one core. It is only for scheduling, so a small factor of error is fine."""

    def run(self, images: Sequence[Pixels], passes: Passes, seeds: Sequence[int] = ()) -> list[ModelOutput]:
        """Call `prepare` and then `run_batch`, for up to `max_batch_size` images."""
        return self.run_batch([self.prepare(image, passes.crops) for image in images], passes, seeds)

    def grey_image(self) -> Pixels:
        return np.full((self.preprocessing.resize, self.preprocessing.resize, 3), 128, np.uint8)

    def self_test(self) -> None:
        """Run every graph, which also warms it up. Raises `InferenceFailed`."""
        for crops, all_cores in product(get_args(CropCount), (False, True)):
            [output] = self.run_batch([self.prepare(self.grey_image(), crops, all_cores)], Passes(crops), (), all_cores)
        if (outputs := output.logits.shape[-1]) != len(self.labels):
            raise ValueError(f"it has {len(self.labels)} labels for {outputs} outputs")

    def _seconds_for(self, multiplications: int) -> float:
        return _MIN_SECONDS + multiplications / _MULTIPLICATIONS_PER_SECOND[self.device, self.precision]


def require_finite(outputs: Floats) -> Floats:
    if not np.isfinite(outputs).all():
        raise InferenceFailed("the network's output is not finite")
    return outputs
