"""The images that an evaluation runs on, and the files that it leaves out."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from alexserve.datasets.folders import (
    find_files,
    held_out_folder,
    looks_like_an_image,
    match_folders,
    scan_class_folders,
    visible_entries,
)
from alexserve.engine.loading import LoadedModel
from alexserve.errors import InvalidRequest, UnusableData


class LabelledData(NamedTuple):
    folder: Path
    split: str | None
    """The folder inside `folder` that has the classes, if they are not at the top."""
    targets: dict[Path, int]
    unmatched: Counter[str]
    """The image count of each folder whose name matches no label."""
    outside_split: list[Path]
    loose_files: list[Path]
    unsupported_files: list[Path]


class OtherData(NamedTuple):
    """Unlabelled images that belong to none of the classes."""

    folder: Path
    images: list[Path]
    unsupported_files: list[Path]


def find_labelled(data: Path, model: LoadedModel) -> LabelledData:
    root, labels = held_out_folder(data), model.labels
    examples, loose_files, unsupported_files = scan_class_folders(root)
    matches = match_folders((example.label for example in examples), labels, model.wordnet_ids)
    targets = {path: truth for path, name in examples if (truth := matches[name]) is not None}
    if not targets:
        raise UnusableData(f"no class folder in {data} is named after a label of {model.name}, such as {labels[0]!r}")
    unmatched = Counter(name for _, name in examples if matches[name] is None)
    split = None if root == data else root.name
    outside_split = [path for path in visible_entries(data) if path != root] if split else []
    return LabelledData(data, split, targets, unmatched, outside_split, loose_files, unsupported_files)


def find_other(folder: Path, model: LoadedModel) -> OtherData:
    if not model.calibrators:
        raise InvalidRequest(
            f"--other measures novelty, which {model.name} cannot report because it is not calibrated: "
            "`alexserve export --data` calibrates a model"
        )
    other = OtherData(folder, [], [])
    for path in find_files(folder):
        (other.images if looks_like_an_image(path) else other.unsupported_files).append(path)
    if not other.images:
        raise UnusableData(f"found no images in {folder}, the folder given as --other")
    return other
