"""Recognising copies of an image: exact ones by a hash of the pixels, and resized or re-saved ones by their look."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np
from PIL import Image

from alexserve.images.preprocessing import Pixels

_SIDE: Final = 64
_FREQUENCIES: Final = 16
_COSINES: Final = np.sqrt(2 / _SIDE) * np.cos(
    np.pi / _SIDE * np.outer(np.arange(1, _FREQUENCIES + 1), np.arange(_SIDE) + 0.5)
)
_HASH_BYTES: Final = _FREQUENCIES**2 // 8
_MIN_DETAIL: Final = 1.0  # below this median coefficient, rounding decides the bits
_MAX_BITS_APART: Final = 24
_MAX_LEVELS_APART: Final = 4
_NEIGHBOURS: Final = 4


class Signature(NamedTuple):
    fingerprint: int
    look: bytes | None
    """The signs of the lowest 16 x 16 cosine frequencies, then the mean colour. None for an image with no detail."""


def fingerprint(image: Pixels) -> int:
    """A 64-bit hash of the pixels, which identifies exact copies under any file name."""
    return int.from_bytes(hashlib.sha256(image.data).digest()[:8], signed=True)


def signature(image: Pixels) -> Signature:
    small = Image.fromarray(image).reduce(len(image) // _SIDE)
    coefficients = _COSINES @ np.asarray(small.convert("L")) @ _COSINES.T
    look = np.packbits(coefficients > 0).tobytes() + small.reduce(_SIDE).tobytes()
    return Signature(fingerprint(image), look if np.median(abs(coefficients)) >= _MIN_DETAIL else None)


def group_copies(signatures: Sequence[Signature], labels: Sequence[str]) -> list[int]:
    """Give copies the same number. Exact copies may have any labels, and others must have the same one."""
    first: dict[int, int] = {}
    exact = np.array([first.setdefault(each.fingerprint, row) for row, each in enumerate(signatures)], int)
    groups = _connected(
        len(exact), _similar_pairs([(row, signatures[row].look, labels[row]) for row in first.values()])
    )
    # Where most of a class looks alike, as under a fixed camera, the look says nothing about copying.
    class_sizes, group_sizes = Counter(labels[row] for row in first.values()), np.bincount(groups)
    return [int(row if 2 * group_sizes[groups[row]] > class_sizes[labels[row]] else groups[row]) for row in exact]


def _similar_pairs(images: Sequence[tuple[int, bytes | None, str]]) -> np.ndarray:
    """Sort by each part of the hash in turn and compare neighbours, as comparing all pairs would take too long."""
    detailed = [(row, look, label) for row, look, label in images if look]
    rows = np.array([row for row, _, _ in detailed], int)
    looks = np.frombuffer(b"".join(look for _, look, _ in detailed), np.uint8).reshape(-1, _HASH_BYTES + 3)
    parts, colours = looks[:, :_HASH_BYTES].copy().view(np.uint16), looks[:, _HASH_BYTES:].astype(int)
    index_of: dict[str, int] = {}
    classes = np.array([index_of.setdefault(label, len(index_of)) for _, _, label in detailed], int)
    pairs = []
    for part in range(parts.shape[1]):
        order = np.lexsort((parts[:, part - 1], parts[:, part], classes))
        for step in range(1, _NEIGHBOURS + 1):
            a, b = order[:-step], order[step:]
            close = np.bitwise_count(parts[a] ^ parts[b]).sum(1) <= _MAX_BITS_APART
            a, b = a[close], b[close]
            alike = (classes[a] == classes[b]) & (abs(colours[a] - colours[b]) <= _MAX_LEVELS_APART).all(1)
            pairs.append(rows[np.stack([a[alike], b[alike]])])
    return np.hstack(pairs)


def _connected(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each of `count` items, the lowest item that the [2, N] `pairs` link it to."""
    groups = np.arange(count)
    while (groups[pairs[0]] != groups[pairs[1]]).any():
        np.minimum.at(groups, groups[pairs].ravel(), groups[pairs[::-1]].ravel())
        groups = groups[groups]
    return groups
