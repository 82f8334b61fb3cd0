"""An evaluation's results. `--json` prints them, and the table and the report are built from them."""

from datetime import datetime
from statistics import fmean

from pydantic import BaseModel

from alexserve.console import path_text
from alexserve.datasets.contents import Reason
from alexserve.engine.results import Failure
from alexserve.evaluation.comparison import Comparison
from alexserve.evaluation.evaluator import Evaluation, Others
from alexserve.evaluation.scores import (
    ClassScore,
    Mistake,
    Scores,
    Threshold,
    auroc,
    mistakes,
    score,
    score_classes,
    thresholds,
)
from alexserve.options import CropCount, Precision


class UnseenScores(Scores):
    images: int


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
    version: str
    precision: Precision
    data: str
    split: str | None
    date: datetime
    crops: CropCount
    images: int
    target_coverage: float
    centre_crop: Scores
    ten_crop: Scores
    trained_on: int | None
    """How many of the images the model was trained on. None if its folder does not say."""
    unseen: UnseenScores | None
    """For the rest. None if there is no rest, or if the figures above are already for it."""
    against: Comparison | None
    other: OtherSummary | None
    thresholds: list[Threshold]
    classes: list[ClassScore]
    classes_without_images: list[str]
    unmatched_folders: list[str]
    unmatched_images: dict[str, int]
    outside_split: list[str]
    loose_files: list[str]
    unsupported_files: list[str]
    skipped: dict[str, list[str]]
    """All else that was left out, by reason."""
    unreadable: list[Failure]
    mistakes: list[Mistake]

    @property
    def label_count(self) -> int:
        return len(self.classes) + len(self.classes_without_images)


def summarise(evaluation: Evaluation, crops: CropCount, against: Comparison | None = None) -> Summary:
    model, data, samples = evaluation.model, evaluation.data, evaluation.samples[crops]
    labels, present = model.labels, {each.truth for each in samples}
    scores = {count: score(each) for count, each in evaluation.samples.items()}
    contents, trained_on = data.contents, evaluation.trained_on
    unseen = [each for each in samples if each.path not in trained_on] if trained_on and not evaluation.left_out else []
    left_out = {reason: list(map(contents.shown, contents.left_out[reason])) for reason in Reason}
    left_out[Reason.TRAINED_ON] = sorted(map(contents.shown, evaluation.left_out))
    return Summary(
        **vars(scores[crops]),
        model=path_text(model.name),
        model_folder=path_text(model.folder.resolve()),
        model_sha256=model.sha256,
        version=model.version,
        precision=model.precision,
        data=path_text(contents.source.resolve()),
        split=next(iter(contents.splits)) or None,
        date=datetime.now().astimezone().replace(microsecond=0),
        crops=crops,
        images=len(samples),
        target_coverage=evaluation.coverage,
        centre_crop=scores[1],
        ten_crop=scores[10],
        trained_on=None if trained_on is None else len(trained_on),
        unseen=UnseenScores(**vars(score(unseen)), images=len(unseen)) if unseen else None,
        against=against,
        other=_summarise_others(evaluation, evaluation.others, crops) if evaluation.others else None,
        thresholds=thresholds(samples),
        classes=score_classes(samples, labels),
        classes_without_images=[label for index, label in enumerate(labels) if index not in present],
        unmatched_folders=sorted(data.unmatched),
        unmatched_images=data.unmatched,
        outside_split=left_out.pop(Reason.OUTSIDE),
        loose_files=left_out.pop(Reason.LOOSE),
        unsupported_files=left_out.pop(Reason.UNSUPPORTED),
        skipped={reason.name.lower(): paths for reason, paths in left_out.items() if paths},
        unreadable=evaluation.unreadable,
        mistakes=mistakes(evaluation, samples),
    )


def _summarise_others(evaluation: Evaluation, others: Others, crops: CropCount) -> OtherSummary:
    scores = {
        count: OtherScores(
            unfamiliar=fmean(each.unfamiliar for each in novelties),
            auroc=auroc([each.novelty or 0 for each in evaluation.samples[count]], [each.score for each in novelties]),
        )
        for count, novelties in others.novelties.items()
    }
    folder, _, unsupported_files = others.data
    return OtherSummary(
        **vars(scores[crops]),
        folder=path_text(folder.resolve()),
        images=len(others.novelties[crops]),
        centre_crop=scores[1],
        ten_crop=scores[10],
        unsupported_files=[path_text(path.relative_to(folder).as_posix()) for path in unsupported_files],
        unreadable=others.unreadable,
    )
