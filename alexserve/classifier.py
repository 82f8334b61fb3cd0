"""The Python API: classify images in the calling process."""

# A string is also an iterable of strings. The first overload wins, as it should.
# mypy: disable-error-code="overload-overlap"

import os
import weakref
from collections.abc import Iterable, Iterator
from io import IOBase
from typing import Self, TypedDict, Unpack, get_args, overload

from PIL import Image

from alexserve.catalog import ModelChoice, find_models
from alexserve.engine.engine import Engine, NamedImage
from alexserve.engine.results import ExplainedResult, Failure, Result, UncertainResult
from alexserve.engine.tasks import Answer, Explain, Predict, Task, Uncertainty
from alexserve.errors import AlexserveError, InvalidRequest
from alexserve.images.decoding import ImageSource
from alexserve.options import (
    MAX_MEGAPIXELS,
    CropCount,
    DeviceChoice,
    ExplainOptions,
    PrecisionChoice,
    PredictOptions,
    UncertaintyOptions,
)

Images = Iterable[ImageSource]


class ResultArguments(TypedDict, total=False):
    """See `alexserve.options` for each argument's meaning and default."""

    top_k: int
    coverage: float


class PredictArguments(ResultArguments, total=False):
    crops: CropCount


class UncertaintyArguments(PredictArguments, total=False):
    samples: int
    seed: int | None


class ExplainArguments(ResultArguments, total=False):
    label: str | None


class Classifier:
    """Classifies paths, encoded bytes and Pillow images. Threads may share one, and their work is batched together.

    `model` is "flowers" (the default, which knows five flowers), "imagenet", or the path of a model folder.
    Given one image, a method returns its result or raises. Given several, it returns a list, with a `Failure` in
    place of each unreadable image.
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
        for name, value, choices in [("device", device, DeviceChoice), ("precision", precision, PrecisionChoice)]:
            if value not in get_args(choices):
                raise InvalidRequest(f"{name} must be one of {get_args(choices)}, not {value!r}")
        if threads is not None and threads < 1:
            raise InvalidRequest("threads must be 1 or more")
        self._engine = Engine(find_models([] if model is None else [model]), device, precision, threads, max_megapixels)
        self._model = self._engine.model()
        self._finalizer = weakref.finalize(self, self._engine.close)
        self.labels = self._model.labels
        self.device = self._engine.device
        self.precision = self._model.precision

    @overload
    def predict(self, image: ImageSource, **options: Unpack[PredictArguments]) -> Result: ...
    @overload
    def predict(self, image: Images, **options: Unpack[PredictArguments]) -> list[Result | Failure]: ...
    def predict(self, image: ImageSource | Images, **options: Unpack[PredictArguments]) -> object:
        """Return the most likely labels, averaged over ten crops. `crops=1` uses only the centre crop."""
        return self._run(Predict(self._model, PredictOptions.checked(**options)), image)

    @overload
    def uncertainty(self, image: ImageSource, **options: Unpack[UncertaintyArguments]) -> UncertainResult: ...
    @overload
    def uncertainty(
        self, image: Images, **options: Unpack[UncertaintyArguments]
    ) -> list[UncertainResult | Failure]: ...
    def uncertainty(self, image: ImageSource | Images, **options: Unpack[UncertaintyArguments]) -> object:
        """Run `samples` passes of Monte-Carlo dropout. Pass a result's `seed` to reproduce it exactly."""
        return self._run(Uncertainty(self._model, UncertaintyOptions.checked(**options)), image)

    @overload
    def explain(self, image: ImageSource, **options: Unpack[ExplainArguments]) -> ExplainedResult: ...
    @overload
    def explain(self, image: Images, **options: Unpack[ExplainArguments]) -> list[ExplainedResult | Failure]: ...
    def explain(self, image: ImageSource | Images, **options: Unpack[ExplainArguments]) -> object:
        """Return a heat map for `label`, which defaults to the most likely one."""
        return self._run(Explain(self._model, ExplainOptions.checked(**options)), image)

    def stream(self, images: Images, **options: Unpack[PredictArguments]) -> Iterator[Result | Failure]:
        """Like `predict` on a list, but yields the results in order and reads only a few batches ahead."""
        return self._engine.stream(Predict(self._model, PredictOptions.checked(**options)), map(self._wrap, images))

    def close(self) -> None:
        """Wait for pending requests, then stop the engine's threads. Garbage collection also stops them."""
        try:
            self._engine.close(drain=True)
        finally:  # Ctrl-C may interrupt the wait
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self._finalizer()
        else:
            self.close()

    def _run(self, task: Task[Answer], image: ImageSource | Images) -> Answer | list[Answer | Failure]:
        if not isinstance(image, str | os.PathLike | bytes | Image.Image | IOBase) and isinstance(image, Iterable):
            return list(self._engine.stream(task, map(self._wrap, image)))
        [outcome] = self._engine.submit(task, [self._wrap(image)]).result()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _wrap(self, image: object) -> NamedImage:
        if isinstance(image, str | os.PathLike):
            return NamedImage.at(image)
        if isinstance(image, bytes):
            return NamedImage(None, image)
        if not isinstance(image, Image.Image):
            raise TypeError(f"an image is a path, bytes or a Pillow image, not {type(image).__name__}")
        try:  # Read it now: the caller may close it, or seek to another frame, before the engine reaches it.
            return NamedImage(None, self._engine.decoder.decode(image, self._model.backend.preprocessing.resize))
        except AlexserveError as error:
            return NamedImage(None, error)
