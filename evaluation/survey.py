"""Running a model over a folder of labelled pictures."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, get_args

from tqdm import tqdm

from alexserve.engine.core import Engine, NamedImage
from alexserve.engine.loading import LoadedModel
from alexserve.engine.questions import Question, Seen
from alexserve.engine.results import Failure, Result
from alexserve.model.errors import UnusableData
from alexserve.model.folders import find_held_out
from alexserve.model.labels import match_folders
from alexserve.model.options import CropCount

log = logging.getLogger(__name__)


class Verdict(NamedTuple):
    """One picture's answer, beside the truth."""

    path: Path
    truth: int
    guess: int
    confidence: float
    in_top5: bool
    covered: bool | None
    set_size: int | None
    unfamiliar: bool | None

    @property
    def right(self) -> bool:
        return self.guess == self.truth


@dataclass(frozen=True)
class Survey:
    model: LoadedModel
    coverage: float
    verdicts: dict[CropCount, list[Verdict]]
    unmatched_folders: list[str]
    unreadable: list[Failure]


class _BothCropCounts(Question[dict[CropCount, Result]]):
    """The centre is the first of the ten crops, so one pass gives both answers."""

    def answer(self, seen: Seen) -> dict[CropCount, Result]:
        return {crops: replace(self, crops=crops).result(seen) for crops in get_args(CropCount)}


def survey(engine: Engine, data: Path, coverage: float) -> Survey:
    model = engine.model()
    question = _BothCropCounts(model, crops=10, top_k=5, coverage=coverage)
    labels, examples = model.manifest.labels, find_held_out(data)
    matches = match_folders((example.label for example in examples), labels, model.manifest.wordnet_ids)
    known = [(path, truth) for path, name in examples if (truth := matches[name]) is not None]
    if not known:
        raise UnusableData(f"no class folder in {data} is named after a label of {model.name}, such as {labels[0]!r}")

    verdicts: dict[CropCount, list[Verdict]] = {10: [], 1: []}
    unreadable = []
    answers = engine.stream(question, (NamedImage.at(path) for path, _ in known))
    for (path, truth), answer in zip(tqdm(known, unit="picture", leave=False, disable=None), answers, strict=True):
        if isinstance(answer, Failure):
            log.warning("Skipping %s: %s", answer.filename, answer.error.detail)
            unreadable.append(answer)
            continue
        for crops, result in answer.items():
            verdicts[crops].append(judge(result, path, truth, labels[truth]))
    if not verdicts[10]:
        raise UnusableData(f"none of the pictures in {data} could be read")
    return Survey(model, coverage, verdicts, [name for name, index in matches.items() if index is None], unreadable)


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
    )
