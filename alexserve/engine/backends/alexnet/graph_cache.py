"""A disk cache of recent models' int8 graphs. Building them is the slowest and most memory-hungry part of startup.

A cache that is missing, damaged or read-only costs only time.
"""

import hashlib
import inspect
import logging
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Final
from zipfile import ZipFile

from alexserve.engine.backends import graph_builder, quantisation
from alexserve.engine.backends.alexnet import cpu, feature_maps, graphs, int8_graphs
from alexserve.errors import NoCache
from alexserve.images import preprocessing
from alexserve.manifest import Manifest
from alexserve.model import architecture
from alexserve.storage import cache_folder, replace_files

log = logging.getLogger(__name__)

BUILDERS: Final = (architecture, cpu, feature_maps, graph_builder, graphs, int8_graphs, preprocessing, quantisation)
"""The modules that the graphs come from. A test checks that none is missing."""

# Read now, because an upgrade may replace the files while this process still runs the old code.
_CODE_HASH: Final = hashlib.sha256(b"".join(Path(inspect.getfile(each)).read_bytes() for each in BUILDERS)).hexdigest()
_MAX_ENTRIES: Final = 8


def load_graphs(manifest: Manifest) -> list[bytes] | None:
    try:
        path = _entry_path(manifest)
        if path.is_file():
            with ZipFile(path) as archive:
                if archive.comment == _checksums(path, archive):
                    return [archive.read(member) for member in archive.infolist()]
    except Exception as error:  # zipfile and its codecs report damage with many exception types
        log.debug("Not using the cached graphs: %s", error)
    return None


def store_graphs(manifest: Manifest, onnx_graphs: Sequence[bytes]) -> None:
    try:
        path = _entry_path(manifest)
        with ZipFile(content := BytesIO(), "w") as archive:
            for position, onnx_model in enumerate(onnx_graphs):
                archive.writestr(f"{position}.onnx", onnx_model)
            archive.comment = _checksums(path, archive)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)  # the weights may be private
        replace_files(path.parent, {path.name: content.getvalue()})
        for old in sorted(path.parent.glob("*.zip"), key=lambda each: each.stat().st_mtime)[:-_MAX_ENTRIES]:
            old.unlink(missing_ok=True)
    except (OSError, NoCache) as error:
        log.debug("Not caching the graphs: %s", error)


def _entry_path(manifest: Manifest) -> Path:
    """The name hashes everything that the graphs depend on. The manifest includes the hash of the weights."""
    inputs = _CODE_HASH + manifest.model_dump_json(exclude={"calibration"})
    return cache_folder() / "graphs" / f"{hashlib.sha256(inputs.encode()).hexdigest()}.zip"


def _checksums(path: Path, archive: ZipFile) -> bytes:
    """Identifies the entry and its graphs, in order. zipfile then checks each graph's CRC as it is read."""
    return " ".join([path.stem, *(f"{member.file_size}:{member.CRC}" for member in archive.infolist())]).encode()
