"""The result for one image. Python, `alexserve predict` and the HTTP API all use these types."""

from collections.abc import Sequence
from typing import TypeVar

from pydantic import BaseModel, ConfigDict

from alexserve.errors import AlexserveError, TooLarge, UnreadableImage
from alexserve.images.preprocessing import Box

T = TypeVar("T")


class Prediction(BaseModel):
    index: int
    label: str
    probability: float


class Result(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)

    filename: str | None
    predictions: Sequence[Prediction]
    """The likeliest first."""
    prediction_set: list[str] | None = None
    """Holds the true label as often as `coverage` asks. This and the next two are None for an uncalibrated model."""
    novelty: float | None = None
    """The fraction of held-out images that look more familiar than this one."""
    unfamiliar: bool | None = None

    @property
    def label(self) -> str:
        """The likeliest label."""
        return self.predictions[0].label

    @property
    def probability(self) -> float:
        """The probability of the likeliest label."""
        return self.predictions[0].probability


class UncertainPrediction(Prediction):
    std: float


class UncertainResult(Result):
    predictions: Sequence[UncertainPrediction]
    """Sorted by mean probability over the dropout samples."""
    entropy: float
    mutual_information: float
    variation_ratio: float
    seed: int


class ExplainedResult(Result):
    explained: str
    """The label that the heat map is for."""
    heatmap: list[list[float]]
    """Values from 0 to 1, row by row from the top."""
    box: Box
    """What the heat map covers, in pixels of the upright image: left, top, right, bottom."""


class EmbeddingResult(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    filename: str | None
    embedding: list[float]
    """It has unit length, so the dot product of two is their cosine similarity."""


class Problem(BaseModel):
    code: str
    detail: str

    @classmethod
    def of(cls, error: AlexserveError) -> "Problem":
        return cls(code=error.code, detail=str(error))


class Failure(BaseModel):
    """Takes the place of a `Result` when one of several images cannot be read."""

    filename: str | None
    error: Problem


def result_or_failure(filename: str | None, outcome: T | Exception) -> T | Failure:
    """Turn an error caused by the image into a `Failure`. Raise any other error."""
    if isinstance(outcome, UnreadableImage | TooLarge):
        return Failure(filename=filename, error=Problem.of(outcome))
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
