"""The figures of an evaluation, computed from its verdicts."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Final, NamedTuple

import numpy as np
from pydantic import BaseModel

from alexserve.evaluation.survey import Verdict

_BINS: Final = 15
_SHARES_ANSWERED: Final = (0.9, 0.75, 0.5)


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
    """None if the class was never the answer."""
    coverage: float | None


class Threshold(BaseModel):
    """The result of answering only when the top probability is `threshold` or more."""

    threshold: float
    answered: float
    accuracy: float


class Bin(NamedTuple):
    confidence: float
    accuracy: float
    images: int


def score(verdicts: Sequence[Verdict]) -> Scores:
    truths, guesses = Counter(each.truth for each in verdicts), Counter(each.guess for each in verdicts)
    right = Counter(each.truth for each in verdicts if each.right)
    return Scores(
        top1=fmean(each.right for each in verdicts),
        top5=fmean(each.in_top5 for each in verdicts),
        balanced_accuracy=fmean(right[index] / count for index, count in truths.items()),
        macro_f1=fmean(2 * right[index] / (count + guesses[index]) for index, count in truths.items()),
        ece=sum(part.images * abs(part.accuracy - part.confidence) for part in reliability(verdicts)) / len(verdicts),
        coverage=_mean_if_known(each.covered for each in verdicts),
        mean_set_size=_mean_if_known(each.set_size for each in verdicts),
        unfamiliar=_mean_if_known(each.unfamiliar for each in verdicts),
    )


def score_classes(verdicts: Sequence[Verdict], labels: Sequence[str]) -> list[ClassScore]:
    """Each class that has images. The worst come first, and among equals the largest."""
    guesses = Counter(each.guess for each in verdicts)
    by_class: dict[int, list[Verdict]] = {}
    for verdict in verdicts:
        by_class.setdefault(verdict.truth, []).append(verdict)
    classes = [
        ClassScore(
            index=index,
            label=labels[index],
            images=len(group),
            top1=fmean(each.right for each in group),
            precision=sum(each.right for each in group) / guesses[index] if guesses[index] else None,
            coverage=_mean_if_known(each.covered for each in group),
        )
        for index, group in by_class.items()
    ]
    return sorted(classes, key=lambda each: (each.top1, -each.images))


def thresholds(verdicts: Sequence[Verdict]) -> list[Threshold]:
    """For a few shares of the images. Each threshold is rounded first, so its figures hold for the number shown."""
    confidences = sorted((each.confidence for each in verdicts), reverse=True)
    by_count = {}
    for share in _SHARES_ANSWERED:
        threshold = math.floor(1000 * confidences[math.ceil(share * len(verdicts)) - 1]) / 1000
        right = [each.right for each in verdicts if each.confidence >= threshold]
        by_count[len(right)] = Threshold(
            threshold=threshold, answered=len(right) / len(verdicts), accuracy=fmean(right)
        )
    return list(by_count.values())


def auroc(negatives: Sequence[float], positives: Sequence[float]) -> float:
    """The chance that a positive scores higher than a negative. A tie counts half."""
    ordered = np.sort(negatives)
    below, below_or_equal = np.searchsorted(ordered, positives, "left"), np.searchsorted(ordered, positives, "right")
    return float((below + below_or_equal).mean() / (2 * len(ordered)))


def reliability(verdicts: Iterable[Verdict]) -> list[Bin]:
    """The images in equal bands of confidence. Empty bands are left out."""
    bands: dict[int, list[Verdict]] = {}
    for verdict in verdicts:
        bands.setdefault(min(int(verdict.confidence * _BINS), _BINS - 1), []).append(verdict)
    return sorted(
        Bin(fmean(each.confidence for each in band), fmean(each.right for each in band), len(band))
        for band in bands.values()
    )


def worst_mistakes_first(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """The wrong answers, from the most confident down."""
    return sorted((each for each in verdicts if not each.right), key=lambda each: -each.confidence)


def _mean_if_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
