"""Datasets that are decoded once, into a memory-mapped file."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Final, TypeVar

import numpy as np
from loky import cpu_count
from numpy.typing import NDArray
from tqdm import tqdm

from alexserve.datasets.contents import Example
from alexserve.datasets.copies import Signature, signature
from alexserve.datasets.folders import file_or_error, find_images
from alexserve.errors import AlexserveError, UnusableData
from alexserve.images.decoding import Decoder
from alexserve.images.preprocessing import ALEXNET_PREPROCESSING, Pixels, Preprocessing

log = logging.getLogger(__name__)
T = TypeVar("T")

OTHER: Final = ""
"""The label of an image from `--other`, which is in none of the classes. No folder can have this name."""

_READ_AHEAD: Final = 512


@dataclass(frozen=True)
class Dataset:
    images: NDArray[np.uint8]
    """[N, side, side, 3], mapped from a temporary file so that they need not fit in memory."""
    labels: list[str]


def find_others(folder: Path | None, labelled: Iterable[Example]) -> list[Example]:
    """The images under `--other`, at any depth."""
    if folder is None:
        return []
    if not (others := [Example(path, OTHER) for path in find_images(folder)]):
        raise UnusableData(f"found no images in {folder}")
    paths = {example.path.resolve() for example in others}
    if shared := next((example for example in labelled if example.path.resolve() in paths), None):
        raise UnusableData(
            f"{shared.path} is both in the class {shared.label!r} and in --other: keep the two folders apart"
        )
    return others


def decode_examples(
    examples: Sequence[Example],
    description: str,
    cache: Path | None = None,
    preprocessing: Preprocessing = ALEXNET_PREPROCESSING,
) -> Dataset:
    """Decode in parallel. Unreadable files are logged and skipped."""
    labels = []

    def readable() -> Iterator[Pixels]:
        decoded = _decode_each(
            [path for path, _ in examples], lambda image: image, f"Reading {description}", preprocessing
        )
        for example, image in zip(examples, decoded, strict=True):
            if image is not None:
                labels.append(example.label)
                yield image

    if (images := stack_on_disk(readable(), cache)) is None:
        raise UnusableData(f"there are no readable {description}")
    return Dataset(images, labels)


def read_signatures(paths: Sequence[Path]) -> list[Signature | None]:
    """None for an unreadable file, which is logged."""
    return list(_decode_each(paths, signature, "Looking for copies"))


def _decode_each(
    paths: Sequence[Path],
    convert: Callable[[Pixels], T],
    description: str,
    preprocessing: Preprocessing = ALEXNET_PREPROCESSING,
) -> Iterator[T | None]:
    decoder = Decoder()

    def decode(path: Path) -> T | None:
        try:
            if isinstance(file := file_or_error(path), AlexserveError):
                raise file
            return convert(decoder.decode(file, preprocessing).pixels)
        except AlexserveError as error:
            log.warning("Skipping %s: %s", path, error)
            return None

    chunks = (paths[start : start + _READ_AHEAD] for start in range(0, len(paths), _READ_AHEAD))
    with ThreadPoolExecutor(cpu_count()) as pool:
        decoded = chain.from_iterable(pool.map(decode, chunk) for chunk in chunks)
        yield from tqdm(decoded, description, len(paths), leave=False, disable=None)


def stack_on_disk(rows: Iterable[np.ndarray], folder: Path | None) -> np.ndarray | None:
    """Stack rows in a memory-mapped file, which is anonymous so that a kill cannot leave it behind. None if empty."""
    row = None
    with TemporaryFile(dir=folder) as file:
        for row in rows:
            file.write(row.tobytes())
        file.flush()
        return None if row is None else np.memmap(file, row.dtype, "r+").reshape(-1, *row.shape)
