"""Resolving a model's name or path to its folder."""

import hashlib
import logging
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Final

from alexserve.errors import AlexserveError, InvalidRequest, UnknownModel, UnusableModel
from alexserve.manifest import BUILT_IN, MANIFEST_FILE, ONNX_FILE, is_model_folder
from alexserve.model import imagenet
from alexserve.storage import cache_folder

log = logging.getLogger(__name__)

ModelChoice = str | os.PathLike[str]

TIMM_PREFIX: Final = "timm:"
BUILT_IN_NOTICE: Final = (
    "The built-in model knows five flowers and nothing else: daisy, dandelion, roses, sunflowers, tulips. "
    'For 1000 everyday classes, pip install ".[train]" and choose the model `imagenet`.'
)


def find_models(choices: Sequence[ModelChoice]) -> dict[str, Path]:
    """Map model names to folders, in the order given. The default is the built-in model."""
    folders: dict[str, Path] = {}
    for folder in [_find(os.fspath(choice)) for choice in choices] or [BUILT_IN]:
        name = Path(os.path.abspath(folder)).name  # noqa: PTH100 (resolve() would rename a link such as `latest`)
        if folders.setdefault(name, folder) != folder:
            raise InvalidRequest(f"{folders[name]} and {folder} would both be called {name!r}: rename one")
    return folders


def require_train_extra(purpose: str) -> None:
    if not all(find_spec(package) for package in ("torch", "torchvision", "pooch", "timm")):
        raise AlexserveError(f'{purpose} needs PyTorch: in the alexserve checkout, run pip install ".[train]"')


def _find(choice: str) -> Path:
    folder = Path(os.path.expanduser(choice))  # noqa: PTH111 (Path.expanduser raises for an unknown `~user`)
    if is_model_folder(folder):
        return folder
    if choice == BUILT_IN.name:
        return BUILT_IN
    if choice == imagenet.NAME:
        return _converted(choice, cache_folder() / choice, lambda: str(imagenet.fetch_weights()))
    if choice.startswith(TIMM_PREFIX):
        return _converted(choice, _timm_folder(choice.removeprefix(TIMM_PREFIX)), lambda: choice)
    if folder.is_file():
        raise UnknownModel(f"{folder} is a file, and a model is a folder: `alexserve export` makes one from weights")
    if folder.is_dir():
        raise UnknownModel(f"{folder} is not a model folder: it has no {MANIFEST_FILE}")
    raise UnknownModel(
        f"there is no model {choice!r}: choose flowers, imagenet, timm:NAME, or a folder from `train` or `export`"
    )


def _timm_folder(name: str) -> Path:
    """Its last part is the model's name. A hash keeps apart the sources that end alike, and a local one's versions."""
    identity: list[object] = [name]
    if name.startswith("local-dir:"):
        local = Path(name.removeprefix("local-dir:")).resolve()
        identity = [local, *((file.name, file.stat().st_mtime_ns) for file in sorted(local.glob("*")))]
    last_part = re.split(r"[/\\:]", name.rstrip("/\\"))[-1].strip(".") or "timm"
    return cache_folder() / "timm" / hashlib.sha256(repr(identity).encode()).hexdigest()[:12] / last_part


def _converted(name: str, folder: Path, fetch_source: Callable[[], str]) -> Path:
    if is_model_folder(folder):
        return folder
    require_train_extra(f"The first use of `{name}`")
    from filelock import FileLock

    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not is_model_folder(folder):  # another process may have converted it while we waited
            _convert(fetch_source(), folder)
    return folder


def _convert(source: str, folder: Path) -> None:
    """Export in a subprocess, so that this process never imports torch or holds its memory."""
    log.info("Converting %s into %s. Only its first use takes this long.", source, folder)
    (folder / ONNX_FILE).unlink(missing_ok=True)  # an interrupted conversion may have left it
    command = [sys.executable, "-P", "-m", "alexserve", "export", source, "--out", str(folder)]
    done = subprocess.run(command, capture_output=True, text=True)
    last_line = done.stderr.strip().rpartition("\n")[2]
    if done.returncode:
        raise UnusableModel(f"converting {source} failed with status {done.returncode}: {last_line}")
    log.info("%s", last_line)
