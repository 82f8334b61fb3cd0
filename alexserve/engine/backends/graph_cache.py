"""A disk cache of recent models' CPU graphs. Every session of every process maps the same weights into memory.

It also saves building the graphs, which is the slowest and most memory-hungry part of startup. Where the cache folder
cannot be written, the system's temporary folder stands in.
"""

import hashlib
import inspect
import logging
import os
import platform
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final

import onnxruntime
from filelock import FileLock

from alexserve.engine.backends import sessions
from alexserve.errors import InferenceFailed, NoCache
from alexserve.images import preprocessing
from alexserve.manifest import Manifest
from alexserve.model import architecture
from alexserve.options import Precision
from alexserve.storage import cache_folder

log = logging.getLogger(__name__)

BUILDERS: Final = (
    *sorted(Path(__file__).parent.rglob("*.py")),
    *(Path(inspect.getfile(module)) for module in (architecture, preprocessing)),
)
"""The source files that the graphs may come from. A test checks that none is missing."""

# Read now, because an upgrade may replace the files while this process still runs the old code.
_CODE_HASH: Final = hashlib.sha256(b"".join(each.read_bytes() for each in BUILDERS)).hexdigest()
_MAX_ENTRIES: Final = 8
_CHECKSUMS: Final = "checksums"
_PRIVATE: Final = 0o700  # because the weights may be private
_MAX_WAIT_SECONDS: Final = 120
_ROOM_PER_BYTE: Final = 4
"""A graph's source, its plain weights, its packed weights, and as much again for whatever else uses the disk."""


def cached_graphs(
    manifest: Manifest, precision: Precision, guard_int8: bool, build: Callable[[], Iterable[bytes]]
) -> list[Path] | None:
    """The files of the graphs that `build` gives, in order. None if there is nowhere to write them."""
    # The name hashes everything that the graphs depend on. The manifest includes the hash of the weights.
    runtime = f"{_CODE_HASH} {onnxruntime.__version__} {platform.machine()} {precision} {guard_int8}"
    name = hashlib.sha256((runtime + manifest.model_dump_json(exclude={"calibration"})).encode()).hexdigest()
    for folder in (_users_folder, _temporary_folder):
        try:
            _ensure(entry := folder() / name, build, guard_int8)
            return sorted(entry.glob("*.onnx"))
        except (OSError, NoCache, InferenceFailed) as error:
            log.debug("Not caching the graphs: %s", error)
    return None


def _users_folder() -> Path:
    return cache_folder() / "graphs"


def _temporary_folder() -> Path:
    if sys.platform == "win32":  # each user has a temporary folder of their own
        return Path(tempfile.gettempdir(), "alexserve-graphs")
    folder = Path(tempfile.gettempdir(), f"alexserve-graphs-{os.getuid()}")
    folder.mkdir(_PRIVATE, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise NoCache(f"{folder} is not this user's private folder")
    return folder


def _ensure(entry: Path, build: Callable[[], Iterable[bytes]], guard_int8: bool) -> None:
    with suppress(OSError):  # it may be missing or read-only
        os.utime(entry)  # now it is the last that another process would remove
    if _is_sound(entry):
        return
    entry.parent.mkdir(_PRIVATE, parents=True, exist_ok=True)
    # Workers start together. One builds and the rest wait, so that they all map the same files.
    with FileLock(entry.parent / ".lock", _MAX_WAIT_SECONDS):
        if not _is_sound(entry):
            _remove(entry)  # running processes may have mapped its files, so those are never overwritten
            _keep_most_recent(entry.parent, _MAX_ENTRIES - 1)
            _write(entry, build(), guard_int8)


def _write(entry: Path, onnx_graphs: Iterable[bytes], guard_int8: bool) -> None:
    """The checksums come last, so an entry that a crash cuts short is just a damaged one."""
    entry.mkdir()
    try:
        # Write them all first, which frees the memory that building took.
        sources = [_write_source(entry, position, graph) for position, graph in enumerate(onnx_graphs)]
        for source in sources:
            sessions.save_for_sharing(source, source.with_suffix(".onnx"), guard_int8)
            source.unlink()
        (entry / _CHECKSUMS).write_bytes(_checksums(entry))
    except BaseException:
        _remove(entry)
        raise


def _write_source(entry: Path, position: int, graph: bytes) -> Path:
    if shutil.disk_usage(entry).free < _ROOM_PER_BYTE * len(graph):
        raise NoCache(f"{entry.parent} is nearly full")
    (source := entry / f"{position}.source").write_bytes(graph)
    return source


def _is_sound(entry: Path) -> bool:
    try:
        return (entry / _CHECKSUMS).read_bytes() == _checksums(entry)
    except OSError:
        return False


def _checksums(entry: Path) -> bytes:
    files = sorted(path for path in entry.iterdir() if path.name != _CHECKSUMS)
    return b" ".join(map(os.fsencode, [entry.name, *(f"{path.name}:{_crc32(path)}" for path in files)]))


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**18):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _keep_most_recent(folder: Path, count: int) -> None:
    entries = folder.glob("[0-9a-f]" * 64 + "*")
    for old in sorted(entries, key=lambda each: each.stat().st_mtime, reverse=True)[count:]:
        _remove(old)


def _remove(entry: Path) -> None:
    if entry.is_dir():
        shutil.rmtree(entry, ignore_errors=True)
    else:
        entry.unlink(missing_ok=True)  # earlier releases kept each entry in one file
