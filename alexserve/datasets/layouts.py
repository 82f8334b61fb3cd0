"""Working out which of a folder's subfolders are splits, which are classes, and which only wrap the others."""

import logging
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Final

from alexserve.console import path_text
from alexserve.datasets.columns import NoLabels
from alexserve.datasets.contents import UNSPLIT, Contents, Example, Reason
from alexserve.datasets.description import listed
from alexserve.datasets.folders import Walker, has_images, leads_up, looks_like_an_image
from alexserve.datasets.names import (
    folder_label,
    is_plain_split_name,
    match_names,
    split_kind,
    suggests_any_images,
    suggests_no_labels,
)
from alexserve.datasets.tables import is_table, read_table
from alexserve.errors import UnusableData
from alexserve.sorting import UNSURE

log = logging.getLogger(__name__)

_MAX_WRAPPERS: Final = 16  # two links can lead to each other


def read_folder(contents: Contents, labels: Sequence[str] = ()) -> None:
    """Fill `contents` from its root. A model's `labels` tell a lone class folder from a wrapper."""
    _Layout(contents, labels).read()


class _Layout:
    def __init__(self, contents: Contents, labels: Sequence[str]) -> None:
        self._contents, self._labels, self._walker = contents, list(labels), Walker()
        self._class_folders: list[tuple[str, Path, Path]] = []
        """The split, the folder that names the class, and the folder that has its images."""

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
        while len(inside := _image_folders(folders[-1])) == 1 and self._wraps(folders[-1], inside[0]):
            if len(folders) == _MAX_WRAPPERS:
                break
            folders += inside
        return folders

    def _wraps(self, outer: Path, inner: Path) -> bool:
        if (kind := split_kind(inner.name)) and kind == split_kind(outer.name) and outer != self._contents.root:
            return True
        if self._is_label(inner) or is_plain_split_name(inner.name):
            return False
        return bool(_tables(inner) or (_image_folders(inner) and not _tables(outer)))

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
        if (plain and two_plain_names) or two_longer_names or "val" in _kinds(plain):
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
        if no_classes and not any(map(self._is_label, folders)) and self._read_tables(split, folder):
            return
        if flat_splits:
            raise UnusableData(
                f"{listed([each.name for each in folders])} in {self._contents.source} look like splits, but have no "
                "class folders: put each class in a folder of its own inside them, or give a CSV of labels"
            )
        if split and not folders:
            left_out[Reason.UNLABELLED].append(folder)
            return
        for entry in self._walker.entries(folder):
            if not entry.is_dir():
                left_out[Reason.LOOSE].append(entry)
            elif entry.name == UNSURE and has_images(entry):
                left_out[Reason.UNLABELLED].append(entry)
            else:
                self._class_folders.append((split, entry, entry))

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
            rows = [path for path, _ in self._contents.examples] + list(chain(*self._contents.left_out.values()))
            used = {
                *read,
                *rows,
                *(parent for each in {path.parent for path in rows} for parent in (each, *each.parents)),
            }
            self._contents.left_out[Reason.UNLISTED] += (
                path for path in self._walker.entries(folder) if path not in used
            )
        return bool(read)

    def _find_splits_inside_classes(self) -> None:
        """For `cats/train/` beside `cats/test/`."""
        inside = {folder: subfolders for _, folder, _ in self._class_folders if (subfolders := _image_folders(folder))}
        names = [{each.name for each in subfolders} for subfolders in inside.values()]
        if len(inside) < 2 or any(has_images(each) for _, each, _ in self._class_folders if each not in inside):
            return
        if all(is_plain_split_name(name) for group in names for name in group):
            self._class_folders = []
            for folder, subfolders in inside.items():
                if any(len(_image_folders(each)) > 1 for each in subfolders):
                    choices = listed([each.name for each in inside])
                    raise UnusableData(f"{choices} in {self._contents.source} each look like a data set: give one")
                self._class_folders += [(each.name, folder, each) for each in subfolders]
                self._contents.left_out[Reason.OUTSIDE] += set(self._walker.entries(folder)).difference(subfolders)
        elif len(names[0]) > 1 and all(group == names[0] for group in names):
            log.warning(
                "Every class folder has the subfolders %s. If those are the classes, give each of %s as a data set.",
                *(listed(sorted(names[0])), listed([each.name for each in inside])),
            )

    def _list_images(self) -> None:
        contents, walker = self._contents, self._walker
        # Real folders go first, so that a link to one is what is left out.
        for split, named, folder in [
            each for each in sorted(self._class_folders, key=lambda each: each[2].is_symlink()) if walker.claim(each[2])
        ]:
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
    subfolders = (path for path in Walker().entries(folder) if path.is_dir() and path.name != UNSURE)
    return [path for path in subfolders if not leads_up(path) and has_images(path)]


def _tables(folder: Path) -> list[Path]:
    """Kaggle's `sample_submission.csv` has made-up labels."""
    return [path for path in Walker().entries(folder) if is_table(path) and "submission" not in path.name.lower()]
