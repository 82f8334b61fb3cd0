"""What can be asked about a picture. Each kind says which passes the head must run, and makes its answer from them."""

import secrets
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Generic, Literal, NamedTuple, TypeVar, get_args

from alexserve.engine.graph import Floats
from alexserve.engine.heatmap import heatmap, heatmap_box
from alexserve.engine.loading import LoadedModel
from alexserve.engine.masks import Passes
from alexserve.engine.probabilities import doubt_in, likeliest_first, mean_of_crops
from alexserve.engine.results import ExplainedResult, Prediction, Result, UncertainPrediction, UncertainResult
from alexserve.engine.trust import UNFAMILIAR_ABOVE, Trust
from alexserve.model.errors import InvalidRequest
from alexserve.model.geometry import Box
from alexserve.model.options import COVERAGE, SAMPLES, TOP_K, CropCount

Answer = TypeVar("Answer", covariant=True)


def seed_or_fresh(seed: int | None) -> int:
    return secrets.randbits(32) if seed is None else seed


class Seen(NamedTuple):
    """A picture, and what the network made of it."""

    filename: str | None
    square: Box
    logits: Floats
    """[passes, crops, classes]"""
    peaks: Floats


@dataclass(frozen=True)
class Question(Generic[Answer]):
    model: LoadedModel
    crops: CropCount
    top_k: int = TOP_K
    coverage: float = COVERAGE
    seed: int = field(default=0, kw_only=True)
    """Of any dropout masks."""

    def __post_init__(self) -> None:
        if self.crops not in get_args(CropCount):
            raise InvalidRequest(f"crops must be 10 or 1, not {self.crops!r}")
        if self.top_k < 1:
            raise InvalidRequest("top_k must be 1 or more")
        if not 0 < self.coverage < 1:
            raise InvalidRequest("coverage must be between 0 and 1, such as 0.9")
        if self._trust:
            # This refuses a coverage that the held-out images cannot vouch for.
            self._trust.thresholds(self.coverage, len(self.model.manifest.labels))

    @property
    def passes(self) -> Passes:
        return Passes(self.crops)

    def answer(self, seen: Seen) -> Answer:
        raise NotImplementedError

    @property
    def _trust(self) -> Trust | None:
        return self.model.trust.get(self.crops)

    def _probabilities(self, logits: Floats) -> Floats:
        return mean_of_crops(logits, self._trust.fit.temperature if self._trust else 1)

    def _predictions(self, probabilities: Floats) -> list[Prediction]:
        return [Prediction(index=i, label=label, probability=p) for i, label, p in self.likeliest(probabilities)]

    def result(self, seen: Seen) -> Result:
        """The ordinary answer. `seen` may have more crops than were asked for."""
        logits = seen.logits[0, : self.crops]
        probabilities = self._probabilities(logits)
        result = Result(filename=seen.filename, predictions=self._predictions(probabilities))
        if trust := self._trust:
            members = trust.prediction_set(probabilities, self.coverage)
            result.prediction_set = [self.model.manifest.labels[index] for index in members]
            result.novelty = trust.novelty(seen.peaks[: self.crops], logits)
            result.unfamiliar = result.novelty > UNFAMILIAR_ABOVE
        return result

    def likeliest(self, probabilities: Floats) -> list[tuple[int, str, float]]:
        """The index, label and probability of the `top_k` likeliest."""
        labels, best = self.model.manifest.labels, likeliest_first(probabilities, self.top_k)
        return [(index, labels[index], float(probabilities[index])) for index in best]


class Predict(Question[Result]):
    def answer(self, seen: Seen) -> Result:
        return self.result(seen)


class Probabilities(Question[Floats]):
    """Every class's probability as one array, which costs no object for each class."""

    def answer(self, seen: Seen) -> Floats:
        return self._probabilities(seen.logits[0])


@dataclass(frozen=True)
class Uncertainty(Question[UncertainResult]):
    samples: int = SAMPLES

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model.manifest.architecture.dropout:
            raise InvalidRequest(f"{self.model.name} was trained without dropout, so there is none to sample")
        if self.samples < 2:
            raise InvalidRequest("samples must be 2 or more: one sample has no spread")
        if self.seed < 0:
            raise InvalidRequest("seed must not be negative")

    @property
    def passes(self) -> Passes:
        return Passes(self.crops, self.samples)

    def answer(self, seen: Seen) -> UncertainResult:
        # The prediction set and the novelty come from the ordinary pass, which is what was calibrated.
        ordinary, samples = self.result(seen), self._probabilities(seen.logits[1:])
        guesses = self._predictions(samples.mean(axis=0))
        spreads = samples[:, [guess.index for guess in guesses]].std(axis=0).tolist()
        ordinary.predictions = [
            UncertainPrediction(**vars(guess), std=std) for guess, std in zip(guesses, spreads, strict=True)
        ]
        return UncertainResult(**vars(ordinary), **doubt_in(samples)._asdict(), seed=self.seed)


@dataclass(frozen=True)
class Explain(Question[ExplainedResult]):
    crops: Literal[1] = 1
    label: str | None = None
    """By default, the likeliest."""

    def __post_init__(self) -> None:
        super().__post_init__()
        labels = self.model.manifest.labels
        if self.label is not None and self.label not in labels:
            nearest = get_close_matches(self.label[:100], labels, cutoff=0)
            raise InvalidRequest(f"{self.model.name} has no label {self.label!r}: the nearest are {nearest}")

    @property
    def passes(self) -> Passes:
        return Passes(self.crops, blanks=True)

    def answer(self, seen: Seen) -> ExplainedResult:
        result, labels = self.result(seen), self.model.manifest.labels
        index = result.predictions[0].index if self.label is None else labels.index(self.label)
        heat, box = heatmap(seen.logits[1:, 0], index), heatmap_box(seen.square)
        return ExplainedResult(**vars(result), explained=labels[index], heatmap=heat, box=box)
