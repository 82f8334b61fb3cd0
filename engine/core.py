"""The engine behind the server, `alexserve predict` and `Classifier`."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final, NamedTuple

from loky import cpu_count

from alexserve.engine.batching import Batcher
from alexserve.engine.graph import Floats
from alexserve.engine.loading import LoadedModel
from alexserve.engine.results import Result, top_predictions
from alexserve.engine.runtime import choose_device
from alexserve.model.decoding import Decoder, ImageSource
from alexserve.model.errors import AlexserveError, InferenceFailed, UnknownModel
from alexserve.model.options import MAX_MEGAPIXELS, CropCount, DeviceChoice, PrecisionChoice

log = logging.getLogger(__name__)

LARGEST_BATCH: Final = 16


class NamedImage(NamedTuple):
    filename: str | None
    source: ImageSource | AlexserveError
    """An error stands for a picture that was already found bad, and becomes its outcome."""


@dataclass(frozen=True)
class Question:
    model: LoadedModel
    crops: CropCount
    top_k: int


class _Job(NamedTuple):
    question: Question
    image: NamedImage
    submitted: float


class _Features(NamedTuple):
    question: Question
    filename: str | None
    rows: Floats


class Observer:
    """Told what the workers do. This one ignores it."""

    def stage_took(self, stage: str, seconds: float) -> None:
        pass

    def batch_ran(self, pictures: int) -> None:
        pass


class Engine:
    """Each worker decodes a picture and runs its convolutions. The dense head, bound by memory, runs on batches."""

    def __init__(
        self,
        folders: Mapping[str, Path],
        device: DeviceChoice = "auto",
        precision: PrecisionChoice = "auto",
        threads: int | None = None,
        max_megapixels: float = MAX_MEGAPIXELS,
    ) -> None:
        """`folders` gives the models by name, the default one first."""
        self.device, self.device_reason = choose_device(device)
        self.models = {name: LoadedModel(name, folder, self.device, precision) for name, folder in folders.items()}
        self.threads = threads or int(cpu_count())  # loky heeds a container's quota, which os.cpu_count does not
        self.observer = Observer()
        self.decoder = Decoder(max_megapixels)
        self._suspects: set[LoadedModel] = set()
        self._batcher = Batcher(self._extract, self._classify, self.threads, LARGEST_BATCH)

    def model(self, name: str | None = None) -> LoadedModel:
        if not name:
            return next(iter(self.models.values()))
        if name not in self.models:
            raise UnknownModel(f"there is no model {name!r} here: choose from {', '.join(self.models)}")
        return self.models[name]

    def submit(self, question: Question, images: Sequence[NamedImage]) -> Future[list[Result | Exception]]:
        now = time.perf_counter()
        return self._batcher.submit([_Job(question, image, now) for image in images])

    @property
    def queue_depth(self) -> int:
        return self._batcher.queue_depth

    def is_working(self) -> bool:
        """False while a model that has failed an inference fails again when tried."""
        for model in list(self._suspects):
            with suppress(InferenceFailed):
                model.try_out()
                self._suspects.discard(model)
        return not self._suspects

    def close(self) -> None:
        """Finish all accepted work, and end the threads."""
        self._batcher.close()

    def _extract(self, job: _Job) -> _Features:
        question, image, submitted = job
        self.observer.stage_took("queue", time.perf_counter() - submitted)
        if isinstance(image.source, AlexserveError):
            raise image.source
        with self._stage("decode", question.model):
            picture = self.decoder.decode(image.source)
        with self._stage("convolutions", question.model):
            return _Features(question, image.filename, question.model.runner.features(picture, question.crops))

    def _classify(self, batch: list[_Features]) -> list[Result]:
        answers: dict[LoadedModel, Iterator[Floats]] = {}
        for model in {features.question.model for features in batch}:
            rows = [features.rows for features in batch if features.question.model is model]
            with self._stage("head", model):
                answers[model] = iter(model.runner.probabilities(rows))
            self.observer.batch_ran(len(rows))
        results = []
        for question, filename, _ in batch:
            mean_of_crops = next(answers[question.model]).mean(axis=0)
            predictions = top_predictions(mean_of_crops, question.model.manifest.labels, question.top_k)
            results.append(Result(filename=filename, predictions=predictions))
        return results

    @contextmanager
    def _stage(self, name: str, model: LoadedModel) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except InferenceFailed as error:
            log.error("%s failed in its %s: %s", model.name, name, error)
            self._suspects.add(model)
            raise
        self.observer.stage_took(name, time.perf_counter() - start)
