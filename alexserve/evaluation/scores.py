"""The metrics of an evaluation, computed from its per-image results."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Final, NamedTuple

import numpy as np
from pydantic import BaseModel

from alexserve.evaluation.evaluator import Evaluation, SampleResult

_BINS: Final = 15
_FRACTIONS_ANSWERED: Final = (0.9, 0.75, 0.5)


class Scores(BaseModel):
    """Fractions, except the set size. The last three are None for a model that is not calibrated."""

    top1: float
    top5: float
    balanced_accuracy: float
    macro_f1: float
    ece: float
    coverage: float | None
    mean_set_size: float | None
    unfamiliar: float | None


class ClassScore(BaseModel):
    index: int
    label: str
    images: int
    top1: float
    """The class's recall."""
    precision: float | None
    """None if the class was never predicted."""
    coverage: float | None


class Threshold(BaseModel):
    """The result of answering only when the top probability is `threshold` or more."""

    threshold: float
    answered: float
    accuracy: float


class Mistake(BaseModel):
    path: str
    label: str
    predicted: str
    probability: float


class Bin(NamedTuple):
    confidence: float
    accuracy: float
    images: int


def score(samples: Sequence[SampleResult]) -> Scores:
    truths, predictions = Counter(each.truth for each in samples), Counter(each.predicted for each in samples)
    right = Counter(each.truth for each in samples if each.right)
    return Scores(
        top1=fmean(each.right for each in samples),
        top5=fmean(each.in_top5 for each in samples),
        balanced_accuracy=fmean(right[index] / count for index, count in truths.items()),
        macro_f1=fmean(2 * right[index] / (count + predictions[index]) for index, count in truths.items()),
        ece=sum(part.images * abs(part.accuracy - part.confidence) for part in reliability(samples)) / len(samples),
        coverage=_mean_if_known(each.covered for each in samples),
        mean_set_size=_mean_if_known(each.set_size for each in samples),
        unfamiliar=_mean_if_known(each.unfamiliar for each in samples),
    )


def score_classes(samples: Sequence[SampleResult], labels: Sequence[str]) -> list[ClassScore]:
    """Score each class that has images. Sort by lowest recall, then by most images."""
    predictions = Counter(each.predicted for each in samples)
    by_class: dict[int, list[SampleResult]] = {}
    for sample in samples:
        by_class.setdefault(sample.truth, []).append(sample)
    classes = [
        ClassScore(
            index=index,
            label=labels[index],
            images=len(group),
            top1=fmean(each.right for each in group),
            precision=sum(each.right for each in group) / predictions[index] if predictions[index] else None,
            coverage=_mean_if_known(each.covered for each in group),
        )
        for index, group in by_class.items()
    ]
    return sorted(classes, key=lambda each: (each.top1, -each.images))


def thresholds(samples: Sequence[SampleResult]) -> list[Threshold]:
    """Thresholds that answer fixed fractions of the images. Each is rounded before its metrics are computed."""
    confidences = sorted((each.confidence for each in samples), reverse=True)
    by_count = {}
    for fraction in _FRACTIONS_ANSWERED:
        threshold = math.floor(1000 * confidences[math.ceil(fraction * len(samples)) - 1]) / 1000
        right = [each.right for each in samples if each.confidence >= threshold]
        by_count[len(right)] = Threshold(threshold=threshold, answered=len(right) / len(samples), accuracy=fmean(right))
    return list(by_count.values())


def auroc(negatives: Sequence[float], positives: Sequence[float]) -> float:
    """The chance that a positive scores higher than a negative. A tie counts half."""
    ordered = np.sort(negatives)
    below, below_or_equal = np.searchsorted(ordered, positives, "left"), np.searchsorted(ordered, positives, "right")
    return float((below + below_or_equal).mean() / (2 * len(ordered)))


def reliability(samples: Iterable[SampleResult]) -> list[Bin]:
    """Group the images into equal-width confidence bins. Empty bins are left out."""
    bins: dict[int, list[SampleResult]] = {}
    for sample in samples:
        bins.setdefault(min(int(sample.confidence * _BINS), _BINS - 1), []).append(sample)
    return sorted(
        Bin(fmean(each.confidence for each in members), fmean(each.right for each in members), len(members))
        for members in bins.values()
    )


def worst_mistakes_first(samples: Iterable[SampleResult]) -> list[SampleResult]:
    """The wrong answers, from the most confident down."""
    return sorted((each for each in samples if not each.right), key=lambda each: -each.confidence)


def mistakes(evaluation: Evaluation, samples: Iterable[SampleResult]) -> list[Mistake]:
    labels, shown = evaluation.model.labels, evaluation.data.contents.shown
    return [
        Mistake(
            path=shown(each.path),
            label=labels[each.truth],
            predicted=labels[each.predicted],
            probability=each.confidence,
        )
        for each in worst_mistakes_first(samples)
    ]


def _mean_if_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
