"""What a manifest keeps of the held-out pictures."""

import base64
from io import BytesIO
from typing import Annotated, Final, Self

import numpy as np
from pydantic import PlainSerializer, PlainValidator, PositiveFloat, model_validator

from alexserve.model.architecture import Record
from alexserve.model.options import CropCount, Precision

EXTRA_PROBE_INPUTS: Final = 3
"""Besides one for each channel: the distance to the nearest held-out images, the top logit's lead, and a 1."""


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
    """Each way of serving a model gives slightly different answers, so each is calibrated by itself."""

    precision: Precision
    crops: CropCount
    temperature: PositiveFloat
    true_label_probabilities: Array
    """Ascending, and after the temperature."""
    strangeness: Array
    """Ascending. Each picture's is measured against the others."""
    true_classes: Array | None = None
    """The class of each of `true_label_probabilities`. Without them, coverage is only an average over classes."""
    probe: Array | None = None
    """The weights of a logistic regression that tells other images from these, if it was given any."""


class Calibration(Record):
    pictures: int
    fits: tuple[Fit, ...]
    embeddings: Array
    """[pictures, channels]"""
    other_images: int = 0
    """How many images from outside the classes the probes were fitted on, generated ones included."""

    @model_validator(mode="after")
    def _arrays_are_whole(self) -> Self:
        if self.embeddings.ndim != 2:
            raise ValueError("the embeddings must be a matrix")
        for fit in self.fits:
            for array in (self.embeddings, fit.true_label_probabilities, fit.strangeness, fit.true_classes):
                _require_whole(array, self.pictures)
            _require_whole(fit.probe, self.embeddings.shape[1] + EXTRA_PROBE_INPUTS)
        return self


def _require_whole(array: np.ndarray | None, length: int) -> None:
    if array is not None and (array.shape[:1] != (length,) or not np.isfinite(array).all()):
        raise ValueError(f"an array must have {length} finite entries")
