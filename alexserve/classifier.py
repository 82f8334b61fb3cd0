"""The engine in your own process."""

import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple, Self, get_args, overload

from PIL import Image

from alexserve.catalog import ModelChoice, find_models
from alexserve.engine.core import LARGEST_BATCH, Engine, NamedImage, Question
from alexserve.engine.results import Failure, Result, result_or_failure
from alexserve.model.decoding import ImageSource
from alexserve.model.errors import AlexserveError, InvalidRequest
from alexserve.model.options import MAX_MEGAPIXELS, TOP_K, CropCount, DeviceChoice, PrecisionChoice


class _Pending(NamedTuple):
    filename: str | None
    future: Future[list[Result | Exception]]

    def answer(self) -> Result | Failure:
        return result_or_failure(self.filename, self.future.result()[0])


class Classifier:
    """Classifies paths, encoded bytes and Pillow images. Threads may share one, and their work is batched together.

    `model` is "flowers" (the default, which knows five flowers), "imagenet", or the path of a model folder.
    """

    def __init__(
        self,
        model: ModelChoice | None = None,
        *,
        device: DeviceChoice = "auto",
        precision: PrecisionChoice = "auto",
        threads: int | None = None,
        max_megapixels: float = MAX_MEGAPIXELS,
    ) -> None:
        _require_choice("device", device, DeviceChoice)
        _require_choice("precision", precision, PrecisionChoice)
        if threads is not None and threads < 1:
            raise InvalidRequest("threads must be 1 or more")
        self._engine = Engine(find_models([] if model is None else [model]), device, precision, threads, max_megapixels)
        self._model = self._engine.model()
        self._close = weakref.finalize(self, self._engine.close)
        self.labels = self._model.manifest.labels
        self.device = self._engine.device
        self.device_reason = self._engine.device_reason
        self.precision = self._model.runner.precision

    @overload
    def predict(self, image: ImageSource, *, crops: CropCount = ..., top_k: int = ...) -> Result: ...  # type: ignore[overload-overlap]

    @overload
    def predict(
        self, image: Iterable[ImageSource], *, crops: CropCount = ..., top_k: int = ...
    ) -> list[Result | Failure]: ...

    def predict(
        self, image: ImageSource | Iterable[ImageSource], *, crops: CropCount = 10, top_k: int = TOP_K
    ) -> Result | list[Result | Failure]:
        """One image gives its `Result`, or raises. Several give a list, with a `Failure` for each bad one."""
        if not isinstance(image, str | os.PathLike | bytes | Image.Image) and isinstance(image, Iterable):
            return list(self.stream(image, crops=crops, top_k=top_k))
        [outcome] = self._submit(self._question(crops, top_k), image).future.result()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def stream(
        self, images: Iterable[ImageSource], *, crops: CropCount = 10, top_k: int = TOP_K
    ) -> Iterator[Result | Failure]:
        """Like `predict` on a list, but yields each answer in turn, and reads only a little way ahead."""
        question = self._question(crops, top_k)
        read_ahead = 2 * LARGEST_BATCH * self._engine.threads
        pending: deque[_Pending] = deque()
        try:
            for image in images:
                pending.append(self._submit(question, image))
                if len(pending) >= read_ahead:
                    yield pending.popleft().answer()
            while pending:
                yield pending.popleft().answer()
        finally:
            for _, future in pending:
                future.cancel()

    def close(self) -> None:
        """End the worker threads now, rather than when the classifier is collected."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _question(self, crops: CropCount, top_k: int) -> Question:
        _require_choice("crops", crops, CropCount)
        if top_k < 1:
            raise InvalidRequest("top_k must be 1 or more")
        return Question(self._model, crops, top_k)

    def _submit(self, question: Question, image: ImageSource) -> _Pending:
        named = self._named(image)
        return _Pending(named.filename, self._engine.submit(question, [named]))

    def _named(self, image: ImageSource) -> NamedImage:
        if isinstance(image, str | os.PathLike):
            return NamedImage(os.fsencode(image).decode(errors="backslashreplace"), image)
        if isinstance(image, bytes):
            return NamedImage(None, image)
        if not isinstance(image, Image.Image):
            raise TypeError(f"an image is a path, bytes or a Pillow image, not {type(image).__name__}")
        try:  # Read it now: the caller may close it, or seek to another frame, before a worker gets to it.
            return NamedImage(None, Image.fromarray(self._engine.decoder.decode(image)))
        except AlexserveError as error:
            return NamedImage(None, error)


def _require_choice(name: str, value: object, choices: object) -> None:
    if value not in get_args(choices):
        raise InvalidRequest(f"{name} must be one of {get_args(choices)}, not {value!r}")
