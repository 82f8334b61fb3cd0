"""A run's decoded images, and the statistics that are computed from them before training."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Final

import numpy as np

from alexserve.datasets.contents import Contents, Example
from alexserve.datasets.copies import Signature, fingerprint
from alexserve.datasets.decoded import OTHER, Dataset, decode_examples, find_others, read_signatures
from alexserve.datasets.description import describe
from alexserve.datasets.first_split import first_split
from alexserve.datasets.reader import open_data_set
from alexserve.datasets.seen import SeenImages
from alexserve.datasets.splitting import match_classes, split_data_sets
from alexserve.errors import UnusableData
from alexserve.model.training.distributed import DistributedContext

_PIXEL_STRIDE: Final = 8  # a 64th of the pixels is enough for the colour statistics


@dataclass(frozen=True)
class ColourStatistics:
    """The mean and covariance of the training pixels' RGB values, on a scale from 0 to 1."""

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
    """This process's shard of the training images, with any `OTHER` images last."""
    labelled_rows: np.ndarray
    other_rows: np.ndarray
    """Both index `share`. A copy of a labelled image is never "other". The fields below cover all processes."""
    held_out: Dataset
    class_counts: list[int]
    colours: ColourStatistics
    seen: SeenImages
    """What the model will have seen, with what its first weights were trained on."""
    digest: str
    """Changes with any image or label."""

    @property
    def size(self) -> int:
        return sum(self.class_counts)

    def classes_of(self, dataset: Dataset) -> np.ndarray:
        """`OTHER` comes after the last class."""
        index_of = {label: index for index, label in enumerate((*self.labels, OTHER))}
        return np.array([index_of[label] for label in dataset.labels])


def load(
    sources: Sequence[Path], other: Path | None, seed: int, seen: SeenImages, context: DistributedContext, cache: Path
) -> TrainingData:
    """Read, split and decode the data sets. `seen` is what the weights have seen so far."""
    with ExitStack() as stack:
        data_sets: list[Contents] = []
        for source in sources:
            labels = sorted({label for contents in data_sets for _, label in contents.examples})
            data_sets.append(stack.enter_context(open_data_set(source, labels, cache)))
            if context.is_main:
                describe(data_sets[-1])
        others = find_others(other, (example for contents in data_sets for example in contents.examples))
        training, held_out, copies = split_data_sets(data_sets, seed, seen, partial(_shared_signatures, context))
        data = prepare(training, held_out, context, cache, others)
    return replace(data, seen=SeenImages(data.seen.trained_on | seen.trained_on | copies, data.seen.held_out))


def load_first_split(
    folder: Path, other: Path | None, seed: int, seen: SeenImages, context: DistributedContext, cache: Path
) -> TrainingData:
    """For a run that version 0.1 started. It records no hold-out, which is how such a run is known."""
    training, held_out = first_split(folder, seed)
    data = prepare(training, held_out, context, cache, find_others(other, [*training, *held_out]))
    return replace(data, seen=SeenImages(data.seen.trained_on | seen.trained_on))


def _shared_signatures(context: DistributedContext, paths: Sequence[Path]) -> list[Signature | None]:
    shards = context.gather(read_signatures(paths[context.rank :: context.world_size]))
    return [shards[row % context.world_size][row // context.world_size] for row in range(len(paths))]


def prepare(
    training: Sequence[Example],
    held_out: Sequence[Example],
    context: DistributedContext,
    cache: Path | None,
    others: Sequence[Example] = (),
) -> TrainingData:
    """Decode the images into files in `cache`. Each process decodes only its own shard of the training images."""
    match_classes((each.label for each in training), (each.label for each in held_out))  # fail before decoding
    if len(training) < context.world_size:
        raise UnusableData(f"{len(training)} training images are too few for {context.world_size} processes")
    shard_slice = slice(context.rank, None, context.world_size)
    shard = decode_examples([*training[shard_slice], *others[shard_slice]], "training images", cache)
    validation = decode_examples(held_out, "held-out images", cache)

    local_images = [(fingerprint(image), label) for image, label in zip(shard.images, shard.labels, strict=True)]
    all_images = [pair for part in context.gather(local_images) for pair in part]
    if others and not any(label == OTHER for _, label in all_images):
        raise UnusableData("there are no readable images in --other")
    counts = Counter(label for _, label in all_images if label != OTHER)
    label_for = match_classes(counts, validation.labels)
    labels = tuple(sorted(counts))
    trained_on = frozenset(image_hash for image_hash, label in all_images if label != OTHER)
    seen = SeenImages(trained_on, frozenset(map(fingerprint, validation.images)))
    in_a_class = seen.trained_on | seen.held_out
    labelled_rows = np.flatnonzero([label != OTHER for label in shard.labels])
    return TrainingData(
        labels,
        shard,
        labelled_rows,
        np.flatnonzero([image_hash not in in_a_class for image_hash, _ in local_images]),
        Dataset(validation.images, [label_for[label] for label in validation.labels]),
        [counts[label] for label in labels],
        _colour_statistics(shard.images[: len(labelled_rows)], context),
        seen,
        hashlib.sha256(repr(sorted(all_images)).encode()).hexdigest(),
    )


def _colour_statistics(images: np.ndarray, context: DistributedContext) -> ColourStatistics:
    moments = np.zeros((4, 4))
    for image in images:
        pixels = image[::_PIXEL_STRIDE, ::_PIXEL_STRIDE].reshape(-1, 3) / 255
        pixels = np.column_stack([pixels, np.ones(len(pixels))])
        moments += pixels.T @ pixels
    moments = np.sum(context.gather(moments), axis=0)
    moments /= moments[3, 3]
    mean = moments[3, :3]
    return ColourStatistics(mean, moments[:3, :3] - np.outer(mean, mean))
