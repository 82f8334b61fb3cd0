"""Notices that a model's path leads to other files, and has the new model replace the old one."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Final, Literal, NamedTuple, Self

from alexserve.errors import one_line
from alexserve.manifest import MANIFEST_FILE, ONNX_FILE

log = logging.getLogger(__name__)

Install = Callable[[str, Path], None]
"""Takes a model's name and its new folder. If it raises, the old model must still be serving."""

_POLL_SECONDS: Final = 0.5


class _FolderState(NamedTuple):
    folder: Path
    """With links resolved, so that a link that moves during a load cannot mix two models' files."""
    files: list[tuple[int, int, int, int]]

    @classmethod
    def of(cls, path: Path) -> Self:
        folder, files = Path(os.path.realpath(path)), []
        with suppress(OSError):  # loading will say what is missing
            for name in (MANIFEST_FILE, ONNX_FILE):
                status = (folder / name).stat()
                files.append((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return cls(folder, files)


class Rollout:
    def __init__(self, paths: Mapping[str, Path], watch: bool, first_folders: Mapping[str, Path] | None = None) -> None:
        """Make it before loading `folders`, so that it misses no change. They start as `first_folders`, if given."""
        self.outcomes = {"loaded": 0, "failed": 0}
        self._paths, self._watch = paths, watch
        self._serving = {name: _FolderState.of(path) for name, path in (first_folders or paths).items()}
        self._tried = dict(self._serving)
        self._failed: set[str] = set()
        self._orders: SimpleQueue[Literal["reload", "stop"]] = SimpleQueue()  # unlike an Event, safe in a handler

    @property
    def folders(self) -> dict[str, Path]:
        return {name: state.folder for name, state in self._serving.items()}

    def has_failed(self, name: str) -> bool:
        """Whether the path leads to a model that did not load, so that an older one is serving."""
        return name in self._failed

    def reload(self) -> None:
        """Returns at once."""
        self._orders.put("reload")

    def run(self, install: Install) -> None:
        previous = dict(self._serving)
        while (order := self._next_order()) != "stop":
            if order:
                log.info("Reading the models' paths again")
            for name, path in self._paths.items():
                state = _FolderState.of(path)
                # Unless ordered, wait for a copy to come to rest, and try a broken folder only once.
                if order or previous[name] == state != self._tried[name]:
                    self._roll_out(name, state, install)
                previous[name] = state

    @contextmanager
    def in_background(self, install: Install) -> Iterator[None]:
        thread = threading.Thread(target=self.run, args=[install], name="alexserve-rollout", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._orders.put("stop")
            thread.join()  # ONNX Runtime aborts if Python shuts down during a load

    def _next_order(self) -> str | None:
        with suppress(Empty):
            return self._orders.get(timeout=_POLL_SECONDS if self._watch else None)
        return None

    def _roll_out(self, name: str, state: _FolderState, install: Install) -> None:
        self._tried[name] = state
        if state != self._serving[name]:
            try:
                install(name, state.folder)
            except Exception as error:  # even a lack of memory
                self._failed.add(name)
                self.outcomes["failed"] += 1
                log.error("The rollout of %s failed, so its old version goes on serving: %s", name, one_line(error))
                return
            self._serving[name] = state
            self.outcomes["loaded"] += 1
        self._failed.discard(name)


def on_sighup(action: Callable[[], None]) -> None:
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, lambda *_: action())
