"""The engine behind the server, `alexserve predict` and `Classifier`."""

import logging
import os
import socket
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Final, NamedTuple

from loky import cpu_count

from alexserve.console import path_text
from alexserve.engine.backends.interface import Passes, Prepared
from alexserve.engine.backends.sessions import choose_device
from alexserve.engine.loading import LoadedModel
from alexserve.engine.results import Failure, result_or_failure
from alexserve.engine.scheduling.batcher import CONCURRENT_GPU_BATCHES, Batcher, Finished
from alexserve.engine.scheduling.grouping import run_in_groups
from alexserve.engine.scheduling.lanes import MAX_SECONDS, Lanes
from alexserve.engine.tasks import Answer, ImageOutput, Task
from alexserve.errors import AlexserveError, InferenceFailed, UnknownModel
from alexserve.images.decoding import Decoded, Decoder, ImageSource, Preview
from alexserve.images.preprocessing import Box, Pixels
from alexserve.ledger import Ledger
from alexserve.options import MAX_MEGAPIXELS, Device, DeviceChoice, PrecisionChoice

log = logging.getLogger(__name__)

_PREVIEW_SECONDS: Final = 0.01  # not counting decoding
_SHORT_STREAM: Final = 4


class NamedImage(NamedTuple):
    filename: str | None
    source: ImageSource | Decoded | AlexserveError
    """An error means that the image has already failed. It is returned as the image's outcome."""

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "NamedImage":
        return cls(path_text(path), path)


class _Job(NamedTuple):
    task: Task[Any] | None
    """None asks for a preview."""
    image: NamedImage
    submitted: float


class _ReadyJob(NamedTuple):
    task: Task[Any]
    filename: str | None
    square: Box
    pixels: Pixels
    prepared: Prepared

    def batch_share(self) -> float:
        return self.task.model.backend.batch_share(self.task.passes)


class Observer:
    """Receives timings and batch sizes, for metrics. This default ignores them."""

    def stage_took(self, stage: str, seconds: float) -> None:
        pass

    def batch_ran(self, images: int) -> None:
        pass


