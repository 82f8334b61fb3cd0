"""`--sort-into`: puts a copy of each image, or a link to it, in the folder of its label."""

import filecmp
import hashlib
import logging
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from alexserve.engine.results import Result
from alexserve.errors import InvalidRequest
from alexserve.sorting import UNSURE, folded, folder_names, is_unsure
from alexserve.storage import STAGING_PREFIX

log = logging.getLogger(__name__)


class Sorter:
    """No two files that it places share a name, so a person can drag any of them to any of the folders.

    An image that is already in one of the folders stays there, so a second run does not undo such corrections.
    """

    def __init__(self, root: Path, labels: Sequence[str], min_probability: float, link: bool) -> None:
        self._root, self._min_probability, self._link = root.resolve(), min_probability, link
        self._by_label = {label: self._root / name for label, name in folder_names(labels).items()}
        self._unsure = self._root / UNSURE
        self._folders = {*self._by_label.values(), self._unsure}
        self._files: dict[str, list[Path]] = defaultdict(list)
        """The files in the folders, by folded name."""
        self._sources: dict[str, Path] = {}
        """The image that has each name in this run. Two identical files of one name are still two images."""
        self._counts = Counter[str]()
        for folder in self._folders:
            folder.mkdir(parents=True, exist_ok=True)
            for file in folder.iterdir():
                self._files[folded(file.name)].append(file)

    def holds(self, path: Path) -> bool:
        return path.parent in self._folders

    def place(self, source: Path, result: Result) -> None:
        if not source.is_file():
            raise InvalidRequest(f"--sort-into needs files on disk, and {result.filename} is not one")
        if (name := self._new_name(source)) is None:
            self._counts["already there"] += 1
            return
        unsure = is_unsure(result, self._min_probability)
        target = (self._unsure if unsure else self._by_label[result.label]) / name
        if self._link:
            target.symlink_to(source)
        else:
            _copy_to_new_file(source, target)
        self._files[folded(name)].append(target)
        self._counts["unsure" if unsure else "by label"] += 1

    def log_summary(self) -> None:
        counts = (f"{self._counts[kind]:,} {kind}" for kind in ("by label", "unsure", "already there"))
        log.info("Sorted into %s: %s", self._root, ", ".join(counts))

    def _new_name(self, source: Path) -> str | None:
        """The file's own name if that is free, or else one with a tag. None if the image has been placed before."""
        name = source.name
        while files := self._files[key := folded(name)]:
            if self._sources.get(key, source) == source and any(_same_content(source, file) for file in files):
                self._sources[key] = source
                return None
            tag = hashlib.sha256(os.fsencode(source / name)).hexdigest()[:8]
            name = f"{source.stem[:50]}-{tag}{source.suffix[:10]}"
        self._sources[key] = source
        return name


def _same_content(source: Path, other: Path) -> bool:
    return other.is_file() and filecmp.cmp(source, other, shallow=False)


def _copy_to_new_file(source: Path, target: Path) -> None:
    """A kill leaves no half-copied image under an image's name."""
    staged = target.with_name(STAGING_PREFIX + hashlib.sha256(os.fsencode(source)).hexdigest()[:16])
    staged.unlink(missing_ok=True)
    try:
        shutil.copy2(source, staged)
        try:
            target.hardlink_to(staged)  # unlike a rename, this never overwrites
        except OSError:
            if os.path.lexists(target):
                raise
            staged.rename(target)  # FAT and some network drives have no hard links
    finally:
        staged.unlink(missing_ok=True)
