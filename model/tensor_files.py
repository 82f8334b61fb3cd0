"""Reading PyTorch and safetensors files without running any code that they hold."""

from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any, Final
from zipfile import ZipFile, is_zipfile

import safetensors.torch
import torch

from alexserve.errors import UnusableModel, one_line

_ADVICE: Final = "save the weights with torch.save(model.state_dict(), FILE)"
_COMMON_CLASSES: Final = {
    "argparse.Namespace",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
    "numpy.dtype",
    "numpy.ndarray",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
}
"""For files from before PyTorch 1.6, whose classes cannot be listed."""


class _Placeholder:
    """Stands in for a class that a checkpoint names, such as its options or a NumPy scalar, and does nothing."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _DictPlaceholder:
    """The same for a kind of dict, as PyTorch's safe unpickler sets items only on a real one."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _ListPlaceholder:
    def __new__(cls, *_: object) -> Any:
        return []


def _placeholder_for(name: str) -> type:
    if name.lower().endswith(("dict", "cfgnode")):
        return _DictPlaceholder
    return _ListPlaceholder if name == "collections.deque" else _Placeholder


def load_without_running_code(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise UnusableModel(f"{path} is a Git LFS pointer, not the weights themselves: run `git lfs pull`")
    if head[8:9] == b"{" and not head.startswith(b"PK\3\4"):  # a header's length, and then its JSON
        try:
            return safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise UnusableModel(f"{path} is a damaged safetensors file: {one_line(error)}") from error

    classes = set(_COMMON_CLASSES)
    with suppress(Exception):  # the load below reports what is wrong
        classes.update(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    try:
        with (
            torch.serialization.safe_globals([(_placeholder_for(name), name) for name in classes]),
            path.open("rb") as file,
        ):
            content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises many exception types
        raise UnusableModel(f"{path} {_why_unreadable(path, head)}") from error
    if not isinstance(content, dict):
        raise UnusableModel(f"{path} holds a whole model or another object, and pickled code is never run: {_ADVICE}")
    return content


def _why_unreadable(path: Path, head: bytes) -> str:
    if is_zipfile(path):
        with suppress(Exception), ZipFile(path) as archive:
            names = {Path(name).name for name in archive.namelist()}
            if "constants.pkl" in names:
                return f"is a TorchScript program, which is never run: load it with torch.jit.load, and {_ADVICE}"
            if "data.pkl" not in names:
                return "is an archive, but not one that torch.save wrote: unpack it, and name the file of weights"
            if archive.testzip() is None:
                return f"needs more than PyTorch's safe loader allows, and pickled code is never run: {_ADVICE}"
    if head.startswith(b"PK\3\4") or not head:
        return "is damaged or incomplete"
    if head.startswith(b"\x80"):
        return f"is incomplete, or is a pickle that cannot be read without running pickled code: {_ADVICE}"
    return "is neither a PyTorch file nor a safetensors file"