class Engine:
    """A thread decodes an image and has the backend prepare it. Prepared images then run in batches."""

    def __init__(
        self,
        folders: Mapping[str, Path],
        device: DeviceChoice = "auto",
        precision: PrecisionChoice = "auto",
        threads: int | None = None,
        max_megapixels: float = MAX_MEGAPIXELS,
        ledger: Ledger | None = None,
        gpu_door: socket.socket | None = None,
    ) -> None:
        """`folders` maps model names to folders. The first is the default model.

        The workers of a server share a `ledger`, and on a GPU the door of a `GpuProcess`.
        """
        self.ledger = ledger or Ledger()
        self.device: Device
        self.device, self.device_reason = (
            ("cuda", "through one process for all workers") if gpu_door else choose_device(device)
        )
        self.threads = threads or int(cpu_count())  # unlike os.cpu_count, loky respects a container's quota
        self.models: dict[str, LoadedModel] = {}
        self._precision, self._gpu_door = precision, gpu_door
        for name, folder in folders.items():
            self.load(name, folder)
        self.observer = Observer()
        self.decoder = Decoder(max_megapixels, self.ledger)
        self._failed_models: weakref.WeakSet[LoadedModel] = weakref.WeakSet()
        limit = CONCURRENT_GPU_BATCHES if self.device == "cuda" else None
        steps = (self._prepare, self._run_batch, _ReadyJob.batch_share)
        self._lanes = Lanes(lambda: Batcher(*steps, self.threads, limit, self.ledger.unfinished_images))

    def load(self, name: str, folder: Path) -> LoadedModel:
        """Load and warm a model, and only then give it the name. Tasks that were made earlier keep their model."""
        model = self.models[name] = LoadedModel(
            name, folder, self.device, self._precision, self.threads, self._gpu_door
        )
        return model

    def model(self, name: str | None = None) -> LoadedModel:
        if not name:
            return next(iter(self.models.values()))
        if name not in self.models:
            raise UnknownModel(f"there is no model {name!r} here: choose from {', '.join(self.models)}")
        return self.models[name]

    def submit(self, task: Task[Answer], images: Sequence[NamedImage]) -> Future[list[Answer | Exception]]:
        seconds = self._estimated_seconds(images, task.model.backend.estimated_seconds(task.passes))
        return self._submit(task, images, seconds)

    def preview(self, image: NamedImage) -> Future[Preview]:
        """Make a preview. If the image is unreadable, the future raises its error."""
        return _single_outcome(self._submit(None, [image], self._estimated_seconds([image], _PREVIEW_SECONDS)))

    def stream(self, task: Task[Answer], images: Iterable[NamedImage]) -> Iterator[Answer | Failure]:
        """Yield the answers in order, reading only far enough ahead to keep the threads busy."""
        pending: deque[tuple[str | None, Future[list[Answer | Exception]]]] = deque()

        def oldest() -> Answer | Failure:
            filename, future = pending.popleft()
            return result_or_failure(filename, future.result()[0])

        try:
            for position, image in enumerate(images):
                if position < _SHORT_STREAM:
                    future = self.submit(task, [image])
                else:  # a long stream is bulk work, so it goes in the lane for the costliest requests
                    future = self._submit(task, [image], MAX_SECONDS)
                pending.append((image.filename, future))
                if len(pending) >= 2 * task.model.backend.max_batch_size * self.threads:
                    yield oldest()
            while pending:
                yield oldest()
        finally:
            for _, future in pending:
                future.cancel()

    @property
    def queue_depth(self) -> int:
        """How many images are waiting for a thread, or have a thread but no free core."""
        batchers = self._lanes.batchers
        oversubscribed = max(0, sum(each.preparing for each in batchers) - self.threads)
        return sum(len(each.waiting) for each in batchers) + oversubscribed

    def is_working(self) -> bool:
        """False if inference is stuck, or if a model that failed an inference also fails its self-test."""
        if self._lanes.is_stuck:
            log.error("No image has finished for a long time: inference seems to be stuck")
            return False
        for model in [each for each in self.models.values() if each in self._failed_models]:
            with suppress(InferenceFailed):
                model.backend.self_test()
                self._failed_models.discard(model)
        return not any(model in self._failed_models for model in self.models.values())

    def close(self, drain: bool = False) -> None:
        """Stop the threads after their current steps, and cancel pending work. With `drain`, finish it first."""
        self._lanes.close(drain)

    @property
    def _has_one_image(self) -> bool:
        """Whether the calling thread has the only unfinished image of any worker. It is only a hint."""
        return self.ledger.unfinished_images.total == 1

    def _submit(self, task: Task[Any] | None, images: Sequence[NamedImage], seconds: float) -> Future[list[Any]]:
        now = time.perf_counter()
        return self._lanes.submit([_Job(task, image, now) for image in images], seconds)

    def _estimated_seconds(self, images: Sequence[NamedImage], other_seconds: float) -> float:
        """Estimate a request's cost from image headers. This runs on the caller's thread, so stop at `MAX_SECONDS`."""
        decoding = 0.0
        for count, (_, source) in enumerate(images, 1):
            if not isinstance(source, Decoded | AlexserveError):
                decoding += self.decoder.estimated_seconds(source)
            if decoding + other_seconds * len(images) > MAX_SECONDS or count == len(images):
                return (decoding / count + other_seconds) * len(images)
        return 0

    def _prepare(self, job: _Job) -> _ReadyJob | Finished[Any]:
        task, (filename, source) = job.task, job.image
        self.observer.stage_took("queue", time.perf_counter() - job.submitted)
        if isinstance(source, AlexserveError):
            raise source
        if task is None:
            assert not isinstance(source, Decoded), "only a whole image has a preview"
            return Finished(self.decoder.preview(source))
        model = task.model
        with self._stage("decode", model):
            preprocessing = model.backend.preprocessing
            pixels, square = source if isinstance(source, Decoded) else self.decoder.decode(source, preprocessing)
        with self._stage("convolutions", model):
            prepared = model.backend.prepare(pixels, task.passes.crops, self._has_one_image)
        return _ReadyJob(task, filename, square, pixels, prepared)

    def _run_batch(self, batch: list[_ReadyJob]) -> list[Any]:
        return run_in_groups(batch, lambda ready: (ready.task.model, ready.task.passes), self._run_group)

    def _run_group(self, shared: tuple[LoadedModel, Passes], group: list[_ReadyJob]) -> list[Any]:
        model, passes = shared
        prepared, seeds = [ready.prepared for ready in group], [ready.task.seed for ready in group]
        with self._stage("head", model):
            outputs = model.backend.run_batch(prepared, passes, seeds, self._has_one_image)
        self.observer.batch_ran(len(group))
        return [
            ready.task.answer(ImageOutput(ready.filename, ready.square, *output, ready.pixels))
            for ready, output in zip(group, outputs, strict=True)
        ]

    @contextmanager
    def _stage(self, name: str, model: LoadedModel) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except InferenceFailed as error:
            log.error("%s failed in its %s: %s", model.name, name, error)
            self._failed_models.add(model)
            raise
        self.observer.stage_took(name, time.perf_counter() - start)


def _single_outcome(outcomes: Future[list[Answer | Exception]]) -> Future[Answer]:
    """Unwrap the future of a one-image request. Cancelling either future cancels the other."""
    only: Future[Answer] = Future()
    pending = weakref.ref(outcomes)  # a cycle would keep the image alive until a garbage collection

    def forward(done: Future[list[Answer | Exception]]) -> None:
        with suppress(InvalidStateError):  # cancelled meanwhile
            if done.cancelled():
                only.cancel()
            elif isinstance(outcome := done.result()[0], Exception):
                only.set_exception(outcome)
            else:
                only.set_result(outcome)

    only.add_done_callback(lambda _: (work := pending()) and work.cancel())
    outcomes.add_done_callback(forward)
    return only
