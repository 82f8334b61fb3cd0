"""One network on one device at one precision, in two steps: one for each picture, and one for a batch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from alexserve.engine.graph import Floats
from alexserve.engine.masks import Passes, masks
from alexserve.engine.runtime import Operand, Session
from alexserve.model.architecture import Architecture
from alexserve.model.errors import InferenceFailed
from alexserve.model.geometry import PICTURE_SIZE, Picture
from alexserve.model.options import CropCount, Precision

Prepared = Sequence[np.ndarray]


class Output(NamedTuple):
    logits: Floats
    """[passes, crops, classes]"""
    peaks: Floats
    """[crops, channels]: the largest value in each channel of the last feature map."""


class Runner(ABC):
    """`alone` says that nothing else is running, so the step may take every core."""

    largest_batch: ClassVar[int]
    rows_at_once: ClassVar[int]
    """Enough for the arithmetic to outweigh reading the head's weights."""

    def __init__(self, architecture: Architecture, precision: Precision) -> None:
        self.architecture, self.precision = architecture, precision

    @abstractmethod
    def prepare(self, picture: Picture, crops: CropCount, alone: bool = False) -> Prepared: ...

    @abstractmethod
    def finish(
        self, batch: Sequence[Prepared], passes: Passes, seeds: Sequence[int] = (), alone: bool = False
    ) -> list[Output]: ...

    def run(self, pictures: Sequence[Picture], passes: Passes, seeds: Sequence[int] = ()) -> list[Output]:
        """Both steps, for up to `largest_batch` pictures."""
        return self.finish([self.prepare(picture, passes.crops) for picture in pictures], passes, seeds)

    def share_of_a_batch(self, passes: Passes) -> float:
        return max(1 / self.largest_batch, passes.crops * passes.number / self.rows_at_once)

    def _through(
        self, head: Session, features: Operand, peaks: Floats, passes: Passes, seeds: Sequence[int]
    ) -> list[Output]:
        most = max(1, self.rows_at_once // (len(peaks) * passes.crops))
        parts = [head(features, *inputs)[0] for inputs in masks(self.architecture, passes, seeds, most)]
        logits = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        if not np.isfinite(logits).all():
            raise InferenceFailed("the network's output is not finite")
        return list(map(Output, logits, peaks))


GREY: Picture = np.full((PICTURE_SIZE, PICTURE_SIZE, 3), 128, np.uint8)
