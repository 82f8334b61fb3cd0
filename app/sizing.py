"""Chooses the number of worker processes and their threads, for the cores and the memory at hand."""

import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

from loky import cpu_count

from alexserve.app.settings import ServerSettings
from alexserve.engine.loading import fastest_precision
from alexserve.images.pixel_budget import BYTES_PER_PIXEL
from alexserve.manifest import ONNX_FILE, OnnxNetwork, read_manifest

_MAX_AUTO_WORKERS: Final = 16  # each takes over a thousand requests a second, and can use the remaining cores too
_BYTES_WITHOUT_MODELS: Final = 150e6
# The highest of an AlexNet's, a ResNet's and a ViT's. The peak comes while loading, which a rollout does everywhere.
_PEAK_BYTES_PER_FILE_BYTE: Final = {"int8": 4.3, "fp32": 5.1}


class Sizing(NamedTuple):
    workers: int
    threads: int
    starting_at_once: int
    reason: str


def choose_sizing(folders: Iterable[Path], settings: ServerSettings) -> Sizing:
    cores = int(cpu_count())
    threads = settings.threads or cores
    if settings.workers == 1:
        return Sizing(1, threads, 1, "as asked")
    fitting = _workers_that_fit(folders, settings) if sys.platform == "linux" else 1
    if settings.workers != "auto":
        return Sizing(settings.workers, threads, fitting, "as asked")
    choices = [
        (1 if settings.threads else cores, "to keep to --threads" if settings.threads else "one for each CPU"),
        (_MAX_AUTO_WORKERS, "the most that auto starts"),
        (fitting, "as many as fit in memory" if sys.platform == "linux" else "auto starts more only on Linux"),
    ]
    workers, reason = min(choices, key=lambda choice: choice[0])
    return Sizing(workers, threads, workers, reason)


def _workers_that_fit(folders: Iterable[Path], settings: ServerSettings) -> int:
    shared = (settings.max_queued_mb + settings.max_megapixels * BYTES_PER_PIXEL) * 1e6
    per_worker = _BYTES_WITHOUT_MODELS
    for folder in folders:
        manifest = read_manifest(folder)
        with suppress(OSError):  # loading will say what is missing
            size = (folder / ONNX_FILE).stat().st_size
            peak = size * _PEAK_BYTES_PER_FILE_BYTE[fastest_precision(manifest, "cpu", settings.precision)]
            if isinstance(manifest.architecture, OnnxNetwork) or not _has_temporary_folder():
                per_worker += peak
            else:  # one worker builds an AlexNet's graphs, and all of them map the files
                shared += peak
    return max(1, int((available_memory() - shared) // per_worker))


def _has_temporary_folder() -> bool:
    with suppress(FileNotFoundError):
        return bool(tempfile.gettempdir())
    return False


def available_memory(root: Path = Path("/")) -> int:
    """In bytes: what Linux can spare, or the limit of a container or a service if that is less."""
    spare = re.findall(r"MemAvailable: *(\d+) kB", (root / "proc/meminfo").read_text())
    return min([*(int(kilobytes) * 1024 for kilobytes in spare), *_cgroup_limits(root)], default=0)


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Those of this process's cgroup and its ancestors. In a container, only the top one may be mounted."""
    files = {"": ("sys/fs/cgroup", "memory.max"), "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes")}
    with suppress(FileNotFoundError):  # a kernel without cgroups
        for controller, group in re.findall(r"(?m)^\d+:(memory|):/(.*)", (root / "proc/self/cgroup").read_text()):
            mount, name = files[controller]
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # no limit is written as "max"
                    yield int((root / mount / folder / name).read_text())
