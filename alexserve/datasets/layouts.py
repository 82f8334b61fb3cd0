"""Working out which of a folder's subfolders are splits, which are classes, and which only wrap the others."""

import logging
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Final, NamedTuple

from alexserve.console import path_text
from alexserve.datasets.columns import NoLabels, has_labels
from alexserve.datasets.contents import UNSPLIT, Contents, Example, Reason
from alexserve.datasets.description import listed
from alexserve.datasets.folders import Walker, has_images, leads_up, looks_like_an_image, subfolders
from alexserve.datasets.names import (
    folder_label,
    is_plain_split_name,
    match_names,
    means_unlabelled,
    split_kind,
    suggests_any_images,
    suggests_no_labels,
)
from alexserve.datasets.tables import is_table, read_table
from alexserve.errors import UnusableData

log = logging.getLogger(__name__)

_MAX_WRAPPERS: Final = 16  # two links can lead to each other
_NO_CLASS: Final = {"images", "imgs", "unknown"}  # alone in a split, for tools that need some class folder


def read_folder(contents: Contents, labels: Sequence[str] = ()) -> None:
    """Fill `contents` from its root. A model's `labels` tell a lone class folder from a wrapper."""
    _Layout(contents, labels).read()


class _ClassFolder(NamedTuple):
    split: str
    folder: Path
    """Its name is the label."""
    images: Path
    """The same folder, or a split inside it."""


