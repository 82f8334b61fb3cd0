"""Running a network over the pictures that an export is checked and calibrated on."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Final, NamedTuple, TypeVar

import numpy as np
from loky import cpu_count
from tqdm import tqdm

from alexserve.engine.graph import Floats
from alexserve.engine.masks import Passes
from alexserve.engine.runner import Output, Runner
from alexserve.export.drawings import draw_non_photos
from alexserve.model.checkpoint import Checkpoint
from alexserve.model.dataset import Dataset, fingerprint
from alexserve.model.geometry import Picture
from alexserve.model.labels import match_folders
from alexserve.model.options import Precision

log = logging.getLogger(__name__)
T = TypeVar("T")

MOST_PICTURES: Final = 1000
NO_CLASS: Final = -1
OTHER_CLASS: Final = -2
"""For an image from `--other`."""
_BATCH_SIZE: Final = 4
_OTHERS_PER_GENERATED: Final = 5


class HeldOut(NamedTuple):
    pictures: list[Picture]
    classes: np.ndarray
    """NO_CLASS where the folder matches no label."""
    others: list[Picture]


class Outputs(NamedTuple):
    precision: Precision
    logits: Floats
    """[pictures, 10 crops, classes]"""
    peaks: Floats
    """[pictures, 10 crops, channels]"""

    @classmethod
    def of(cls, precision: Precision, outputs: Sequence[Output]) -> "Outputs":
        return cls(
            precision, np.array([each.logits[0] for each in outputs]), np.array([each.peaks for each in outputs])
        )

    def followed_by(self, more: "Outputs") -> "Outputs":
        return Outputs(self.precision, np.vstack([self.logits, more.logits]), np.vstack([self.peaks, more.peaks]))


def evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    count = min(most, len(items))
    return [items[position * len(items) // count] for position in range(count)]


def truly_held_out(dataset: Dataset, checkpoint: Checkpoint, others: Sequence[Picture] = ()) -> HeldOut | None:
    """Without the pictures that the weights were fitted on, which would make the model look surer than it is."""
    sample = evenly_spaced(range(len(dataset.labels)), MOST_PICTURES)
    unseen = [row for row in sample if fingerprint(dataset.pictures[row]) not in checkpoint.trained_on]
    if len(unseen) < len(sample):
        log.warning(
            "Leaving out %d of %d held-out pictures: the model was trained on them",
            len(sample) - len(unseen),
            len(sample),
        )
    matches = match_folders(dataset.labels, checkpoint.labels, checkpoint.wordnet_ids)
    classes = [NO_CLASS if (index := matches[dataset.labels[row]]) is None else index for row in unseen]
    in_a_class = checkpoint.trained_on | {fingerprint(dataset.pictures[row]) for row in unseen}
    true_others = [picture for picture in others if fingerprint(picture) not in in_a_class]
    if len(true_others) < len(others):
        log.warning("Leaving out %d of the other images: they are also in a class", len(others) - len(true_others))
    pictures = [dataset.pictures[row] for row in unseen]
    return HeldOut(pictures, np.array(classes), with_non_photos(true_others)) if unseen else None


def with_non_photos(others: list[Picture]) -> list[Picture]:
    """People also send blank frames, screenshots and drawings, which a folder of other photos rarely has."""
    return others + draw_non_photos(len(others) // _OTHERS_PER_GENERATED)


def run_over(pictures: Sequence[Picture], runner: Runner) -> Outputs:
    batches = [pictures[start : start + _BATCH_SIZE] for start in range(0, len(pictures), _BATCH_SIZE)]
    with ThreadPoolExecutor(cpu_count()) as pool:
        done = pool.map(partial(runner.run, passes=Passes(10)), batches)
        shown = tqdm(done, f"Running in {runner.precision}", len(batches), leave=False, disable=None)
        return Outputs.of(runner.precision, list(chain.from_iterable(shown)))
