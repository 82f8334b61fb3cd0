"""Finding images on disk."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from alexserve.errors import UnreadableImage
from alexserve.images.formats.detection import HEAD_SIZE, SUFFIXES, format_of

log = logging.getLogger(__name__)

_SYSTEM_NAMES: Final = {
    *("__macosx", "icon\r"),
    *("$recycle.bin", "recycler", "recycled", "system volume information", "thumbs.db", "desktop.ini"),
    *("@eadir", "@tmp", "@sharebin", "#recycle", "#snapshot"),  # Synology
    *("@recycle", "@recently-snapshot", "@__thumb", "@transcode"),  # QNAP
    *("network trash folder", "temporary items"),  # shares for macOS
    *("lost+found", "__pycache__"),
}


class Walker:
    """Lists files by name, without hidden ones, system files, or links that would list a folder a second time."""

    def __init__(self) -> None:
        self.system_files: list[Path] = []
        self.repeating_links: list[Path] = []
        self._claimed: set[Path] = set()
        self._above_claimed: set[Path] = set()

    def entries(self, folder: Path) -> Iterator[Path]:
        for name in sorted(os.listdir(folder)):  # noqa: PTH208 (for a million files, strings take far less memory)
            if name.lower() in _SYSTEM_NAMES:
                self.system_files.append(folder / name)
            elif not name.startswith("."):
                yield folder / name

    def claim(self, folder: Path) -> bool:
        """Note that this folder will be listed. False for a link that leads into such a folder, or above one."""
        real = folder.resolve()
        overlaps = real in self._above_claimed or not self._claimed.isdisjoint([real, *real.parents])
        if leads_up(folder) or (overlaps and folder.is_symlink()):
            self.repeating_links.append(folder)
            return False
        self._claimed.add(real)
        self._above_claimed.update(real.parents)
        return True

    def files(self, folder: Path) -> Iterator[Path]:
        """The files at any depth. Check each with `file_or_error` before opening it."""
        for path in self.entries(folder):
            if not path.is_dir():
                yield path
            elif not path.is_symlink() or self.claim(path):
                yield from self.files(path)


def subfolders(folder: Path) -> list[Path]:
    """Those that a `Walker` would list, found without a look at each file. An unreadable folder has none."""
    _, names, _ = next(os.walk(folder), ("", [], []))
    return [folder / name for name in sorted(names) if not name.startswith(".") and name.lower() not in _SYSTEM_NAMES]


def leads_up(folder: Path) -> bool:
    return folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve())


def find_files(folder: Path) -> Iterator[Path]:
    (walker := Walker()).claim(folder)
    return walker.files(folder)


def find_images(folder: Path) -> Iterator[Path]:
    """The images at any depth, sorted by name."""
    for path in filter(looks_like_an_image, find_files(folder)):
        if isinstance(error := file_or_error(path), UnreadableImage):
            log.warning("Skipping %s: %s", path, error)
        else:
            yield path


def has_images(folder: Path) -> bool:
    return any(map(looks_like_an_image, find_files(folder)))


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
