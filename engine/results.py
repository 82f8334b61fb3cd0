"""What is said of one picture: the same in Python, in `alexserve predict` and over HTTP."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from alexserve.engine.graph import Floats
from alexserve.model.errors import AlexserveError, TooLarge, UnreadableImage


class Prediction(BaseModel):
    index: int
    label: str
    probability: float


class Result(BaseModel):
    filename: str | None
    predictions: list[Prediction]
    """The likeliest first."""

    @property
    def label(self) -> str:
        """The likeliest label."""
        return self.predictions[0].label


class Problem(BaseModel):
    code: str
    detail: str

    @classmethod
    def of(cls, error: AlexserveError) -> "Problem":
        return cls(code=error.code, detail=str(error))


class Failure(BaseModel):
    """In place of a `Result`, for a bad picture among several."""

    filename: str | None
    error: Problem


def top_predictions(probabilities: Floats, labels: Sequence[str], top_k: int) -> list[Prediction]:
    ranked = np.argsort(-probabilities, kind="stable")[:top_k].tolist()
    return [Prediction(index=index, label=labels[index], probability=float(probabilities[index])) for index in ranked]


def result_or_failure(filename: str | None, outcome: Result | Exception) -> Result | Failure:
    """Raises any error that is not the picture's own fault."""
    if isinstance(outcome, UnreadableImage | TooLarge):
        return Failure(filename=filename, error=Problem.of(outcome))
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
