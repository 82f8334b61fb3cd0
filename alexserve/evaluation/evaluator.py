"""Running a model over labelled images."""

import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, get_args

from tqdm import tqdm

from alexserve.datasets.copies import fingerprint
from alexserve.datasets.folders import file_or_error
from alexserve.datasets.seen import read_seen
from alexserve.engine.engine import Engine, NamedImage
from alexserve.engine.loading import LoadedModel
from alexserve.engine.results import Failure, Result
from alexserve.engine.tasks import ImageOutput, Predict, Task
from alexserve.errors import UnusableData
from alexserve.evaluation.data import LabelledData, OtherData, find_other
from alexserve.options import CropCount, PredictOptions

log = logging.getLogger(__name__)


class SampleResult(NamedTuple):
    """One image's prediction and its true class."""

    path: Path
    truth: int
    predicted: int
    confidence: float
    in_top5: bool
    covered: bool | None
    set_size: int | None
    unfamiliar: bool | None
    novelty: float | None = None

    @property
    def right(self) -> bool:
        return self.predicted == self.truth


class Novelty(NamedTuple):
    score: float
    unfamiliar: bool


class Others(NamedTuple):
    """The answers for images outside the classes."""

    data: OtherData
    novelties: dict[CropCount, list[Novelty]]
    unreadable: list[Failure]


@dataclass(frozen=True)
class Evaluation:
    model: LoadedModel
    coverage: float
    data: LabelledData
    samples: dict[CropCount, list[SampleResult]]
    unreadable: list[Failure]
    others: Others | None
    trained_on: set[Path] | None
    """The images that the model was trained on. None if its folder does not say."""
    left_out: set[Path]
    """All of those, unless they are most of the images: then the user asked about the training set itself."""


class _Answers(NamedTuple):
    results: dict[CropCount, Result]
    trained_on: bool


class _BothCropCounts(Task[_Answers]):
    """The centre is the first of the ten crops, so one pass gives both answers."""

    def __init__(self, model: LoadedModel, coverage: float, fingerprints: frozenset[int]) -> None:
        options = {n: PredictOptions.checked(crops=n, top_k=5, coverage=coverage) for n in get_args(CropCount)}
        super().__init__(model, options[10])
        self._tasks = {crops: Predict(model, each) for crops, each in options.items()}
        self._fingerprints = fingerprints

    def answer(self, output: ImageOutput) -> _Answers:
        trained_on = bool(self._fingerprints) and fingerprint(output.pixels) in self._fingerprints
        return _Answers({crops: task.answer(output) for crops, task in self._tasks.items()}, trained_on)


def run_evaluation(engine: Engine, data: LabelledData, coverage: float, other: Path | None = None) -> Evaluation:
    """`other` is a folder of unlabelled images that belong to none of the classes."""
    model = engine.model()
    fingerprints = read_seen(model.folder).trained_on
    task = _BothCropCounts(model, coverage, fingerprints)
    other_data = find_other(other, model) if other else None
    samples: dict[CropCount, list[SampleResult]] = {10: [], 1: []}
    unreadable: list[Failure] = []
    trained_on: set[Path] = set()
    contents = data.contents
    for path, answers in _results(engine, task, contents.source, data.targets, unreadable, contents.in_source):
        truth = data.targets[path]
        for crops, result in answers.results.items():
            samples[crops].append(sample_result(result, path, truth, model.labels[truth]))
        if answers.trained_on:
            trained_on.add(path)
    others = _evaluate_others(engine, task, other_data) if other_data else None
    if trained_on:
        log.warning("%s was trained on %d of these %d images", model.name, len(trained_on), len(samples[1]))
    left_out = trained_on if 2 * len(trained_on) <= len(samples[1]) else set()
    samples = {crops: [each for each in results if each.path not in left_out] for crops, results in samples.items()}
    return Evaluation(
        model, coverage, data, samples, unreadable, others, trained_on if fingerprints else None, left_out
    )


def _evaluate_others(engine: Engine, task: _BothCropCounts, data: OtherData) -> Others:
    others = Others(data, {10: [], 1: []}, [])
    for _, answers in _results(engine, task, data.folder, data.images, others.unreadable):
        for crops, result in answers.results.items():
            others.novelties[crops].append(Novelty(result.novelty or 0, bool(result.unfamiliar)))
    return others


def _results(
    engine: Engine,
    task: _BothCropCounts,
    source: Path,
    paths: Collection[Path],
    unreadable: list[Failure],
    shown: Callable[[Path], Path] = Path,
) -> Iterator[tuple[Path, _Answers]]:
    """Yield each readable image's answers. Append the failures to `unreadable`."""
    answers = engine.stream(task, (NamedImage.at(shown(path))._replace(source=file_or_error(path)) for path in paths))
    for path, answer in zip(tqdm(paths, unit="image", leave=False, disable=None), answers, strict=True):
        if isinstance(answer, Failure):
            log.warning("Skipping %s: %s", answer.filename, answer.error.detail)
            unreadable.append(answer)
        else:
            yield path, answer
    if len(unreadable) == len(paths):
        raise UnusableData(f"none of the images in {source} could be read")


def sample_result(result: Result, path: Path, truth: int, true_label: str) -> SampleResult:
    best, members = result.predictions[0], result.prediction_set
    return SampleResult(
        path,
        truth,
        best.index,
        best.probability,
        in_top5=any(predicted.index == truth for predicted in result.predictions),
        covered=None if members is None else true_label in members,
        set_size=None if members is None else len(members),
        unfamiliar=result.unfamiliar,
        novelty=result.novelty,
    )
