"""The model folder: `model.onnx`, and the `manifest.json` that describes it."""

import base64
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from io import BufferedReader, BytesIO
from pathlib import Path
from typing import Annotated, Final, Literal, Self

import numpy as np
import onnx
from onnx import numpy_helper
from pydantic import (
    Discriminator,
    Field,
    JsonValue,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    Tag,
    ValidationError,
    model_validator,
)

from alexserve.errors import UnusableModel, first_fault
from alexserve.images.preprocessing import CROP_SIZE, IMAGE_SIZE, Preprocessing
from alexserve.model.architecture import Architecture, Weights
from alexserve.options import CropCount, Precision
from alexserve.storage import Record, require_known_format

EXTRA_PROBE_INPUTS: Final = 3
"""The probe's inputs after the channels: k-NN distance, top logit minus the mean, and a constant 1."""
FORMAT_VERSION: Final = 4
"""Earlier versions lack some of the fields that have defaults."""
MANIFEST_FILE: Final = "manifest.json"
ONNX_FILE: Final = "model.onnx"
BUILT_IN: Final = Path(str(files("alexserve") / "flowers"))


def _unpack(value: object) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    return np.lib.format.read_array(BytesIO(base64.b64decode(str(value), validate=True)), allow_pickle=False)


def _pack(array: np.ndarray) -> str:
    np.save(file := BytesIO(), array)
    return base64.b64encode(file.getvalue()).decode()


Array = Annotated[np.ndarray, PlainValidator(_unpack), PlainSerializer(_pack)]
"""Stored as an .npy file in base64."""


class Fit(Record):
    """The calibration for one precision and crop count. Each combination gives slightly different outputs."""

    precision: Precision
    crops: CropCount
    temperature: PositiveFloat
    true_label_probabilities: Array
    """Each held-out image's probability for its true label, after temperature scaling, in ascending order."""
    strangeness: Array
    """Each held-out image's `ood_score`, measured without the image itself, in ascending order."""
    true_classes: Array | None = None
    """The class of each of `true_label_probabilities`. Without them, coverage is only an average over classes."""
    probe: Array | None = None
    """Logistic regression weights that separate `--other` images from held-out ones. None without `--other`."""


class Calibration(Record):
    pictures: int
    fits: tuple[Fit, ...]
    embeddings: Array
    """[images, channels]"""
    other_images: int = 0
    """How many images from outside the classes the probes were fitted on, generated ones included."""

    @model_validator(mode="after")
    def _check_arrays(self) -> Self:
        if self.embeddings.ndim != 2:
            raise ValueError("the embeddings must be a matrix")
        for fit in self.fits:
            for array in (self.embeddings, fit.true_label_probabilities, fit.strangeness, fit.true_classes):
                _require_finite(array, self.pictures)
            _require_finite(fit.probe, self.embeddings.shape[1] + EXTRA_PROBE_INPUTS)
        return self


def _require_finite(array: np.ndarray | None, length: int) -> None:
    if array is not None and (array.shape[:1] != (length,) or not np.isfinite(array).all()):
        raise ValueError(f"an array must have {length} finite entries")


class PrecisionCheck(Record):
    """How far a reduced precision moved the answers from fp32's. Distances are total variation, from 0 to 1."""

    passed: bool
    checked_on: Literal["held-out", "generated"]
    pictures: int
    mean_distance: float
    percentile_99_distance: float
    top1_loss: float | None


Activations = dict[str, Array]
"""For values in a graph, each channel's minimum, maximum and mean: [3, channels]."""


class Quantisation(Record):
    """What int8 graphs are built from, besides the weights. An AlexNet has `ranges`, and others have the rest."""

    ranges: dict[str, PositiveFloat] = Field(default_factory=dict)
    """The largest activation that each convolution and each normalisation is expected to give."""
    activations: Activations = Field(default_factory=dict)
    equalisation: float = Field(default=0.5, ge=0, le=1)
    """How far the later layers' channels are scaled towards equal ranges."""
    float_layers: NonNegativeInt = 0
    """How many of the first layers stay in float."""
    limit_pairs: bool = False
    """Whether the weights are scaled so that even a CPU without VNNI cannot saturate: see `quantisation._scales`."""


class Int8(Quantisation):
    check: PrecisionCheck


class OnnxNetwork(Record):
    """A network that is not an AlexNet, so that only `model.onnx` describes its layers."""

    name: str
    multiplications: NonNegativeInt
    """For one crop, roughly."""
    dropout: float = Field(ge=0, lt=1)
    """The rate just before the last layer."""


class _Versioned(Record):
    format_version: int = Field(ge=1)


def _kind_of_network(stored: object) -> str:
    return "onnx" if isinstance(stored, OnnxNetwork) or (isinstance(stored, dict) and "name" in stored) else "alexnet"


class Manifest(_Versioned):
    labels: tuple[str, ...] = Field(min_length=2)
    wordnet_ids: tuple[str, ...]
    """For ImageNet's labels. Otherwise empty."""
    preprocessing: Preprocessing
    architecture: Annotated[
        Annotated[Architecture, Tag("alexnet")] | Annotated[OnnxNetwork, Tag("onnx")], Discriminator(_kind_of_network)
    ]
    provenance: dict[str, JsonValue]
    onnx_sha256: str
    int8: Int8 | None
    """None if there are no int8 graphs for this network, such as an AlexNet with tanh."""
    fp16: PrecisionCheck | None = None
    calibration: Calibration | None

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        sizes = self.preprocessing.resize, self.preprocessing.crop
        if isinstance(self.architecture, Architecture) and sizes != (IMAGE_SIZE, CROP_SIZE):
            raise ValueError(f"an AlexNet takes crops of {CROP_SIZE} from images of {IMAGE_SIZE}")
        return self

    @property
    def version(self) -> str:
        """A short hash of all that decides the answers. Fields that later formats add do not change it."""
        content = self.model_dump_json(exclude={"format_version", "provenance"}, exclude_unset=True)
        return hashlib.sha256(content.encode()).hexdigest()[:12]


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
    """Read `model.onnx` and check its hash. The same bytes are hashed and returned, even if the file changes."""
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
        raise UnusableModel(f"{path.parent} is not a complete model folder: {path}: {error.strerror}") from error


def weights_in(onnx_model: bytes) -> Weights:
    initializers = onnx.load_from_string(onnx_model).graph.initializer
    del onnx_model  # or there would be three copies of the weights at once
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in initializers}
