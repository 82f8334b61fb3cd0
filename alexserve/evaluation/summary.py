"""An evaluation's results. `--json` prints them, and the table and the report are built from them."""

import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from alexserve.engine.results import Failure
from alexserve.evaluation.evaluator import Evaluation, Others
from alexserve.evaluation.scores import (
    ClassScore,
    Scores,
    Threshold,
    auroc,
    score,
    score_classes,
    thresholds,
    worst_mistakes_first,
)
from alexserve.options import CropCount, Precision


class Mistake(BaseModel):
    path: str
    label: str
    predicted: str
    probability: float


class OtherScores(BaseModel):
    unfamiliar: float
    auroc: float


class OtherSummary(OtherScores):
    """How well `novelty` tells images outside the classes from the labelled ones."""

    folder: str
    images: int
    centre_crop: OtherScores
    ten_crop: OtherScores
    unsupported_files: list[str]
    unreadable: list[Failure]


class Summary(Scores):
    """The paths of mistakes and of files that were not read are relative to `data`."""

    model: str
    model_folder: str
    model_sha256: str
    precision: Precision
    data: str
    split: str | None
    date: datetime
    crops: CropCount
    images: int
    target_coverage: float
    centre_crop: Scores
    ten_crop: Scores
    other: OtherSummary | None
    thresholds: list[Threshold]
    classes: list[ClassScore]
    classes_without_images: list[str]
    unmatched_folders: list[str]
    unmatched_images: dict[str, int]
    outside_split: list[str]
    loose_files: list[str]
    unsupported_files: list[str]
    unreadable: list[Failure]
    mistakes: list[Mistake]

    @property
    def label_count(self) -> int:
        return len(self.classes) + len(self.classes_without_images)


def summarise(evaluation: Evaluation, crops: CropCount) -> Summary:
    model, data, samples = evaluation.model, evaluation.data, evaluation.samples[crops]
    labels, present = model.labels, {each.truth for each in samples}
    scores = {count: score(each) for count, each in evaluation.samples.items()}
    return Summary(
        **vars(scores[crops]),
        model=_text(model.name),
        model_folder=_text(model.folder.resolve()),
        model_sha256=model.sha256,
        precision=model.precision,
        data=_text(data.folder.resolve()),
        split=data.split,
        date=datetime.now().astimezone().replace(microsecond=0),
        crops=crops,
        images=len(samples),
        target_coverage=evaluation.coverage,
        centre_crop=scores[1],
        ten_crop=scores[10],
        other=_summarise_others(evaluation, evaluation.others, crops) if evaluation.others else None,
        thresholds=thresholds(samples),
        classes=score_classes(samples, labels),
        classes_without_images=[label for index, label in enumerate(labels) if index not in present],
        unmatched_folders=sorted(data.unmatched),
        unmatched_images=data.unmatched,
        outside_split=_relative_paths(data.folder, data.outside_split),
        loose_files=_relative_paths(data.folder, data.loose_files),
        unsupported_files=_relative_paths(data.folder, data.unsupported_files),
        unreadable=evaluation.unreadable,
        mistakes=[
            Mistake(
                path=_relative_path(data.folder, each.path),
                label=labels[each.truth],
                predicted=labels[each.predicted],
                probability=each.confidence,
            )
            for each in worst_mistakes_first(samples)
        ],
    )


def _summarise_others(evaluation: Evaluation, others: Others, crops: CropCount) -> OtherSummary:
    scores = {
        count: OtherScores(
            unfamiliar=fmean(each.unfamiliar for each in novelties),
            auroc=auroc([each.novelty or 0 for each in evaluation.samples[count]], [each.score for each in novelties]),
        )
        for count, novelties in others.novelties.items()
    }
    return OtherSummary(
        **vars(scores[crops]),
        folder=_text(others.data.folder.resolve()),
        images=len(others.novelties[crops]),
        centre_crop=scores[1],
        ten_crop=scores[10],
        unsupported_files=_relative_paths(others.data.folder, others.data.unsupported_files),
        unreadable=others.unreadable,
    )


def _relative_paths(folder: Path, paths: Iterable[Path]) -> list[str]:
    return [_relative_path(folder, path) for path in paths]


def _relative_path(folder: Path, path: Path) -> str:
    return _text(path.relative_to(folder).as_posix())


def _text(path: str | Path) -> str:
    """Escape any bytes of a file name that are not UTF-8, which JSON requires."""
    return os.fsencode(path).decode(errors="backslashreplace")
