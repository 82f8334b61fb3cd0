"""The figures of an evaluation. `Summary` is what `--json` prints."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Final, NamedTuple

import numpy as np
from pydantic import BaseModel

from alexserve.engine.results import Failure
from alexserve.evaluation.survey import Others, Survey, Verdict
from alexserve.model.options import CropCount, Precision

_BINS: Final = 15


class Scores(BaseModel):
    """Fractions, but for the set size. The last three are None for a model that is not calibrated."""

    top1: float
    top5: float
    ece: float
    coverage: float | None
    mean_set_size: float | None
    unfamiliar: float | None


class ClassScore(BaseModel):
    label: str
    images: int
    top1: float
    coverage: float | None


class OtherScores(BaseModel):
    unfamiliar: float
    auroc: float


class OtherSummary(OtherScores):
    """How well `novelty` tells images outside the classes from the labelled ones."""

    folder: str
    images: int
    centre_crop: OtherScores
    ten_crop: OtherScores
    unreadable: list[Failure]


class Summary(Scores):
    model: str
    precision: Precision
    crops: CropCount
    images: int
    target_coverage: float
    centre_crop: Scores
    ten_crop: Scores
    classes: list[ClassScore]
    """The worst first."""
    unmatched_folders: list[str]
    unreadable: list[Failure]
    other: OtherSummary | None

    def comparison(self) -> list[tuple[str, str, str]]:
        """Each figure's name, and its value as text for the centre crop and for ten crops."""
        figures = {
            "top1": ("top-1", ".1%"),
            "top5": ("top-5", ".1%"),
            "ece": ("calibration error", ".3f"),
            "coverage": (f"coverage of {100 * self.target_coverage:g}% sets", ".1%"),
            "mean_set_size": ("mean set size", ".2f"),
            "unfamiliar": ("called unfamiliar", ".1%"),
        }
        rows = [
            (name, format(getattr(self.centre_crop, key), style), format(getattr(self.ten_crop, key), style))
            for key, (name, style) in figures.items()
            if getattr(self, key) is not None
        ]
        if self.other:
            centre, ten = self.other.centre_crop, self.other.ten_crop
            rows.append(("other images caught", f"{centre.unfamiliar:.1%}", f"{ten.unfamiliar:.1%}"))
            rows.append(("AUROC of novelty", f"{centre.auroc:.4f}", f"{ten.auroc:.4f}"))
        return rows


class Bin(NamedTuple):
    confidence: float
    accuracy: float
    images: int


def summarise(survey: Survey, crops: CropCount) -> Summary:
    verdicts, labels = survey.verdicts[crops], survey.model.manifest.labels
    by_class: dict[int, list[Verdict]] = {}
    for verdict in verdicts:
        by_class.setdefault(verdict.truth, []).append(verdict)
    classes = [
        ClassScore(label=labels[index], images=len(group), **vars(score(group))) for index, group in by_class.items()
    ]
    scores = {count: score(each) for count, each in survey.verdicts.items()}
    return Summary(
        **vars(scores[crops]),
        model=survey.model.name,
        precision=survey.model.runner.precision,
        crops=crops,
        images=len(verdicts),
        target_coverage=survey.coverage,
        centre_crop=scores[1],
        ten_crop=scores[10],
        classes=sorted(classes, key=lambda each: each.top1),
        unmatched_folders=survey.unmatched_folders,
        unreadable=survey.unreadable,
        other=_summarise_others(survey, survey.others, crops) if survey.others else None,
    )


def _summarise_others(survey: Survey, others: Others, crops: CropCount) -> OtherSummary:
    scores = {
        count: OtherScores(
            unfamiliar=fmean(each.unfamiliar for each in novelties),
            auroc=auroc([each.novelty or 0 for each in survey.verdicts[count]], [each.score for each in novelties]),
        )
        for count, novelties in others.novelties.items()
    }
    return OtherSummary(
        **vars(scores[crops]),
        folder=str(others.folder),
        images=len(others.novelties[crops]),
        centre_crop=scores[1],
        ten_crop=scores[10],
        unreadable=others.unreadable,
    )


def auroc(negatives: Sequence[float], positives: Sequence[float]) -> float:
    """The chance that a positive scores higher than a negative. A tie counts half."""
    ordered = np.sort(negatives)
    below, below_or_equal = np.searchsorted(ordered, positives, "left"), np.searchsorted(ordered, positives, "right")
    return float((below + below_or_equal).mean() / (2 * len(ordered)))


def score(verdicts: Sequence[Verdict]) -> Scores:
    return Scores(
        top1=fmean(each.right for each in verdicts),
        top5=fmean(each.in_top5 for each in verdicts),
        ece=sum(part.images * abs(part.accuracy - part.confidence) for part in reliability(verdicts)) / len(verdicts),
        coverage=_mean_if_known(each.covered for each in verdicts),
        mean_set_size=_mean_if_known(each.set_size for each in verdicts),
        unfamiliar=_mean_if_known(each.unfamiliar for each in verdicts),
    )


def reliability(verdicts: Iterable[Verdict]) -> list[Bin]:
    """The pictures in equal bands of confidence. Empty bands are left out."""
    bands: dict[int, list[Verdict]] = {}
    for verdict in verdicts:
        bands.setdefault(min(int(verdict.confidence * _BINS), _BINS - 1), []).append(verdict)
    return sorted(
        Bin(fmean(each.confidence for each in band), fmean(each.right for each in band), len(band))
        for band in bands.values()
    )


def _mean_if_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
