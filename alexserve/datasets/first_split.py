"""The split that version 0.1 made. A run that it started must go on with the very same images, faults included."""

import os
import random
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from alexserve.datasets.contents import Example
from alexserve.datasets.folders import looks_like_an_image
from alexserve.datasets.splitting import held_out_count


def first_split(data: Path, seed: int) -> tuple[list[Example], list[Example]]:
    """The training and held-out examples."""
    train = data / "train"
    if train.is_dir() and (data / "val").is_dir():
        return _examples(train), _examples(data / "val")
    examples = _examples(train if train.is_dir() and any(path.is_dir() for path in _entries(train)) else data)
    by_label: dict[str, list[Example]] = {}
    for example in random.Random(seed).sample(examples, len(examples)):
        by_label.setdefault(example.label, []).append(example)
    held_out = {example for group in by_label.values() for example in group[: held_out_count(len(group))]}
    return sorted(set(examples) - held_out), sorted(held_out)


def _examples(folder: Path) -> list[Example]:
    return [
        Example(path, unicodedata.normalize("NFC", os.fsencode(class_folder.name).decode(errors="replace")))
        for class_folder in _entries(folder)
        if class_folder.is_dir()
        for path in _images(class_folder, frozenset())
    ]


def _images(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    for path in () if folder.resolve() in ancestors else _entries(folder):
        if path.is_dir():
            yield from _images(path, ancestors | {folder.resolve()})
        elif looks_like_an_image(path):
            yield path


def _entries(folder: Path) -> list[Path]:
    visible = (path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX")
    return sorted(visible, key=lambda path: path.name)
