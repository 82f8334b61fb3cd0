"""Running a network over the images that an export is checked and calibrated on."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Final, NamedTuple, TypeVar

import numpy as np
from loky import cpu_count
from tqdm import tqdm

from alexserve.datasets.copies import fingerprint
from alexserve.datasets.decoded import Dataset
from alexserve.datasets.names import match_folders
from alexserve.engine.backends.interface import Backend, Floats, ModelOutput, Passes
from alexserve.export.exportable import Exportable
from alexserve.export.synthetic_images import synthetic_non_photos
from alexserve.images.preprocessing import Pixels
from alexserve.options import CropCount, Precision

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_IMAGES: Final = 1000
NO_CLASS: Final = -1
OTHER_CLASS: Final = -2
"""For an image from `--other`."""
_BATCH_SIZE: Final = 4
_OTHERS_PER_GENERATED: Final = 5


class HeldOut(NamedTuple):
    images: list[Pixels]
    classes: np.ndarray
    """NO_CLASS where the folder matches no label."""
    others: list[Pixels]


class DatasetOutputs(NamedTuple):
    precision: Precision
    logits: Floats
    """[images, 10 crops, classes]"""
    pooled_features: Floats
    """[images, 10 crops, channels]"""

    @classmethod
    def of(cls, precision: Precision, outputs: Sequence[ModelOutput]) -> "DatasetOutputs":
        logits = np.array([each.logits[0] for each in outputs])
        return cls(precision, logits, np.array([each.pooled_features for each in outputs]))

    def concatenate(self, more: "DatasetOutputs") -> "DatasetOutputs":
        logits = np.vstack([self.logits, more.logits])
        return DatasetOutputs(self.precision, logits, np.vstack([self.pooled_features, more.pooled_features]))


def evenly_spaced(items: Sequence[T], limit: int) -> list[T]:
    count = min(limit, len(items))
    return [items[position * len(items) // count] for position in range(count)]


def without_training_images(dataset: Dataset, model: Exportable, others: Sequence[Pixels] = ()) -> HeldOut | None:
    """Drop the images that the model was trained on, which would make the calibration overconfident."""
    sample = evenly_spaced(range(len(dataset.labels)), MAX_IMAGES)
    unseen = [row for row in sample if fingerprint(dataset.images[row]) not in model.seen.trained_on]
    if seen := len(sample) - len(unseen):
        log.warning("Leaving out %d of %d held-out images: the model was trained on them", seen, len(sample))
    matches = match_folders(dataset.labels, *model.labels)
    classes = [NO_CLASS if (index := matches[dataset.labels[row]]) is None else index for row in unseen]
    in_a_class = model.seen.trained_on | {fingerprint(dataset.images[row]) for row in unseen}
    true_others = [image for image in others if fingerprint(image) not in in_a_class]
    if len(true_others) < len(others):
        log.warning("Leaving out %d of the other images: they are also in a class", len(others) - len(true_others))
    images = [dataset.images[row] for row in unseen]
    return HeldOut(images, np.array(classes), with_non_photos(true_others)) if unseen else None


def with_non_photos(others: list[Pixels]) -> list[Pixels]:
    """Add synthetic blank frames, screenshots and drawings. Users send these, but `--other` rarely has any."""
    return others + synthetic_non_photos(len(others) // _OTHERS_PER_GENERATED, len(others[0])) if others else []


def run_dataset(images: Sequence[Pixels], backend: Backend, crops: CropCount = 10) -> DatasetOutputs:
    batches = [images[start : start + _BATCH_SIZE] for start in range(0, len(images), _BATCH_SIZE)]
    with ThreadPoolExecutor(cpu_count()) as pool:
        done = pool.map(partial(backend.run, passes=Passes(crops)), batches)
        progress = tqdm(done, f"Running in {backend.precision}", len(batches), leave=False, disable=None)
        return DatasetOutputs.of(backend.precision, list(chain.from_iterable(progress)))