class _Layout:
    def __init__(self, contents: Contents, labels: Sequence[str]) -> None:
        self._contents, self._labels, self._walker = contents, list(labels), Walker()
        self._class_folders: list[_ClassFolder] = []

    def read(self) -> None:
        top = self._unwrap(self._contents.root)
        if splits := self._splits_among(_image_folders(top)):
            classes = [_image_folders(self._wrappers(split)[-1]) for split in splits]
            self._labels += [folder_label(each) for folders in classes if len(folders) > 1 for each in folders]
            for entry in self._walker.entries(top):
                if entry in splits:
                    self._contents.split_folders[name := path_text(entry.name)] = entry
                    self._find_classes(name, self._unwrap(entry))
                else:
                    self._contents.left_out[Reason.OUTSIDE].append(entry)
        else:
            self._find_classes(UNSPLIT, top)
            self._refuse_data_sets_as_classes()
            self._find_splits_inside_classes()
        self._list_images()

    def _unwrap(self, folder: Path) -> Path:
        wrappers = self._wrappers(folder)
        for outer, inner in pairwise(wrappers):
            self._contents.left_out[Reason.LOOSE] += (path for path in self._walker.entries(outer) if path != inner)
        return wrappers[-1]

    def _wrappers(self, folder: Path) -> list[Path]:
        """The way down through folders that only hold another, as in `seg_train/seg_train/` or most archives."""
        folders = [folder]
        for _ in range(_MAX_WRAPPERS):
            if len(inside := _image_folders(folders[-1])) != 1 or not self._wraps(folders[-1], inside[0]):
                break
            folders += inside
        return folders

    def _wraps(self, outer: Path, inner: Path) -> bool:
        if (kind := split_kind(inner.name)) and kind == split_kind(outer.name) and outer != self._contents.root:
            return True
        if self._is_label(inner) or is_plain_split_name(inner.name):
            return False
        return bool(_tables(inner) or (_image_folders(inner) and not any(map(has_labels, _tables(outer)))))

    def _is_label(self, folder: Path) -> bool:
        return None not in match_names([folder_label(folder)], self._labels).values()

    def _splits_among(self, folders: Sequence[Path]) -> list[Path]:
        """Empty if they are classes, as `train`, `test_tube` and `train_station` can be."""
        named = [each for each in folders if split_kind(each.name)]
        rest = [each for each in folders if each not in named and not suggests_no_labels(each.name)]
        labelled = [each for each in named if _image_folders(inner := self._wrappers(each)[-1]) or _tables(inner)]
        plain = [each for each in labelled if is_plain_split_name(each.name)]
        # Two kinds of split side by side are no coincidence, unless they are two names among many classes.
        two_plain_names = len(_kinds(each for each in named if is_plain_split_name(each.name))) > 1
        two_longer_names = len(_kinds(labelled)) > 1 and len(rest) <= len(labelled)
        surely_validation = "val" in _kinds(each for each in plain if each.name.lower() != "valid")  # or `invalid`
        if (plain and two_plain_names) or two_longer_names or surely_validation:
            return named
        if not rest and (plain or len(labelled) == 1):
            return named
        if unclear := [each for each in plain if len(_image_folders(each)) > 1 and not self._is_label(each)]:
            raise UnusableData(
                f"{unclear[0].name} in {self._contents.source} could be a split, or a class like {rest[0].name}. "
                "If it is a split, give that folder itself. If it is a class, move its images out of their subfolders"
            )
        return []

    def _find_classes(self, split: str, folder: Path) -> None:
        folders, left_out = _image_folders(folder), self._contents.left_out
        flat_splits = all(split_kind(each.name) or suggests_no_labels(each.name) for each in folders)
        flat_splits &= len(_kinds(folders)) > 1
        no_classes = len(folders) < 2 or flat_splits or any(suggests_any_images(each.name) for each in folders)
        known = any(map(self._is_label, folders))
        if no_classes and not known and self._read_tables(split, folder):
            return
        if flat_splits:
            raise UnusableData(
                f"{listed([each.name for each in folders])} in {self._contents.source} look like splits, but have no "
                "class folders: put each class in a folder of its own inside them, or give a CSV of labels"
            )
        if split and not known and all(each.name.lower() in _NO_CLASS for each in folders):
            left_out[Reason.UNLABELLED].append(folder)
            return
        if not no_classes and (tables := _tables(folder)):
            log.info("The labels are the folders' names. To take them from %s, give that file", tables[0].name)
        names = {each.name for each in folders}
        for entry in self._walker.entries(folder):
            if not entry.is_dir():
                left_out[Reason.LOOSE].append(entry)
            elif means_unlabelled(entry.name) and not self._is_label(entry):
                left_out[Reason.UNLABELLED] += [entry] if has_images(entry) else []
            elif (
                entry.name in names and len(inside := self._names_inside(entry)) > 1 and inside == names - {entry.name}
            ):
                left_out[Reason.NESTED].append(entry)
            else:
                self._class_folders.append(_ClassFolder(split, entry, entry))

    def _names_inside(self, folder: Path) -> set[str]:
        return {each.name for each in _image_folders(self._wrappers(folder)[-1])}

    def _read_tables(self, split: str, folder: Path) -> bool:
        """Read the folder's one table, or those that are named after splits. False if none has labels."""
        tables = _tables(folder)
        named = {table: path_text(table.stem) for table in tables if split_kind(table.stem) and not split}
        if len(tables) > 1 and not named:
            names = listed([table.name for table in tables])
            raise UnusableData(f"any of {names} in {self._contents.source} could have the labels: give that file")
        read = []
        for table, name in (named or dict.fromkeys(tables, split)).items():
            try:
                read_table(table, self._contents, name, self._labels)
                read.append(table)
            except NoLabels as error:
                log.warning("Skipping %s", error)
        if read:
            log.info("The labels are in %s", listed([self._contents.shown(table) for table in read]))
            self._leave_out_unlisted(folder, read)
        return bool(read)

    def _leave_out_unlisted(self, folder: Path, tables: Sequence[Path]) -> None:
        contents = self._contents
        used = {*tables, *(path for path, _ in contents.examples), *chain(*contents.left_out.values())}
        for parent in {path.parent for path in used}:
            used.update([parent, *parent.parents])
        contents.left_out[Reason.UNLISTED] += (path for path in self._walker.entries(folder) if path not in used)

    def _refuse_data_sets_as_classes(self) -> None:
        """A folder that has splits with class folders is a data set, whatever is beside it."""
        folders = [each.folder for each in self._class_folders]
        if any(map(self._is_label, folders)):
            return
        for folder in folders:
            splits = [each for each in _image_folders(self._wrappers(folder)[-1]) if is_plain_split_name(each.name)]
            if any(len(self._names_inside(each)) > 1 for each in splits):
                raise UnusableData(
                    f"{folder.name} in {self._contents.source} looks like a data set, and not a class: give that folder"
                )

    def _find_splits_inside_classes(self) -> None:
        """For `cats/train/` beside `cats/test/`."""
        inside = {each.folder: _image_folders(each.folder) for each in self._class_folders if has_images(each.folder)}
        if len(inside) < 2 or not all(inside.values()):
            return
        first, *rest = map(self._names_inside, inside)
        if all(is_plain_split_name(each.name) for each in chain(*inside.values())):
            self._class_folders = [
                _ClassFolder(each.name, folder, each) for folder in inside for each in inside[folder]
            ]
            for folder, splits in inside.items():
                self._contents.left_out[Reason.OUTSIDE] += (
                    each for each in self._walker.entries(folder) if each not in splits
                )
        elif len(first) > 1 and all(names == first for names in rest):
            log.warning(
                "Every class folder has the subfolders %s. If those are the classes, give each of %s as a data set.",
                listed(sorted(first)),
                listed([each.name for each in inside]),
            )

    def _list_images(self) -> None:
        contents, walker = self._contents, self._walker
        # Real folders are claimed first, so that a link to one is what is left out.
        links_last = sorted(self._class_folders, key=lambda each: each.images.is_symlink())
        claimed = [each for each in links_last if walker.claim(each.images)]
        for split, named, folder in claimed:
            label, found = folder_label(named), False
            for path in walker.files(folder):
                if looks_like_an_image(path):
                    contents.add(split, Example(path, label))
                    found = True
                else:
                    contents.left_out[Reason.UNSUPPORTED].append(path)
            if not found:
                contents.left_out[Reason.NO_IMAGES].append(folder)
            elif path_text(named.name) != named.name:
                log.warning("A folder's name is not UTF-8, so its label is %s: rename it for a better one", label)
        contents.left_out[Reason.SYSTEM] += walker.system_files
        contents.left_out[Reason.LINK] += walker.repeating_links


def _kinds(folders: Iterable[Path]) -> set[str]:
    return {kind for folder in folders if (kind := split_kind(folder.name))}


def _image_folders(folder: Path) -> list[Path]:
    """The subfolders that have images, at any depth."""
    return [
        each for each in subfolders(folder) if not (means_unlabelled(each.name) or leads_up(each)) and has_images(each)
    ]


def _tables(folder: Path) -> list[Path]:
    """Kaggle's `sample_submission.csv` has made-up labels."""
    return [path for path in Walker().entries(folder) if is_table(path) and "submission" not in path.name.lower()]
