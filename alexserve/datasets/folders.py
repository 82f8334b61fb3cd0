"""Finding images on disk, and matching the folders that they are in to labels."""

import logging
import os
import random
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from alexserve.errors import UnreadableImage, UnusableData
from alexserve.images.formats.detection import HEAD_SIZE, SUFFIXES, format_of

log = logging.getLogger(__name__)

_HELD_OUT_FRACTION: Final = 0.15
_SPLIT_NAMES: Final = {"train", "training", "val", "valid", "validation", "test", "testing"}


class Example(NamedTuple):
    path: Path
    label: str


class ClassFolders(NamedTuple):
    """The contents of a folder that has one subfolder per class."""

    examples: list[Example]
    loose_files: list[Path]
    """Files that are in no class folder, and so have no label."""
    unsupported_files: list[Path]
    """Files in a class folder that have neither the extension nor the signature of a supported format."""


def find_images(folder: Path) -> Iterator[Path]:
    """Find images recursively, sorted by name. Hidden files and other file types are skipped."""
    return (path for path in find_files(folder) if looks_like_an_image(path) and _is_safe_to_open(path))


def find_files(folder: Path, _ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Find all non-hidden files recursively, sorted by name. Check each with `file_or_error` before opening it."""
    if (real := folder.resolve()) in _ancestors:  # a link back up the tree
        return
    for path in visible_entries(folder):
        if path.is_dir():
            yield from find_files(path, _ancestors | {real})
        else:
            yield path


def visible_entries(folder: Path) -> Iterator[Path]:
    names = sorted(os.listdir(folder))  # noqa: PTH208 (for a million files, strings take far less memory)
    return (folder / name for name in names if not name.startswith(".") and name != "__MACOSX")


def looks_like_an_image(path: Path) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return True
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return format_of(file.read(HEAD_SIZE)) is not None


def file_or_error(path: Path) -> Path | UnreadableImage:
    """Refuse anything but a regular file, since opening a pipe or a device can block forever."""
    if path.is_file():
        return path
    if path.exists():
        return UnreadableImage("this is a pipe, a socket or a device, not a regular file")
    if path.is_symlink():
        return UnreadableImage(f"this is a broken link to {str(path.readlink())!r}")
    return path  # it was just deleted, which the decoder will report


def _is_safe_to_open(path: Path) -> bool:
    if isinstance(error := file_or_error(path), UnreadableImage):
        log.warning("Skipping %s: %s", path, error)
        return False
    return True


def scan_class_folders(folder: Path) -> ClassFolders:
    found = ClassFolders([], [], [])
    for entry in visible_entries(folder):
        if not entry.is_dir():
            found.loose_files.append(entry)
            continue
        # macOS stores accents in file names decomposed (NFD), while typed labels are composed.
        label = unicodedata.normalize("NFC", os.fsencode(entry.name).decode(errors="replace"))
        for path in find_files(entry, frozenset({folder.resolve()})):
            if looks_like_an_image(path):
                found.examples.append(Example(path, label))
            else:
                found.unsupported_files.append(path)
    if not found.examples:
        raise UnusableData(f"{folder} has no labelled images: put each class in a folder of its own inside it")
    names = {example.label for example in found.examples}
    if {name.lower() for name in names} <= _SPLIT_NAMES:
        raise UnusableData(f"{sorted(names)} in {folder} look like splits, not classes: name them train/ and val/")
    return found


def find_examples(folder: Path) -> list[Example]:
    """The images of a folder that has one folder for each class."""
    found = scan_class_folders(folder)
    for path in found.loose_files:
        _is_safe_to_open(path)  # warns about a broken link, which may have been a whole class
    if not (examples := [example for example in found.examples if _is_safe_to_open(example.path)]):
        raise UnusableData(f"none of the images in {folder} could be read")
    return examples


def held_out_folder(data: Path) -> Path:
    return data / "val" if (data / "val").is_dir() else data


def find_held_out(data: Path) -> list[Example]:
    return find_examples(held_out_folder(data))


def split_for_training(data: Path, seed: int) -> tuple[list[Example], list[Example]]:
    """Return the training and held-out examples. Without a `val/`, a fraction of each class is held out."""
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
        count = min(len(group) - 1, max(1, round(_HELD_OUT_FRACTION * len(group))))
        held_out += group[:count]
        training += group[count:]
    return sorted(training), sorted(held_out)


def _has_class_folders(folder: Path) -> bool:
    return any(path.is_dir() for path in visible_entries(folder))


def match_folders(
    names: Iterable[str], labels: Sequence[str], wordnet_ids: Sequence[str] = ()
) -> dict[str, int | None]:
    """Map folder names to class indices: by exact match, or else ignoring case and separators if that is unambiguous.

    Names that match no label are logged, and map to None.
    """
    exact = {name: index for spellings in (wordnet_ids, labels) for index, name in enumerate(spellings)}
    loose: dict[str, int | None] = {}
    for index, label in enumerate(labels):
        loose[_normalised_name(label)] = None if _normalised_name(label) in loose else index
    matches = {name: exact.get(name, loose.get(_normalised_name(name))) for name in sorted(set(names))}
    if unmatched := [name for name, index in matches.items() if index is None]:
        log.warning("These class folders match none of the model's labels: %s", ", ".join(unmatched))
    return matches


def _normalised_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()
