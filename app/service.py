"""Runs HTTP requests through the engine, within the configured limits."""

from collections.abc import Sequence
from typing import Final, TypeVar

from fastapi import Request, Response
from pydantic_core import to_json

from alexserve.app.errors import NotReady
from alexserve.app.handoff import unless_caller_leaves
from alexserve.app.limits.admission import Admission, CountedResponse, Reservation
from alexserve.app.monitoring.capture import Capture
from alexserve.app.monitoring.predictions import PredictionRecords
from alexserve.app.settings import Settings
from alexserve.app.uploads.reader import UploadReader, only_one
from alexserve.engine.backends.interface import Floats
from alexserve.engine.engine import Engine, NamedImage
from alexserve.engine.results import Failure, Result, result_or_failure
from alexserve.engine.tasks import Answer, Embed, ImageOutput, LabelTask, Predict, Probabilities, Task
from alexserve.errors import AlexserveError
from alexserve.images.decoding import Preview
from alexserve.options import CropOptions, PredictOptions

T = TypeVar("T")
Options = TypeVar("Options", bound=CropOptions)

# Memory charged to a request on top of its upload. Without these, tiny images could queue without limit.
_BYTES_PER_IMAGE: Final = 64_000
_BYTES_PER_PREDICTION: Final = 600
_BYTES_PER_NUMBER: Final = 60
_BYTES_PER_PREVIEW: Final = 2_000_000


class _WithResult(Task[tuple[Floats, Result]]):
    """Adds the `Result` that monitoring needs to the bare probabilities that other servers' protocols return."""

    def __init__(self, task: Probabilities) -> None:
        super().__init__(task.model, task.options)
        self._task, self._predict = task, Predict(task.model, PredictOptions(crops=task.passes.crops))

    def answer(self, output: ImageOutput) -> tuple[Floats, Result]:
        probabilities = self._task.answer(output)
        return probabilities, self._predict.result(output, probabilities)


class Service:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine = engine
        self.settings = settings
        self.admission = Admission(settings, engine.ledger.queued_bytes)
        self.uploads = UploadReader(settings.max_images)
        self.records = PredictionRecords()
        self.capture = Capture(settings.capture, settings, engine.ledger.capture_bytes) if settings.capture else None

    def with_default_crops(self, options: Options) -> Options:
        """Applies --crops, unless the request has its own choice."""
        if options.crops == self.settings.crops or "crops" in options.model_fields_set:
            return options
        return options.model_copy(update={"crops": self.settings.crops})

    async def answer(self, request: Request, task: Task[Answer]) -> list[Answer | Failure]:
        """Returns a result or a failure for each image. If every image is bad, raises the first one's error."""
        with self.admission.reserve() as reservation:
            images = await self.uploads.read(request, reservation)
            outcomes = await self._outcomes(request, reservation, task, images)
        answers = [result_or_failure(image.filename, outcome) for image, outcome in zip(images, outcomes, strict=True)]
        if isinstance(outcomes[0], Exception) and all(isinstance(answer, Failure) for answer in answers):
            raise outcomes[0]
        self._record(task, images, answers)
        return answers

    async def preview(self, request: Request) -> Preview:
        with self.admission.reserve() as reservation:
            image = only_one(await self.uploads.read(request, reservation))
            reservation.hold(_BYTES_PER_PREVIEW)
            return await unless_caller_leaves(request, self.engine.preview(image))

    async def probabilities(
        self, request: Request, reservation: Reservation, task: Probabilities, images: Sequence[NamedImage]
    ) -> list[Floats]:
        """Returns a row for each image. Any bad image raises, since these protocols have no per-image errors."""
        reservation.hold(len(images) * len(task.model.labels) * _BYTES_PER_NUMBER)
        record = self.records.of(task.model)
        if not (self.capture or record.may_score(len(images))):
            rows = _all_or_raise(await self._outcomes(request, reservation, task, images))
            for row in rows:
                record.count(task.model.labels[row.argmax()], float(row.max()))
            return rows
        scored = _all_or_raise(await self._outcomes(request, reservation, _WithResult(task), images))
        self._record(task, images, [result for _, result in scored])
        return [row for row, _ in scored]

    def json_reply(self, content: object) -> Response:
        return CountedResponse(self.admission, to_json(content))

    def require_ready(self) -> None:
        """May run a model, so do not call it on the event loop."""
        if self.engine.ledger.failing.total or not self.engine.is_working():
            raise NotReady("a model keeps failing, or inference is stuck: the server's log has the cause")

    def _record(self, task: Task[object], images: Sequence[NamedImage], answers: Sequence[object]) -> None:
        record = self.records.of(task.model)
        for image, answer in zip(images, answers, strict=True):
            if isinstance(answer, Result):
                record.add(answer)
                if self.capture and isinstance(image.source, bytes):
                    self.capture.offer(task, image.source, answer)

    async def _outcomes(
        self, request: Request, reservation: Reservation, task: Task[Answer], images: Sequence[NamedImage]
    ) -> list[Answer | Exception]:
        reservation.hold(len(images) * (_BYTES_PER_IMAGE + _answer_bytes(task)))
        return await unless_caller_leaves(request, self.engine.submit(task, images))


def _all_or_raise(outcomes: Sequence[T | Exception]) -> list[T]:
    answers = []
    for position, outcome in enumerate(outcomes):
        if isinstance(outcome, AlexserveError) and len(outcomes) > 1:
            raise type(outcome)(f"the image at index {position}: {outcome}")
        if isinstance(outcome, Exception):
            raise outcome
        answers.append(outcome)
    return answers


def _answer_bytes(task: Task[object]) -> int:
    if isinstance(task, LabelTask):
        return min(task.options.top_k, len(task.model.labels)) * _BYTES_PER_PREDICTION
    return task.model.embedding_size * _BYTES_PER_NUMBER if isinstance(task, Embed) else 0
