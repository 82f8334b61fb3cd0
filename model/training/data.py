"""The images of a run, and what is measured of them before it starts."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Final

import numpy as np
import torch
from torch import Tensor

from alexserve.datasets.decoded import OTHER, Dataset, decode_examples, fingerprint
from alexserve.datasets.folders import Example, match_folders
from alexserve.errors import UnusableData
from alexserve.model.training.distributed import DistributedContext

_PIXEL_STRIDE: Final = 8  # a 64th of the pixels tell the colours as well as all of them


@dataclass(frozen=True)
class ColourStatistics:
    """Of the training pixels, on a scale from 0 to 1."""

    mean: np.ndarray
    covariance: np.ndarray

    @property
    def components(self) -> np.ndarray:
        """A row for each eigenvector, times its eigenvalue."""
        values, vectors = np.linalg.eigh(self.covariance)
        rows: np.ndarray = (vectors * values).T
        return rows


@dataclass(frozen=True)
class TrainingData:
    labels: tuple[str, ...]
    share: Dataset
    """This process's part of the training images, any `OTHER` ones last."""
    labelled_rows: np.ndarray
    other_rows: np.ndarray
    """Both are rows of `share`. The fields below are about all processes' images."""
    held_out: Dataset
    class_counts: list[int]
    colours: ColourStatistics
    fingerprints: frozenset[int]
    digest: str
    """Changes with any image or label."""

    @property
    def size(self) -> int:
        return sum(self.class_counts)

    def classes_of(self, dataset: Dataset) -> np.ndarray:
        """`OTHER` comes after the last class."""
        index_of = {label: index for index, label in enumerate((*self.labels, OTHER))}
        return np.array([index_of[label] for label in dataset.labels])


def prepare(
    training: Sequence[Example],
    held_out: Sequence[Example],
    context: DistributedContext,
    cache: Path | None,
    others: Sequence[Example] = (),
) -> TrainingData:
    """Each process decodes only its own share of the training images, into a file in `cache`."""
    _labels((each.label for each in training), (each.label for each in held_out))  # before the long wait, too
    if len(training) < context.world_size:
        raise UnusableData(f"{len(training)} training images are too few for {context.world_size} processes")
    own_part = slice(context.rank, None, context.world_size)
    share = decode_examples([*training[own_part], *others[own_part]], "training images", cache)
    unseen = decode_examples(held_out, "held-out images", cache)

    own = [(fingerprint(image), label) for image, label in zip(share.images, share.labels, strict=True)]
    everyones = [pair for part in context.gather(own) for pair in part]
    if others and not any(label == OTHER for _, label in everyones):
        raise UnusableData("there are no readable images in --other")
    counts = Counter(label for _, label in everyones if label != OTHER)
    spelling = _labels(counts, unseen.labels)
    labels = tuple(sorted(counts))
    fingerprints = frozenset(mark for mark, label in everyones if label != OTHER)
    in_a_class = fingerprints | set(map(fingerprint, unseen.images)) if others else fingerprints
    labelled_rows = np.flatnonzero([label != OTHER for label in share.labels])
    return TrainingData(
        labels,
        share,
        labelled_rows,
        np.flatnonzero([mark not in in_a_class for mark, _ in own]),  # a copy of a labelled image is not "other"
        Dataset(unseen.images, [spelling[label] for label in unseen.labels]),
        [counts[label] for label in labels],
        _colours(share.images[: len(labelled_rows)], context),
        fingerprints,
        hashlib.sha256(repr(sorted(everyones)).encode()).hexdigest(),
    )


def _colours(images: np.ndarray, context: DistributedContext) -> ColourStatistics:
    moments = np.zeros((4, 4))
    for image in images:
        pixels = image[::_PIXEL_STRIDE, ::_PIXEL_STRIDE].reshape(-1, 3) / 255
        pixels = np.column_stack([pixels, np.ones(len(pixels))])
        moments += pixels.T @ pixels
    moments = np.sum(context.gather(moments), axis=0)
    moments /= moments[3, 3]
    mean = moments[3, :3]
    return ColourStatistics(mean, moments[:3, :3] - np.outer(mean, mean))


def _labels(training: Iterable[str], held_out: Iterable[str]) -> dict[str, str]:
    """The training label that each held-out one means."""
    labels = sorted(set(training))
    if len(labels) < 2:
        raise UnusableData(f"training needs two classes or more, and found only {labels[0]!r}")
    matches = match_folders(held_out, labels)
    if unknown := [name for name, index in matches.items() if index is None]:
        raise UnusableData(f"these classes have held-out images, but no readable ones to train on: {unknown}")
    return {name: labels[index] for name, index in matches.items() if index is not None}


def batches(arrays: Sequence[np.ndarray], picks: Sequence[np.ndarray], device: torch.device) -> Iterator[list[Tensor]]:
    """These rows of each array. The next batch is read meanwhile, as it may be on disk."""

    on_gpu = device.type == "cuda"

    def read(rows: np.ndarray) -> list[Tensor]:
        tensors = [torch.from_numpy(array[rows]) for array in arrays]
        return [tensor.pin_memory() for tensor in tensors] if on_gpu else tensors

    with ThreadPoolExecutor(1, initializer=partial(torch.cuda.set_device, device) if on_gpu else None) as reader:
        upcoming = [reader.submit(read, rows) for rows in picks[:1]]
        for position in range(1, len(picks) + 1):
            upcoming += [reader.submit(read, rows) for rows in picks[position : position + 1]]
            yield [tensor.to(device, non_blocking=True) for tensor in upcoming.pop(0).result()]
