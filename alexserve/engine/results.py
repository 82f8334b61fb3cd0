"""The result for one image. Python, `alexserve predict` and the HTTP API all use these types."""

from typing import TypeVar

from pydantic import BaseModel, ConfigDict

from alexserve.display import Displayed, bar_chart, heat_grid, paragraphs
from alexserve.errors import AlexserveError, TooLarge, UnreadableImage
from alexserve.images.preprocessing import Box

T = TypeVar("T")


class Prediction(BaseModel):
    index: int
    label: str
    probability: float

    def percentage(self) -> str:
        return f"{self.probability:6.1%}"


class Result(Displayed):
    model_config = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)

    predictions: list[Prediction]  # pydantic would check and write a Sequence in Python, which is slow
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

    def summary(self) -> list[str]:
        ranking = [f"{each.percentage()}  {each.label}" for each in self.predictions]
        return [*self._doubts(), *ranking, *self._details()]

    def _doubts(self) -> list[str]:
        if self.unfamiliar:
            return ["unfamiliar: not like the images that this model knows"]
        size = len(self.prediction_set or ())
        return [f"torn between {size} labels"] if size > 1 else []

    def _details(self) -> list[str]:
        return []

    def _html(self) -> str:
        ranking = bar_chart((each.label, each.probability, each.percentage()) for each in self.predictions)
        return paragraphs(self._doubts()) + ranking + paragraphs(self._details())


class UncertainPrediction(Prediction):
    std: float

    def percentage(self) -> str:
        return f"{super().percentage()} +/- {self.std:5.1%}"


class UncertainResult(Result):
    predictions: list[UncertainPrediction]  # type: ignore[assignment]
    """Sorted by mean probability over the dropout samples."""
    entropy: float
    mutual_information: float
    variation_ratio: float
    seed: int

    def _details(self) -> list[str]:
        return [f"entropy {self.entropy:.3f}, mutual information {self.mutual_information:.3f}, seed {self.seed}"]


class ExplainedResult(Result):
    explained: str
    """The label that the heat map is for."""
    heatmap: list[list[float]]
    """Values from 0 to 1, row by row from the top."""
    box: Box
    """What the heat map covers, in pixels of the upright image: left, top, right, bottom."""

    def _details(self) -> list[str]:
        return [f"heat map for {self.explained}"]

    def _html(self) -> str:
        return super()._html() + heat_grid(self.heatmap)


class EmbeddingResult(Displayed):
    model_config = ConfigDict(use_attribute_docstrings=True)

    embedding: list[float]
    """It has unit length, so the dot product of two is their cosine similarity."""

    def summary(self) -> list[str]:
        start = ", ".join(f"{value:.3f}" for value in self.embedding[:3])
        return [f"{len(self.embedding)} numbers: {start}, ..."]


class Problem(BaseModel):
    code: str
    detail: str

    @classmethod
    def of(cls, error: AlexserveError) -> "Problem":
        return cls(code=error.code, detail=str(error))

    def as_exception(self) -> AlexserveError:
        """The inverse of `of`. A code that only the server has a class for gives a plain `AlexserveError`."""
        kinds = {kind.code: kind for kind in AlexserveError.__subclasses__()}
        error = kinds.get(self.code, AlexserveError)(self.detail)
        error.code = self.code
        return error


class Failure(Displayed):
    """Takes the place of a `Result` when one of several images cannot be read."""

    error: Problem

    def summary(self) -> list[str]:
        return [f"error: {self.error.detail}"]


def result_or_failure(filename: str | None, outcome: T | Exception) -> T | Failure:
    """Turn an error caused by the image into a `Failure`. Raise any other error."""
    if isinstance(outcome, UnreadableImage | TooLarge):
        return Failure(filename=filename, error=Problem.of(outcome))
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
