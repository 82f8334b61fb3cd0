"""Telling which folders are splits, which are classes, and which only wrap the others."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Final

from alexserve.datasets.columns import has_labels
from alexserve.datasets.folders import Walker, has_images, leads_up, subfolders
from alexserve.datasets.names import (
    folder_label,
    is_plain_split_name,
    means_unlabelled,
    normalised,
    split_kind,
    suggests_extras,
    suggests_no_labels,
)
from alexserve.datasets.tables import is_table
from alexserve.errors import UnusableData

_MAX_WRAPPERS: Final = 16  # two links can lead to each other


class Roles:
    """For the folders under `root`. Labels that are already known tell a lone class folder from a wrapper."""

    def __init__(self, source: Path, root: Path, labels: Iterable[str]) -> None:
        self._source, self._root, self._labels = source, root, set(map(normalised, labels))

    def is_class(self, folder: Path) -> bool:
        """Whether it is named after a known label."""
        return normalised(folder_label(folder)) in self._labels

    def learn_classes_of(self, splits: Iterable[Path]) -> None:
        """What is a class in one split is one in the others, even where it is alone."""
        for classes in [self.inside(split) for split in splits]:
            if len(classes) > 1:
                self._labels.update(normalised(folder_label(each)) for each in classes)

    def inside(self, folder: Path) -> list[Path]:
        """Its subfolders that have images, below any wrappers."""
        return image_folders(self.wrappers(folder)[-1])

    def wrappers(self, folder: Path) -> list[Path]:
        """The way down through folders that only hold another, as in `seg_train/seg_train/` or most archives."""
        folders = [folder]
        for _ in range(_MAX_WRAPPERS):
            if len(inside := image_folders(folders[-1])) != 1 or not self._wraps(folders[-1], inside[0]):
                break
            folders += inside
        return folders

    def _wraps(self, outer: Path, inner: Path) -> bool:
        if (kind := split_kind(inner.name)) and kind == split_kind(outer.name) and outer != self._root:
            return True
        if self.is_class(inner) or is_plain_split_name(inner.name):
            return False
        return bool(tables_in(inner) or (image_folders(inner) and not any(map(has_labels, tables_in(outer)))))

    def splits_in(self, folder: Path) -> list[Path]:
        """Empty if its subfolders are classes, as `train`, `test_tube` and `train_station` can be."""
        folders = image_folders(folder)
        named = [each for each in folders if split_kind(each.name)]
        rest = [each for each in folders if each not in named and not suggests_no_labels(each.name)]
        labelled = [each for each in named if self.inside(each) or tables_in(self.wrappers(each)[-1])]
        plain = [each for each in labelled if is_plain_split_name(each.name)]
        # Two kinds of split side by side are no coincidence, unless they are two names among many classes.
        two_plain_names = len(_kinds(each for each in named if is_plain_split_name(each.name))) > 1
        two_longer_names = len(_kinds(labelled)) > 1 and len(rest) <= len(labelled)
        surely_validation = "val" in _kinds(each for each in plain if each.name.lower() != "valid")  # or `invalid`
        if (plain and two_plain_names) or two_longer_names or surely_validation:
            return named
        if not rest and (plain or len(labelled) == 1):
            return named
        if unclear := [each for each in plain if len(image_folders(each)) > 1 and not self.is_class(each)]:
            raise UnusableData(
                f"{unclear[0].name} in {self._source} could be a split, or a class like {rest[0].name}. "
                "If it is a split, give that folder itself. If it is a class, move its images out of their subfolders"
            )
        return []

    def data_set_among(self, folders: Sequence[Path]) -> Path | None:
        """One that has a split with class folders, or that has subfolders and only extras beside it."""
        for folder in folders:
            if any(is_plain_split_name(each.name) and len(self.inside(each)) > 1 for each in self.inside(folder)):
                return folder
        main = [each for each in folders if not suggests_extras(each.name)]
        return main[0] if len(main) == 1 < len(folders) and len(self.inside(main[0])) > 1 else None

    def repeats(self, folder: Path, classes: Sequence[Path]) -> bool:
        """Whether this one of `classes` holds all the others once more, as `flowers/flowers/` does."""
        inside = {each.name for each in self.inside(folder)}
        return len(inside) > 1 and inside == {each.name for each in classes if each != folder}


def are_only_splits(folders: Sequence[Path]) -> bool:
    return len(_kinds(folders)) > 1 and all(split_kind(each.name) or suggests_no_labels(each.name) for each in folders)


def _kinds(folders: Iterable[Path]) -> set[str]:
    return {kind for folder in folders if (kind := split_kind(folder.name))}


def image_folders(folder: Path) -> list[Path]:
    """The subfolders that have images, at any depth."""
    candidates = (each for each in subfolders(folder) if not means_unlabelled(each.name) and not leads_up(each))
    return list(filter(has_images, candidates))


def tables_in(folder: Path) -> list[Path]:
    """Kaggle's `sample_submission.csv` has made-up labels."""
    return [path for path in Walker().entries(folder) if is_table(path) and "submission" not in path.name.lower()]
