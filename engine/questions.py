"""What can be asked about a picture. Each kind says which rows the head must run, and makes its answer from them."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Generic, Literal, NamedTuple, TypeVar, get_args

from alexserve.engine.graph import Floats
from alexserve.engine.heatmap import heatmap, heatmap_box, with_each_cell_blanked
from alexserve.engine.loading import LoadedModel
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
    """A picture after the convolutions."""

    filename: str | None
    square: Box
    features: Floats


class HeadWork(NamedTuple, Generic[Answer]):
    rows: Floats
    conclude: Callable[[Floats], Answer]
    """Given logits [1 + samples, rows, classes]."""
    samples: int = 0
    seed: int = 0


@dataclass(frozen=True)
class Question(Generic[Answer]):
    model: LoadedModel
    crops: CropCount
    top_k: int = TOP_K
    coverage: float = COVERAGE

    def __post_init__(self) -> None:
        if self.crops not in get_args(CropCount):
            raise InvalidRequest(f"crops must be 10 or 1, not {self.crops!r}")
        if self.top_k < 1:
            raise InvalidRequest("top_k must be 1 or more")
        if not 0 < self.coverage < 1:
            raise InvalidRequest("coverage must be between 0 and 1, such as 0.9")
        if self._trust:
            self._trust.threshold(self.coverage)  # refuses a coverage that the held-out pictures cannot vouch for

    def work_for(self, seen: Seen) -> HeadWork[Answer]:
        raise NotImplementedError

    @property
    def _trust(self) -> Trust | None:
        return self.model.trust.get(self.crops)

    def _probabilities(self, logits: Floats) -> Floats:
        return mean_of_crops(logits, self._trust.fit.temperature if self._trust else 1)

    def _predictions(self, probabilities: Floats, ranking: list[int]) -> list[Prediction]:
        labels, best = self.model.manifest.labels, ranking[: self.top_k]
        return [Prediction(index=index, label=labels[index], probability=float(probabilities[index])) for index in best]

    def result(self, seen: Seen, logits: Floats) -> Result:
        """The ordinary answer, from each crop's logits."""
        probabilities = self._probabilities(logits)
        ranking = likeliest_first(probabilities)
        result = Result(filename=seen.filename, predictions=self._predictions(probabilities, ranking))
        if trust := self._trust:
            members = ranking[: trust.set_size(probabilities, self.coverage)]
            result.prediction_set = [self.model.manifest.labels[index] for index in members]
            result.novelty = trust.novelty(seen.features, logits)
            result.unfamiliar = result.novelty > UNFAMILIAR_ABOVE
        return result


class Predict(Question[Result]):
    def work_for(self, seen: Seen) -> HeadWork[Result]:
        return HeadWork(seen.features, lambda logits: self.result(seen, logits[0]))


class Probabilities(Question[Floats]):
    """Every class's probability as one array, which costs no object for each class."""

    def work_for(self, seen: Seen) -> HeadWork[Floats]:
        return HeadWork(seen.features, lambda logits: self._probabilities(logits[0]))

    def likeliest(self, probabilities: Floats) -> list[tuple[int, str, float]]:
        """The index, label and probability of the `top_k` likeliest."""
        labels, best = self.model.manifest.labels, likeliest_first(probabilities)[: self.top_k]
        return [(index, labels[index], float(probabilities[index])) for index in best]


@dataclass(frozen=True)
class Uncertainty(Question[UncertainResult]):
    samples: int = SAMPLES
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model.manifest.architecture.dropout:
            raise InvalidRequest(f"{self.model.name} was trained without dropout, so there is none to sample")
        if self.samples < 2:
            raise InvalidRequest("samples must be 2 or more: one sample has no spread")
        if self.seed < 0:
            raise InvalidRequest("seed must not be negative")

    def work_for(self, seen: Seen) -> HeadWork[UncertainResult]:
        def conclude(logits: Floats) -> UncertainResult:
            # The prediction set and the novelty come from the ordinary pass, which is what was calibrated.
            ordinary, samples = self.result(seen, logits[0]), self._probabilities(logits[1:])
            mean = samples.mean(axis=0)
            ordinary.predictions = [
                UncertainPrediction(**vars(guess), std=float(samples[:, guess.index].std()))
                for guess in self._predictions(mean, likeliest_first(mean))
            ]
            return UncertainResult(**vars(ordinary), **doubt_in(samples)._asdict(), seed=self.seed)

        return HeadWork(seen.features, conclude, self.samples, self.seed)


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

    def work_for(self, seen: Seen) -> HeadWork[ExplainedResult]:
        def conclude(logits: Floats) -> ExplainedResult:
            result, labels = self.result(seen, logits[0, :1]), self.model.manifest.labels
            index = result.predictions[0].index if self.label is None else labels.index(self.label)
            heat, box = heatmap(logits[0], index), heatmap_box(seen.square)
            return ExplainedResult(**vars(result), explained=labels[index], heatmap=heat, box=box)

        return HeadWork(with_each_cell_blanked(seen.features), conclude)
