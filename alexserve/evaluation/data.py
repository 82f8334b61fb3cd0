"""The images that an evaluation runs on, and the files that it leaves out."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from alexserve.datasets.contents import Contents
from alexserve.datasets.folders import find_files, looks_like_an_image
from alexserve.datasets.names import match_folders
from alexserve.engine.loading import LoadedModel
from alexserve.errors import InvalidRequest, UnusableData
from alexserve.manifest import Manifest


class LabelledData(NamedTuple):
    contents: Contents
    """It has one split."""
    targets: dict[Path, int]
    unmatched: Counter[str]
    """The image count of each class whose name matches no label."""


class OtherData(NamedTuple):
    """Unlabelled images that belong to none of the classes."""

    folder: Path
    images: list[Path]
    unsupported_files: list[Path]


def match_to_model(contents: Contents, name: str, manifest: Manifest) -> LabelledData:
    examples, labels = contents.examples, manifest.labels
    matches = match_folders((label for _, label in examples), labels, manifest.wordnet_ids)
    targets = {path: truth for path, label in examples if (truth := matches[label]) is not None}
    if not targets:
        raise UnusableData(f"no class in {contents.source} is named after a label of {name}, such as {labels[0]!r}")
    return LabelledData(contents, targets, Counter(label for _, label in examples if matches[label] is None))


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
