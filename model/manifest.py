"""The model folder: `model.onnx`, and the `manifest.json` that describes it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from io import BufferedReader
from pathlib import Path
from typing import Final, Literal

from pydantic import Field, JsonValue, PositiveFloat, ValidationError

from alexserve.model.architecture import Architecture, Record
from alexserve.model.calibration import Calibration
from alexserve.model.errors import UnusableModel, first_fault

FORMAT_VERSION: Final = 3
"""Earlier versions lack some of the fields that have defaults."""
MANIFEST_FILE: Final = "manifest.json"
ONNX_FILE: Final = "model.onnx"
BUILT_IN: Final = Path(str(files("alexserve") / "flowers"))


class Preprocessing(Record):
    """Scale the short side to `resize`, cut crops of `crop`, then take (pixel / 255 - mean) / std in RGB order."""

    resize: Literal[256] = 256
    crop: Literal[224] = 224
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)


class PrecisionCheck(Record):
    """How far a reduced precision moved the answers from fp32's. Distances are total variation, from 0 to 1."""

    passed: bool
    checked_on: Literal["held-out", "generated"]
    pictures: int
    mean_distance: float
    percentile_99_distance: float
    top1_loss: float | None


class Int8(Record):
    ranges: dict[str, PositiveFloat]
    """The largest activation that each convolution and each normalisation is expected to give."""
    check: PrecisionCheck


class _Versioned(Record):
    format_version: int = Field(ge=1)


class Manifest(_Versioned):
    labels: tuple[str, ...] = Field(min_length=2)
    wordnet_ids: tuple[str, ...]
    """For ImageNet's labels. Otherwise empty."""
    preprocessing: Preprocessing
    architecture: Architecture
    provenance: dict[str, JsonValue]
    onnx_sha256: str
    int8: Int8 | None
    """None for tanh, as the int8 graphs take no negative activations."""
    fp16: PrecisionCheck | None = None
    calibration: Calibration | None


def is_model_folder(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).is_file()


def read_manifest(folder: Path) -> Manifest:
    with _opened(folder / MANIFEST_FILE) as file:
        text = file.read().decode("utf-8-sig", errors="replace")
    try:
        require_known_format(_Versioned.model_validate_json(text).format_version, FORMAT_VERSION, folder)
        return Manifest.model_validate_json(text)
    except ValidationError as error:
        raise UnusableModel(f"{folder / MANIFEST_FILE} is damaged: {first_fault(error)}") from error


def read_onnx(folder: Path, manifest: Manifest) -> bytes:
    """The bytes that are returned are the ones that were checked, even if the file is replaced meanwhile."""
    with _opened(folder / ONNX_FILE) as file:
        content = file.read()
    _require_hash(hashlib.sha256(content).hexdigest(), folder, manifest)
    return content


def verify_onnx(folder: Path, manifest: Manifest) -> None:
    """Check the file without holding it in memory."""
    with _opened(folder / ONNX_FILE) as file:
        _require_hash(hashlib.file_digest(file, "sha256").hexdigest(), folder, manifest)


def _require_hash(sha256: str, folder: Path, manifest: Manifest) -> None:
    if sha256 != manifest.onnx_sha256:
        raise UnusableModel(f"{folder / ONNX_FILE} is damaged, or is not the file that its manifest describes")


@contextmanager
def _opened(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise UnusableModel(f"{path.parent} is not a whole model folder: {path}: {error.strerror}") from error


def require_known_format(version: int, newest_known: int, path: Path) -> None:
    if version > newest_known:
        raise UnusableModel(
            f"{path} has format version {version}, and this alexserve reads up to {newest_known}: upgrade alexserve"
        )
