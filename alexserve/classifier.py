"""The engine in your own process."""

# A string is also an iterable of strings. The first overload wins, as it should.
# mypy: disable-error-code="overload-overlap"

import os
import weakref
from collections.abc import Iterable, Iterator
from io import IOBase
from typing import Self, TypedDict, Unpack, get_args, overload

from PIL import Image

from alexserve.catalog import ModelChoice, find_models
from alexserve.engine.core import Engine, NamedImage
from alexserve.engine.questions import Answer, Explain, Predict, Question, Uncertainty, seed_or_fresh
from alexserve.engine.results import ExplainedResult, Failure, Result, UncertainResult
from alexserve.model.decoding import ImageSource
from alexserve.model.errors import AlexserveError, InvalidRequest
from alexserve.model.options import MAX_MEGAPIXELS, SAMPLES, CropCount, DeviceChoice, PrecisionChoice

Images = Iterable[ImageSource]


class Options(TypedDict, total=False):
    top_k: int
    """How many labels to give: 5."""
    coverage: float
    """How often `prediction_set` must hold the true label: 0.9."""


class Classifier:
    """Classifies paths, encoded bytes and Pillow images. Threads may share one, and their work is batched together.

    `model` is "flowers" (the default, which knows five flowers), "imagenet", or the path of a model folder.
    Given one image, a method returns its result or raises. Given several, it returns a list, with a `Failure` in
    the place of each bad one.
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
        self._close_at_once = weakref.finalize(self, self._engine.close)
        self.labels = self._model.manifest.labels
        self.device = self._engine.device
        self.precision = self._model.runner.precision

    @overload
    def predict(self, image: ImageSource, *, crops: CropCount = ..., **options: Unpack[Options]) -> Result: ...
    @overload
    def predict(
        self, image: Images, *, crops: CropCount = ..., **options: Unpack[Options]
    ) -> list[Result | Failure]: ...
    def predict(self, image: ImageSource | Images, *, crops: CropCount = 10, **options: Unpack[Options]) -> object:
        """The likeliest labels: the mean over ten crops, or the centre crop's with `crops=1`."""
        return self._ask(Predict(self._model, crops, **options), image)

    @overload
    def uncertainty(
        self,
        image: ImageSource,
        *,
        samples: int = ...,
        seed: int | None = ...,
        crops: CropCount = ...,
        **options: Unpack[Options],
    ) -> UncertainResult: ...
    @overload
    def uncertainty(
        self,
        image: Images,
        *,
        samples: int = ...,
        seed: int | None = ...,
        crops: CropCount = ...,
        **options: Unpack[Options],
    ) -> list[UncertainResult | Failure]: ...
    def uncertainty(
        self,
        image: ImageSource | Images,
        *,
        samples: int = SAMPLES,
        seed: int | None = None,
        crops: CropCount = 1,
        **options: Unpack[Options],
    ) -> object:
        """Monte-Carlo dropout. A result's `seed` repeats it exactly."""
        return self._ask(Uncertainty(self._model, crops, samples=samples, seed=seed_or_fresh(seed), **options), image)

    @overload
    def explain(
        self, image: ImageSource, *, label: str | None = ..., **options: Unpack[Options]
    ) -> ExplainedResult: ...
    @overload
    def explain(
        self, image: Images, *, label: str | None = ..., **options: Unpack[Options]
    ) -> list[ExplainedResult | Failure]: ...
    def explain(self, image: ImageSource | Images, *, label: str | None = None, **options: Unpack[Options]) -> object:
        """A heat map for `label`, or for the likeliest."""
        return self._ask(Explain(self._model, label=label, **options), image)

    def stream(
        self, images: Images, *, crops: CropCount = 10, **options: Unpack[Options]
    ) -> Iterator[Result | Failure]:
        """Like `predict` on a list, but yields each answer in turn, and reads only a little way ahead."""
        return self._engine.stream(Predict(self._model, crops, **options), map(self._named, images))

    def close(self) -> None:
        """Finish what other threads have asked, and end the workers now rather than when this is collected."""
        try:
            self._engine.close(drain=True)
        finally:  # Ctrl-C may cut that short
            self._close_at_once()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self._close_at_once()
        else:
            self.close()

    def _ask(self, question: Question[Answer], image: ImageSource | Images) -> Answer | list[Answer | Failure]:
        if not isinstance(image, str | os.PathLike | bytes | Image.Image | IOBase) and isinstance(image, Iterable):
            return list(self._engine.stream(question, map(self._named, image)))
        [outcome] = self._engine.submit(question, [self._named(image)]).result()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _named(self, image: object) -> NamedImage:
        if isinstance(image, str | os.PathLike):
            return NamedImage.at(image)
        if isinstance(image, bytes):
            return NamedImage(None, image)
        if not isinstance(image, Image.Image):
            raise TypeError(f"an image is a path, bytes or a Pillow image, not {type(image).__name__}")
        try:  # Read it now: the caller may close it, or seek to another frame, before a worker gets to it.
            return NamedImage(None, self._engine.decoder.locate(image))
        except AlexserveError as error:
            return NamedImage(None, error)
