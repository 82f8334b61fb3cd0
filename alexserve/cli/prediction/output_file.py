"""The file that `--output` names, written so that `--resume` can go on after a kill.

Its journal, FILE.progress, is JSON lines: the run's settings, then a `_Note` for each entry in the file. So resuming
never parses a format, and needs nothing in the file that standard output would not get.
"""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Final, NamedTuple

from filelock import FileLock, Timeout

from alexserve.errors import InvalidRequest

_ADVICE: Final = "choose another --output, or remove it"
_HEADER: Final = ""


class _Note(NamedTuple):
    path: str
    failed: bool
    length: int
    checksum: int


class OutputFile:
    def __init__(self, file: BinaryIO, journal: BinaryIO) -> None:
        self._file, self._journal = file, journal
        self.failed_by_path: dict[str, bool] = {}
        """The images that the file held when it was opened."""

    def write(self, path: str, failed: bool, entry: str) -> None:
        content = entry.encode()
        self._note(_Note(path, failed, len(content), zlib.crc32(content)))
        self._file.write(content)
        self._file.flush()

    def start(self, settings: Mapping[str, object]) -> None:
        self._journal.truncate(0)
        self._note(settings)

    def resume(self, settings: Mapping[str, object]) -> None:
        """Keep the entries that are whole in both files, and cut off the rest."""
        self._file.seek(0)
        self._journal.seek(0)
        before = json.loads(self._journal.readline())
        if changes := [
            f"{key} {before.get(key)}, not {now}" for key, now in settings.items() if before.get(key) != now
        ]:
            raise InvalidRequest(f"{self._file.name} was made with {'; '.join(changes)}: {_ADVICE}")
        file_end, journal_end = 0, self._journal.tell()
        while (line := self._journal.readline()).endswith(b"\n"):
            note = _Note(*json.loads(line))
            if len(content := self._file.read(note.length)) < note.length:
                break
            if zlib.crc32(content) != note.checksum:
                raise InvalidRequest(f"{self._file.name} has been edited, so it cannot be resumed: {_ADVICE}")
            self.failed_by_path[note.path] = note.failed
            file_end, journal_end = self._file.tell(), self._journal.tell()
        self._file.truncate(file_end)
        self._journal.truncate(journal_end)

    def _note(self, line: object) -> None:
        self._journal.write(json.dumps(line).encode() + b"\n")
        self._journal.flush()


@contextmanager
def open_output(path: Path, header: str, settings: Mapping[str, object], resume: bool) -> Iterator[OutputFile]:
    """`settings` holds all that would make two runs' answers differ."""
    if path.exists() and not path.is_file():
        raise InvalidRequest(f"--output must be a regular file, and {path} is not")
    path.parent.mkdir(parents=True, exist_ok=True)
    journal_path = path.with_name(f"{path.name}.progress")
    with _locked(path):
        if started := path.exists() and path.stat().st_size > 0:
            if not resume:
                raise InvalidRequest(f"{path} already exists: add --resume, {_ADVICE}")
            if not journal_path.exists():
                raise InvalidRequest(f"{journal_path} is missing, so there is no telling what made {path}: {_ADVICE}")
        with path.open("a+b") as file, journal_path.open("a+b") as journal:
            output = OutputFile(file, journal)
            try:
                (output.resume if started else output.start)(settings)
            except (ValueError, TypeError, AttributeError) as error:
                raise InvalidRequest(f"{journal_path} is damaged, so {path} cannot be resumed: {_ADVICE}") from error
            if output.failed_by_path.pop(_HEADER, None) is None:
                output.write(_HEADER, False, header)
            yield output


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock_file = path.with_name(f".{path.name}.lock")
    try:
        with FileLock(lock_file, timeout=0):
            try:
                yield
            finally:
                with suppress(OSError):  # on Windows it is open, and filelock deletes it
                    lock_file.unlink()
    except Timeout:
        raise InvalidRequest(f"another alexserve is writing {path}") from None
