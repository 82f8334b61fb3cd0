"""The pictures of a run, and what is measured of them before it starts."""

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

from alexserve.model.dataset import OTHER, Dataset, decode_examples, fingerprint
from alexserve.model.errors import UnusableData
from alexserve.model.folders import Example
from alexserve.model.labels import match_folders
from alexserve.training.team import Team

_PIXEL_STRIDE: Final = 8  # a 64th of the pixels tell the colours as well as all of them


@dataclass(frozen=True)
class Colours:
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
    colours: Colours
    fingerprints: frozenset[int]
    digest: str
    """Changes with any picture or label."""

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
    team: Team,
    cache: Path | None,
    others: Sequence[Example] = (),
) -> TrainingData:
    """Each process decodes only its own share of the training images, into a file in `cache`."""
    _labels((each.label for each in training), (each.label for each in held_out))  # before the long wait, too
    if len(training) < team.size:
        raise UnusableData(f"{len(training)} training pictures are too few for {team.size} processes")
    own_part = slice(team.rank, None, team.size)
    share = decode_examples([*training[own_part], *others[own_part]], "training pictures", cache)
    unseen = decode_examples(held_out, "held-out pictures", cache)

    own = [(fingerprint(picture), label) for picture, label in zip(share.pictures, share.labels, strict=True)]
    everyones = [pair for part in team.gather(own) for pair in part]
    if others and not any(label == OTHER for _, label in everyones):
        raise UnusableData("there are no readable images in --other")
    counts = Counter(label for _, label in everyones if label != OTHER)
    spelling = _labels(counts, unseen.labels)
    labels = tuple(sorted(counts))
    fingerprints = frozenset(mark for mark, label in everyones if label != OTHER)
    in_a_class = fingerprints | set(map(fingerprint, unseen.pictures)) if others else fingerprints
    labelled_rows = np.flatnonzero([label != OTHER for label in share.labels])
    return TrainingData(
        labels,
        share,
        labelled_rows,
        np.flatnonzero([mark not in in_a_class for mark, _ in own]),  # a copy of a labelled image is not "other"
        Dataset(unseen.pictures, [spelling[label] for label in unseen.labels]),
        [counts[label] for label in labels],
        _colours(share.pictures[: len(labelled_rows)], team),
        fingerprints,
        hashlib.sha256(repr(sorted(everyones)).encode()).hexdigest(),
    )


def _colours(pictures: np.ndarray, team: Team) -> Colours:
    moments = np.zeros((4, 4))
    for picture in pictures:
        pixels = picture[::_PIXEL_STRIDE, ::_PIXEL_STRIDE].reshape(-1, 3) / 255
        pixels = np.column_stack([pixels, np.ones(len(pixels))])
        moments += pixels.T @ pixels
    moments = np.sum(team.gather(moments), axis=0)
    moments /= moments[3, 3]
    mean = moments[3, :3]
    return Colours(mean, moments[:3, :3] - np.outer(mean, mean))


def _labels(training: Iterable[str], held_out: Iterable[str]) -> dict[str, str]:
    """The training label that each held-out one means."""
    labels = sorted(set(training))
    if len(labels) < 2:
        raise UnusableData(f"training needs two classes or more, and found only {labels[0]!r}")
    matches = match_folders(held_out, labels)
    if unknown := [name for name, index in matches.items() if index is None]:
        raise UnusableData(f"these classes have held-out pictures, but no readable ones to train on: {unknown}")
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
