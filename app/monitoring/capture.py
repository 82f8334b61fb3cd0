"""Keeps unsure and unfamiliar uploads for review, in a folder for each predicted label."""

import hashlib
import logging
import os
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from queue import SimpleQueue
from typing import Final, NamedTuple

from filelock import FileLock
from pydantic_core import to_json

from alexserve.app.settings import Settings
from alexserve.engine.results import Result
from alexserve.engine.tasks import Task
from alexserve.images.formats.detection import HEAD_SIZE, format_of
from alexserve.ledger import Tally
from alexserve.sorting import folder_name, is_unsure
from alexserve.storage import replace_files

log = logging.getLogger(__name__)

_MAX_WAITING_BYTES: Final = 64_000_000
_BYTES_PER_ANSWER: Final = 64_000  # so that tiny images cannot queue without limit
_BLOCK_BYTES: Final = 4096
_RECOUNT_SECONDS: Final = 10
_LOCK_SECONDS: Final = 10
_SUFFIXES: Final = {"JPEG": "jpg", "HEIF": "heic"}


class _Upload(NamedTuple):
    file: bytes
    result: Result
    labels: tuple[str, ...]
    context: dict[str, object]

    @property
    def memory(self) -> int:
        return len(self.file) + _BYTES_PER_ANSWER


class Capture:
    """One thread does all the writing. If it falls behind or fails, uploads are dropped, and no request notices."""

    def __init__(self, folder: Path, settings: Settings, waiting_bytes: Tally | None = None) -> None:
        self.outcomes = dict.fromkeys(("saved", "duplicate", "full", "failed", "dropped"), 0)
        self._folder = _CappedFolder(folder, settings.max_capture_mb)
        self._min_probability = settings.capture_below
        self._waiting: SimpleQueue[_Upload] = SimpleQueue()
        self._waiting_bytes = waiting_bytes or Tally()
        self._problem: str | None = None
        threading.Thread(target=self._work, name="alexserve-capture", daemon=True).start()

    def offer(self, task: Task[object], file: bytes, result: Result) -> None:
        if not is_unsure(result, self._min_probability):
            return
        if self._waiting_bytes.total > _MAX_WAITING_BYTES:
            self.outcomes["dropped"] += 1
            return
        model = task.model
        context = {"time": datetime.now(UTC), "model": model.name, "version": model.version, "crops": task.passes.crops}
        upload = _Upload(file, result, model.labels, context)
        self._waiting_bytes.add(upload.memory)
        self._waiting.put(upload)

    def _work(self) -> None:
        while True:
            self._handle(self._waiting.get())

    def _handle(self, upload: _Upload) -> None:
        try:
            outcome = self._save(upload)
            problem = "the folder has reached --max-capture-mb" if outcome == "full" else None
        except OSError as error:
            outcome, problem = "failed", error.strerror or str(error)
        if problem and problem != self._problem:
            log.warning("Not capturing uploads: %s", problem)
        if outcome != "duplicate":
            self._problem = problem
        self.outcomes[outcome] += 1
        self._waiting_bytes.add(-upload.memory)

    def _save(self, upload: _Upload) -> str:
        stem = hashlib.sha256(upload.file).hexdigest()[:20]
        kind = format_of(upload.file[:HEAD_SIZE]) or "JPEG"
        answer = to_json({**upload.context, **upload.result.model_dump()}, indent=2)
        files = {f"{stem}.json": answer, f"{stem}.{_SUFFIXES.get(kind, kind.lower())}": upload.file}
        return self._folder.add(folder_name(upload.result.label, upload.labels), stem, files)


class _CappedFolder:
    """Workers share the folder, so they keep its running size in a file. A recount notices what people have changed."""

    def __init__(self, path: Path, max_megabytes: float) -> None:
        self._path, self._max_bytes = path, max_megabytes * 1e6
        self._lock, self._size_file = FileLock(path / ".lock", _LOCK_SECONDS), path / ".size"
        self._stems: set[str] = set()
        """Of the files in any subfolder, so that an image that was moved to its right label is not captured again."""
        self._next_recount = 0.0

    def add(self, subfolder: str, stem: str, files: dict[str, bytes]) -> str:
        self._path.mkdir(parents=True, exist_ok=True)
        with self._lock:
            size = self._size() + sum(_size_on_disk(len(content)) for content in files.values())
            if stem in self._stems or any((self._path / subfolder / name).exists() for name in files):
                return "duplicate"
            if size > self._max_bytes:
                return "full"
            replace_files(self._path / subfolder, files)
            self._size_file.write_text(str(size))
        self._stems.add(stem)
        return "saved"

    def _size(self) -> int:
        if time.monotonic() < self._next_recount:
            with suppress(FileNotFoundError, ValueError):  # the folder was emptied, or the disk was full
                return int(self._size_file.read_text())
        size, self._stems = 0, set()
        for folder, _, names in os.walk(self._path):
            for path in (Path(folder, name) for name in names if not name.startswith(".")):
                with suppress(FileNotFoundError):  # moved meanwhile
                    size += _size_on_disk(path.stat().st_size)
                    self._stems.add(path.stem)
        self._next_recount = time.monotonic() + _RECOUNT_SECONDS
        self._size_file.write_text(str(size))
        return size


def _size_on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
