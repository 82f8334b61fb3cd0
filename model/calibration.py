"""What a manifest keeps of the held-out pictures."""

import base64
from io import BytesIO
from typing import Annotated, Self

import numpy as np
from pydantic import PlainSerializer, PlainValidator, PositiveFloat, model_validator

from alexserve.model.architecture import Record
from alexserve.model.options import CropCount, Precision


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


class Calibration(Record):
    pictures: int
    fits: tuple[Fit, ...]
    embeddings: Array
    """[pictures, channels]"""

    @model_validator(mode="after")
    def _arrays_are_whole(self) -> Self:
        scores = [array for fit in self.fits for array in (fit.true_label_probabilities, fit.strangeness)]
        if not all(len(array) == self.pictures and np.isfinite(array).all() for array in [self.embeddings, *scores]):
            raise ValueError("each array must have a finite entry for each picture")
        return self
