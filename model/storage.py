"""Writing that a crash cannot leave half done, and that never replaces a user's file."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from alexserve.model.errors import InvalidRequest


def require_room(folder: Path, names: Iterable[str]) -> None:
    """Fail unless `folder` can take new files by these names. Call it before long work, too."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InvalidRequest(f"cannot write to {folder}: {nearest} is not a writable folder")
    for name in names:
        if (folder / name).exists():
            raise InvalidRequest(f"{folder / name} already exists: choose another --out, or remove it")


def write_new_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Each file appears whole, in the order given, and only once all are on disk."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
        for name, content in files.items():
            with Path(staging, name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        require_room(folder, files)
        for name in files:
            Path(staging, name).rename(folder / name)
