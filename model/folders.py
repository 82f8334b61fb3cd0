"""Finding pictures on disk, and reading their labels from the folders that they are in."""

import os
import random
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Final, NamedTuple

from alexserve.model.errors import UnusableData
from alexserve.model.formats import HEAD_SIZE, SUFFIXES, format_of

_HELD_OUT_SHARE: Final = 0.15
_SPLIT_NAMES: Final = {"train", "training", "val", "valid", "validation", "test", "testing"}


class Example(NamedTuple):
    path: Path
    label: str


def find_pictures(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every picture at any depth, in order of name. Hidden files and files of other kinds are passed over."""
    if (real := folder.resolve()) in _above:  # a link back up the tree
        return
    for path in _visible_entries(folder):
        if path.is_dir():
            yield from find_pictures(path, _above | {real})
        elif path.suffix.lower() in SUFFIXES or _starts_like_a_picture(path):
            yield path


def _visible_entries(folder: Path) -> Iterator[Path]:
    names = sorted(os.listdir(folder))  # noqa: PTH208 (plain names keep a folder of a million files small)
    return (folder / name for name in names if not name.startswith(".") and name != "__MACOSX")


def _starts_like_a_picture(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return format_of(file.read(HEAD_SIZE)) is not None


def find_examples(folder: Path) -> list[Example]:
    """The pictures of a folder that has one folder for each class."""
    examples = [
        # macOS spells accents in file names another way than keyboards do.
        Example(path, unicodedata.normalize("NFC", os.fsencode(class_folder.name).decode(errors="replace")))
        for class_folder in _visible_entries(folder)
        if class_folder.is_dir()
        for path in find_pictures(class_folder)
    ]
    if not examples:
        raise UnusableData(f"{folder} has no labelled pictures: put each class in a folder of its own inside it")
    names = {example.label for example in examples}
    if {name.lower() for name in names} <= _SPLIT_NAMES:
        raise UnusableData(f"{sorted(names)} in {folder} look like splits, not classes: name them train/ and val/")
    return examples


def find_held_out(data: Path) -> list[Example]:
    return find_examples(data / "val" if (data / "val").is_dir() else data)


def split_for_training(data: Path, seed: int) -> tuple[list[Example], list[Example]]:
    """The pictures to learn from, and the held-out ones: `val/`, or else a share of each class."""
    if not (data / "train").is_dir():
        examples = find_examples(data)
    elif (data / "val").is_dir():
        return find_examples(data / "train"), find_examples(data / "val")
    elif _has_class_folders(data / "train"):
        examples = find_examples(data / "train")
    else:  # "train" is one of the classes
        examples = find_examples(data)

    by_label: dict[str, list[Example]] = {}
    for example in random.Random(seed).sample(examples, len(examples)):
        by_label.setdefault(example.label, []).append(example)
    training, held_out = [], []
    for group in by_label.values():
        count = min(len(group) - 1, max(1, round(_HELD_OUT_SHARE * len(group))))
        held_out += group[:count]
        training += group[count:]
    return sorted(training), sorted(held_out)


def _has_class_folders(folder: Path) -> bool:
    return any(path.is_dir() for path in _visible_entries(folder))
