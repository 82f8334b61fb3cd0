"""The kinds of request. A task says which passes to run, and builds its answer from their output."""

import secrets
from abc import ABC, abstractmethod
from difflib import get_close_matches
from typing import Generic, NamedTuple, TypeVar

from alexserve.engine.backends.interface import Floats, Passes
from alexserve.engine.calibrator import UNFAMILIAR_ABOVE, embedding
from alexserve.engine.loading import LoadedModel
from alexserve.engine.probabilities import heatmap, mean_of_crops, top_k_indices, uncertainty_metrics
from alexserve.engine.results import (
    EmbeddingResult,
    ExplainedResult,
    Prediction,
    Result,
    UncertainPrediction,
    UncertainResult,
)
from alexserve.errors import InvalidRequest
from alexserve.images.preprocessing import Box, Pixels
from alexserve.options import CropOptions, ExplainOptions, LabelOptions, PredictOptions, UncertaintyOptions

Answer = TypeVar("Answer", covariant=True)


class ImageOutput(NamedTuple):
    """The network's output for an image, with the image's name and the square that was classified."""

    filename: str | None
    square: Box
    logits: Floats
    """[passes, crops, classes]"""
    pooled_features: Floats
    pixels: Pixels
    """The square's."""


class Task(ABC, Generic[Answer]):
    seed = 0
    """The seed for the dropout masks, if the task has any."""

    def __init__(self, model: LoadedModel, options: CropOptions) -> None:
        self.model, self.options, self.passes = model, options, Passes(options.crops)

    @abstractmethod
    def answer(self, output: ImageOutput) -> Answer: ...


class Embed(Task[EmbeddingResult]):
    def __init__(self, model: LoadedModel, options: CropOptions) -> None:
        super().__init__(model, options)
        self.passes = Passes(options.crops, features_only=True)

    def answer(self, output: ImageOutput) -> EmbeddingResult:
        vector = embedding(output.pooled_features)
        if not vector.any():  # no unit fired, so no direction is better than another
            vector += len(vector) ** -0.5
        return EmbeddingResult(filename=output.filename, embedding=vector.tolist())


class LabelTask(Task[Answer]):
    options: LabelOptions

    def __init__(self, model: LoadedModel, options: LabelOptions) -> None:
        super().__init__(model, options)
        self._calibrator = model.calibrators.get(options.crops)

    def top_k(self, probabilities: Floats) -> list[tuple[int, str, float]]:
        """The index, label and probability of the likeliest classes."""
        best = top_k_indices(probabilities, self.options.top_k)
        return [(index, self.model.labels[index], float(probabilities[index])) for index in best]

    def probabilities(self, logits: Floats) -> Floats:
        return mean_of_crops(logits, self._calibrator.fit.temperature if self._calibrator else 1)


class Probabilities(LabelTask[Floats]):
    """All class probabilities as one array, which avoids building an object per class."""

    def answer(self, output: ImageOutput) -> Floats:
        return self.probabilities(output.logits[0])


class Predict(LabelTask[Result]):
    def __init__(self, model: LoadedModel, options: PredictOptions) -> None:
        super().__init__(model, options)
        self._coverage = options.coverage
        if self._calibrator:  # fail early if there were too few held-out images for this coverage
            self._calibrator.thresholds(options.coverage, len(model.labels))

    def answer(self, output: ImageOutput) -> Result:
        """`output` may have more crops and passes than this task asks for."""
        return self.result(output, self.probabilities(output.logits[0, : self.passes.crops]))

    def result(self, output: ImageOutput, probabilities: Floats) -> Result:
        crops = self.passes.crops
        predictions = [Prediction(index=i, label=label, probability=p) for i, label, p in self.top_k(probabilities)]
        result = Result(filename=output.filename, predictions=predictions)
        if calibrator := self._calibrator:
            members = calibrator.prediction_set(probabilities, self._coverage)
            result.prediction_set = [self.model.labels[index] for index in members]
            result.novelty = calibrator.novelty(output.pooled_features[:crops], output.logits[0, :crops])
            result.unfamiliar = result.novelty > UNFAMILIAR_ABOVE
        return result


class Uncertainty(LabelTask[UncertainResult]):
    def __init__(self, model: LoadedModel, options: UncertaintyOptions) -> None:
        super().__init__(model, options)
        self._predict = Predict(model, options)
        if not model.backend.has_dropout:
            raise InvalidRequest(f"{model.name} was exported or trained without dropout, so there is none to sample")
        self.passes = Passes(options.crops, options.samples)
        self.seed = secrets.randbits(32) if options.seed is None else options.seed

    def answer(self, output: ImageOutput) -> UncertainResult:
        # The prediction set and the novelty come from the ordinary pass, which is what was calibrated.
        ordinary, samples = self._predict.answer(output), self.probabilities(output.logits[1:])
        best = self.top_k(samples.mean(axis=0))
        stds = samples[:, [index for index, _, _ in best]].std(axis=0).tolist()
        ordinary.predictions = [
            UncertainPrediction(index=index, label=label, probability=mean, std=std)
            for (index, label, mean), std in zip(best, stds, strict=True)
        ]
        return UncertainResult(**vars(ordinary), **uncertainty_metrics(samples)._asdict(), seed=self.seed)


class Explain(LabelTask[ExplainedResult]):
    def __init__(self, model: LoadedModel, options: ExplainOptions) -> None:
        super().__init__(model, options := options.model_copy(update={"crops": 1}))
        self._predict, self._label = Predict(model, options), options.label
        if model.backend.heatmap_span is None:
            raise InvalidRequest(f"{model.name} makes no heat maps: its last layers do not read a grid of features")
        if options.label and options.label not in model.labels:
            nearest = get_close_matches(options.label[:100], model.labels, cutoff=0)
            raise InvalidRequest(f"{model.name} has no label {options.label!r}: the nearest are {nearest}")
        self.passes, self._margin = Passes(1, heatmap=True), (1 - model.backend.heatmap_span) / 2

    def answer(self, output: ImageOutput) -> ExplainedResult:
        result, labels = self._predict.answer(output), self.model.labels
        index = labels.index(self._label) if self._label else result.predictions[0].index
        left, top, right, bottom = output.square
        dx, dy = self._margin * (right - left), self._margin * (bottom - top)
        box = round(left + dx, 2), round(top + dy, 2), round(right - dx, 2), round(bottom - dy, 2)
        heat = heatmap(output.logits[1:, 0], index)
        return ExplainedResult(**vars(result), explained=labels[index], heatmap=heat, box=box)
