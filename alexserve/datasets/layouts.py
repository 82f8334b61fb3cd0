"""Reading a folder's splits, classes and tables, and noting all that is left out."""

import logging
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Final, NamedTuple

from alexserve.console import path_text
from alexserve.datasets.columns import NoLabels
from alexserve.datasets.contents import UNSPLIT, Contents, Example, Reason
from alexserve.datasets.description import listed
from alexserve.datasets.folders import Walker, has_images, looks_like_an_image
from alexserve.datasets.names import (
    folder_label,
    is_plain_split_name,
    means_unlabelled,
    split_kind,
    suggests_any_images,
)
from alexserve.datasets.roles import Roles, are_only_splits, image_folders, tables_in
from alexserve.datasets.tables import read_table
from alexserve.errors import UnusableData

log = logging.getLogger(__name__)

_NO_CLASS: Final = {"images", "imgs", "unknown"}  # alone in a split, for tools that need some class folder


def read_folder(contents: Contents, labels: Sequence[str] = ()) -> None:
    """Fill `contents` from its root. `labels` are those already known, such as a model's."""
    _Layout(contents, labels).read()


class _ClassFolder(NamedTuple):
    split: str
    folder: Path
    """Its name is the label."""
    images: Path
    """The same folder, or a split inside it."""


class _Layout:
    def __init__(self, contents: Contents, labels: Sequence[str]) -> None:
        self._contents, self._labels, self._walker = contents, labels, Walker()
        self._roles = Roles(contents.source, contents.root, labels)
        self._class_folders: list[_ClassFolder] = []

    def read(self) -> None:
        top = self._unwrap(self._contents.root)
        if splits := self._roles.splits_in(top):
            self._roles.learn_classes_of(splits)
            self._leave_out_beside(splits, Reason.OUTSIDE)
            for split in splits:
                self._contents.split_folders[name := path_text(split.name)] = split
                self._find_classes(name, self._unwrap(split))
        else:
            self._find_classes(UNSPLIT, top)
            if classes := [each.folder for each in self._class_folders if has_images(each.folder)]:
                self._require_classes(classes)
                self._find_splits_inside(classes)
        self._list_images()

    def _unwrap(self, folder: Path) -> Path:
        wrappers = self._roles.wrappers(folder)
        for inner in wrappers[1:]:
            self._leave_out_beside([inner], Reason.LOOSE)
        return wrappers[-1]

    def _leave_out_beside(self, siblings: Sequence[Path], reason: Reason) -> None:
        self._contents.left_out[reason] += (
            each for each in self._walker.entries(siblings[0].parent) if each not in siblings
        )

    def _find_classes(self, split: str, folder: Path) -> None:
        folders = image_folders(folder)
        known, only_splits = any(map(self._roles.is_class, folders)), are_only_splits(folders)
        doubtful = len(folders) < 2 or only_splits or any(suggests_any_images(each.name) for each in folders)
        if doubtful and not known and self._read_tables(split, folder):
            return
        if only_splits:
            raise UnusableData(
                f"{_names(folders)} in {self._contents.source} look like splits, but have no class folders: "
                "put each class in a folder of its own inside them, or give a CSV of labels"
            )
        if not doubtful and (tables := tables_in(folder)):
            log.info("The labels are the folders' names. To take them from %s, give that file", tables[0].name)
        if split and not known and all(each.name.lower() in _NO_CLASS for each in folders):
            self._contents.left_out[Reason.UNLABELLED].append(folder)
        else:
            self._add_classes(split, folder, folders)

    def _add_classes(self, split: str, folder: Path, with_images: Sequence[Path]) -> None:
        left_out = self._contents.left_out
        repeating = [each for each in with_images if self._roles.repeats(each, with_images)]
        for entry in self._walker.entries(folder):
            if not entry.is_dir():
                left_out[Reason.LOOSE].append(entry)
            elif entry in repeating:
                left_out[Reason.NESTED].append(entry)
            elif self._roles.is_class(entry) or not means_unlabelled(entry.name):
                self._class_folders.append(_ClassFolder(split, entry, entry))
            elif has_images(entry):
                left_out[Reason.UNLABELLED].append(entry)

    def _read_tables(self, split: str, folder: Path) -> bool:
        """Read the folder's one table, or those that are named after splits. False if none has labels."""
        tables = tables_in(folder)
        named = {table: path_text(table.stem) for table in tables if split_kind(table.stem) and not split}
        if len(tables) > 1 and not named:
            raise UnusableData(
                f"any of {_names(tables)} in {self._contents.source} could have the labels: give that file"
            )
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

    def _require_classes(self, folders: Sequence[Path]) -> None:
        """Stop if the classes seem to be further down, as in `photo/dog/` and `sketch/dog/`."""
        if any(map(self._roles.is_class, folders)):
            return
        source = self._contents.source
        if data_set := self._roles.data_set_among(folders):
            raise UnusableData(f"{data_set.name} in {source} looks like a data set, and not a class: give that folder")
        first, *rest = ([each.name for each in self._roles.inside(folder)] for folder in folders)
        if len(first) < 2 or not rest or any(names != first for names in rest) or all(map(is_plain_split_name, first)):
            return
        doubt = (
            f"Every folder in {source} has the subfolders {listed(first)}. "
            f"If those are the classes, give each of {_names(folders)} as a data set"
        )
        if len(first) > len(folders):
            raise UnusableData(f"{doubt}. If not, move the images out of those subfolders, or give a CSV of labels")
        log.warning("%s", doubt)

    def _find_splits_inside(self, classes: Sequence[Path]) -> None:
        """For `cats/train/` beside `cats/test/`."""
        inside = list(map(image_folders, classes))
        if len(inside) > 1 and all(inside) and all(is_plain_split_name(each.name) for each in chain(*inside)):
            self._class_folders = [_ClassFolder(each.name, each.parent, each) for each in chain(*inside)]
            for splits in inside:
                self._leave_out_beside(splits, Reason.OUTSIDE)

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


def _names(paths: Sequence[Path]) -> str:
    return listed([path.name for path in paths])
