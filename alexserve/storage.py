"""Stored data: versioned records, the cache folder, and writes that a crash cannot leave half done."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

from platformdirs import user_cache_path
from pydantic import BaseModel, ConfigDict

from alexserve.errors import InvalidRequest, NoCache, UnusableModel

STAGING_PREFIX: Final = ".partial-"


class Record(BaseModel):
    """Immutable, validated data that is stored in a manifest."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


def require_known_format(version: int, newest_known: int, path: Path) -> None:
    if version > newest_known:
        raise UnusableModel(
            f"{path} has format version {version}, and this alexserve reads up to {newest_known}: upgrade alexserve"
        )


def cache_folder() -> Path:
    try:
        return Path(os.environ.get("ALEXSERVE_CACHE") or user_cache_path("alexserve", appauthor=False)).expanduser()
    except RuntimeError as error:
        raise NoCache("found no home folder: set ALEXSERVE_CACHE to the full path of a folder for models") from error


def require_room(folder: Path, names: Iterable[str]) -> None:
    """Fail unless `folder` is writable and has none of these files. Call it before long work, to fail early."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InvalidRequest(f"cannot write to {folder}: {nearest} is not a writable folder")
    for name in names:
        if (folder / name).exists():
            raise InvalidRequest(f"{folder / name} already exists: choose another --out, or remove it")


def write_new_files(folder: Path, files: Mapping[str, bytes]) -> None:
    with _staged(folder, files):
        require_room(folder, files)


def replace_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Overwrite atomically. Use it only for files that alexserve itself wrote."""
    with _staged(folder, files):
        pass


@contextmanager
def _staged(folder: Path, files: Mapping[str, bytes]) -> Iterator[None]:
    """Write all the files to a staging folder, run the block, then rename them into place in the order given."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder) as staging:
        for name, content in files.items():
            with Path(staging, name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        yield
        for name in files:
            Path(staging, name).replace(folder / name)
