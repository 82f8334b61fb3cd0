"""Running a network over the pictures that an export is checked and calibrated on."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Final, NamedTuple, TypeVar, get_args

import numpy as np
from loky import cpu_count
from tqdm import tqdm

from alexserve.engine.graph import Floats
from alexserve.engine.masks import Passes
from alexserve.engine.runner import Output, Runner
from alexserve.engine.trust import embedding
from alexserve.export.drawings import draw_non_photos
from alexserve.model.checkpoint import Checkpoint
from alexserve.model.dataset import Dataset, fingerprint
from alexserve.model.geometry import Picture
from alexserve.model.labels import match_folders
from alexserve.model.options import CropCount, Precision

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
    embeddings: dict[CropCount, Floats]

    @classmethod
    def of(cls, precision: Precision, outputs: Sequence[Output]) -> "Outputs":
        embeddings = {n: np.array([embedding(each.peaks[:n]) for each in outputs]) for n in get_args(CropCount)}
        return cls(precision, np.array([each.logits[0] for each in outputs]), embeddings)

    def followed_by(self, more: "Outputs") -> "Outputs":
        embeddings = {n: np.concatenate([own, more.embeddings[n]]) for n, own in self.embeddings.items()}
        return Outputs(self.precision, np.concatenate([self.logits, more.logits]), embeddings)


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
    true_others += draw_non_photos(len(true_others) // _OTHERS_PER_GENERATED)
    return HeldOut([dataset.pictures[row] for row in unseen], np.array(classes), true_others) if unseen else None


def run_over(pictures: Sequence[Picture], runner: Runner) -> Outputs:
    batches = [pictures[start : start + _BATCH_SIZE] for start in range(0, len(pictures), _BATCH_SIZE)]
    with ThreadPoolExecutor(cpu_count()) as pool:
        done = pool.map(partial(runner.run, passes=Passes(10)), batches)
        shown = tqdm(done, f"Running in {runner.precision}", len(batches), leave=False, disable=None)
        return Outputs.of(runner.precision, list(chain.from_iterable(shown)))
