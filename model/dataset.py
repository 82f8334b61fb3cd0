"""Labelled pictures, decoded once."""

import hashlib
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from tempfile import TemporaryFile

import numpy as np
from loky import cpu_count
from numpy.typing import NDArray
from tqdm import tqdm

from alexserve.model.decoding import Decoder
from alexserve.model.errors import AlexserveError, UnusableData
from alexserve.model.folders import Example
from alexserve.model.geometry import PICTURE_SIZE, Picture

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    pictures: NDArray[np.uint8]
    """[N, 256, 256, 3], mapped from a temporary file so that they need not fit in memory."""
    labels: list[str]


def fingerprint(picture: Picture) -> int:
    """The same for every copy of a file, whatever its name."""
    return int.from_bytes(hashlib.sha256(picture.data).digest()[:8], signed=True)


def decode_examples(examples: Sequence[Example], description: str) -> Dataset:
    """Unreadable files are named and left out."""
    decoder = Decoder()

    def decode(example: Example) -> bytes | None:
        try:
            return decoder.decode(example.path).tobytes()
        except AlexserveError as error:
            log.warning("Skipping %s: %s", example.path, error)
            return None

    labels = []
    with TemporaryFile() as file, ThreadPoolExecutor(cpu_count()) as pool:
        decoded = tqdm(pool.map(decode, examples), f"Reading {description}", len(examples), leave=False, disable=None)
        for example, pixels in zip(examples, decoded, strict=True):
            if pixels:
                file.write(pixels)
                labels.append(example.label)
        if not labels:
            raise UnusableData(f"there are no readable {description}")
        file.flush()
        return Dataset(np.memmap(file, np.uint8, "r+", shape=(len(labels), PICTURE_SIZE, PICTURE_SIZE, 3)), labels)
