"""Running a model over a folder of labelled images."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, get_args

from tqdm import tqdm

from alexserve.engine.core import Engine, NamedImage
from alexserve.engine.loading import LoadedModel
from alexserve.engine.questions import Question, Seen
from alexserve.engine.results import Failure, Result
from alexserve.evaluation.data import LabelledData, OtherData, find_labelled, find_other
from alexserve.model.errors import UnusableData
from alexserve.model.folders import file_or_error
from alexserve.model.options import CropCount

log = logging.getLogger(__name__)


class Verdict(NamedTuple):
    """One image's answer, beside the truth."""

    path: Path
    truth: int
    guess: int
    confidence: float
    in_top5: bool
    covered: bool | None
    set_size: int | None
    unfamiliar: bool | None
    novelty: float | None = None

    @property
    def right(self) -> bool:
        return self.guess == self.truth


class Novelty(NamedTuple):
    score: float
    unfamiliar: bool


class Others(NamedTuple):
    """The answers for images outside the classes."""

    data: OtherData
    novelties: dict[CropCount, list[Novelty]]
    unreadable: list[Failure]


@dataclass(frozen=True)
class Survey:
    model: LoadedModel
    coverage: float
    data: LabelledData
    verdicts: dict[CropCount, list[Verdict]]
    unreadable: list[Failure]
    others: Others | None


class _BothCropCounts(Question[dict[CropCount, Result]]):
    """The centre is the first of the ten crops, so one pass gives both answers."""

    def answer(self, seen: Seen) -> dict[CropCount, Result]:
        return {crops: replace(self, crops=crops).result(seen) for crops in get_args(CropCount)}


def survey(engine: Engine, data: Path, coverage: float, other: Path | None = None) -> Survey:
    """`other` is a folder of unlabelled images that belong to none of the classes."""
    model = engine.model()
    question = _BothCropCounts(model, crops=10, top_k=5, coverage=coverage)
    other_data = find_other(other, model) if other else None
    labelled = find_labelled(data, model)
    verdicts: dict[CropCount, list[Verdict]] = {10: [], 1: []}
    unreadable: list[Failure] = []
    for path, crops, result in _results(engine, question, data, labelled.truths, unreadable):
        truth = labelled.truths[path]
        verdicts[crops].append(judge(result, path, truth, model.manifest.labels[truth]))
    others = _survey_others(engine, question, other_data) if other_data else None
    return Survey(model, coverage, labelled, verdicts, unreadable, others)


def _survey_others(engine: Engine, question: _BothCropCounts, data: OtherData) -> Others:
    others = Others(data, {10: [], 1: []}, [])
    for _, crops, result in _results(engine, question, data.folder, data.images, others.unreadable):
        others.novelties[crops].append(Novelty(result.novelty or 0, bool(result.unfamiliar)))
    return others


def _results(
    engine: Engine, question: _BothCropCounts, folder: Path, paths: Collection[Path], unreadable: list[Failure]
) -> Iterator[tuple[Path, CropCount, Result]]:
    """Each readable image's result for each crop count. The rest are added to `unreadable`."""
    answers = engine.stream(question, (NamedImage.at(path)._replace(source=file_or_error(path)) for path in paths))
    for path, answer in zip(tqdm(paths, unit="image", leave=False, disable=None), answers, strict=True):
        if isinstance(answer, Failure):
            log.warning("Skipping %s: %s", answer.filename, answer.error.detail)
            unreadable.append(answer)
        else:
            yield from ((path, crops, result) for crops, result in answer.items())
    if len(unreadable) == len(paths):
        raise UnusableData(f"none of the images in {folder} could be read")


def judge(result: Result, path: Path, truth: int, true_label: str) -> Verdict:
    best, members = result.predictions[0], result.prediction_set
    return Verdict(
        path,
        truth,
        best.index,
        best.probability,
        in_top5=any(guess.index == truth for guess in result.predictions),
        covered=None if members is None else true_label in members,
        set_size=None if members is None else len(members),
        unfamiliar=result.unfamiliar,
        novelty=result.novelty,
    )
