"""The int8 graphs of the last few models. Deriving them takes longer, and more memory, than all else in a start."""

import hashlib
import logging
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import Final
from zipfile import BadZipFile, ZipFile

from alexserve.engine.cpu_runner import Graphs
from alexserve.model import architecture
from alexserve.model.errors import NoCache
from alexserve.model.manifest import Manifest
from alexserve.model.storage import cache_folder, replace_files

log = logging.getLogger(__name__)

_MOST_ENTRIES: Final = 8


def cached_graphs(manifest: Manifest, derive: Callable[[], Graphs]) -> Graphs:
    """A cache that is missing, damaged or read-only costs only time."""
    try:
        path = cache_folder() / "graphs" / f"{_key(manifest)}.zip"
    except NoCache:
        return derive()
    try:
        with ZipFile(path) as archive:  # which checks each graph's CRC
            return iter([archive.read(name) for name in archive.namelist()])
    except (OSError, BadZipFile, EOFError, RuntimeError, ValueError):
        graphs = list(derive())
    try:
        _store(graphs, path)
    except OSError as error:
        log.debug("Not caching the tuned graphs: %s", error)
    return iter(graphs)


def _key(manifest: Manifest) -> str:
    """All that the graphs depend on, the code that builds them included."""
    digest = hashlib.sha256(manifest.model_dump_json(exclude={"calibration"}).encode())
    for package in (Path(__file__).parent, Path(architecture.__file__).parent):
        for module in sorted(package.glob("*.py")):
            digest.update(module.read_bytes())
    return digest.hexdigest()


def _store(graphs: list[bytes], path: Path) -> None:
    with ZipFile(content := BytesIO(), "w") as archive:
        for position, graph in enumerate(graphs):
            archive.writestr(f"{position}.onnx", graph)
    path.parent.mkdir(0o700, parents=True, exist_ok=True)  # the weights may be private
    replace_files(path.parent, {path.name: content.getvalue()})
    for old in sorted(path.parent.glob("*.zip"), key=lambda each: each.stat().st_mtime)[:-_MOST_ENTRIES]:
        old.unlink(missing_ok=True)
