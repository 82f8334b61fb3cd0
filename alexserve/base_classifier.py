"""The methods that `Classifier` and `Client` share."""

# A string is also an iterable of strings. The first overload wins, as it should.
# mypy: disable-error-code="overload-overlap"

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Literal, Self, TypedDict, Unpack, cast, overload

import numpy as np
from PIL import Image

from alexserve.engine.results import EmbeddingResult, ExplainedResult, Failure, Result, UncertainResult
from alexserve.errors import TooLarge, UnreadableImage
from alexserve.images.decoding import Decoded, Decoder
from alexserve.images.preprocessing import Preprocessing
from alexserve.inputs import Images, OneImage, filename_of, is_several, source_of
from alexserve.options import CropCount, CropOptions, EmbedOptions, ExplainOptions, PredictOptions, UncertaintyOptions

Method = Literal["predict", "uncertainty", "explain", "embed"]
Source = str | os.PathLike[str] | bytes | Decoded | UnreadableImage | TooLarge
"""A file, the square that was cut from pixels, or the reason why the image has already failed."""
Named = tuple[str | None, Source]


class CropArguments(TypedDict, total=False):
    """See `alexserve.options` for each argument's meaning and default."""

    crops: CropCount


class ResultArguments(TypedDict, total=False):
    top_k: int
    coverage: float


class PredictArguments(CropArguments, ResultArguments): ...


class UncertaintyArguments(PredictArguments, total=False):
    samples: int
    seed: int | None


class ExplainArguments(ResultArguments, total=False):
    label: str | None


class BaseClassifier(ABC):
    """An image is a path, encoded bytes, an open file, a Pillow image, or an array or a tensor of uint8 RGB.

    Given one image, a method returns its result or raises. Given several, it returns a list, with a `Failure` in
    place of each unreadable image.
    """

    _decoder: Decoder

    @overload
    def predict(self, image: OneImage, **options: Unpack[PredictArguments]) -> Result: ...
    @overload
    def predict(self, image: Images, **options: Unpack[PredictArguments]) -> list[Result | Failure]: ...
    def predict(self, image: OneImage | Images, **options: Unpack[PredictArguments]) -> object:
        """Return the most likely labels, averaged over ten crops. `crops=1` uses only the centre crop."""
        return self._run("predict", PredictOptions.checked(**options), image)

    @overload
    def uncertainty(self, image: OneImage, **options: Unpack[UncertaintyArguments]) -> UncertainResult: ...
    @overload
    def uncertainty(
        self, image: Images, **options: Unpack[UncertaintyArguments]
    ) -> list[UncertainResult | Failure]: ...
    def uncertainty(self, image: OneImage | Images, **options: Unpack[UncertaintyArguments]) -> object:
        """Run `samples` passes of Monte-Carlo dropout. Pass a result's `seed` to reproduce it exactly."""
        return self._run("uncertainty", UncertaintyOptions.checked(**options), image)

    @overload
    def explain(self, image: OneImage, **options: Unpack[ExplainArguments]) -> ExplainedResult: ...
    @overload
    def explain(self, image: Images, **options: Unpack[ExplainArguments]) -> list[ExplainedResult | Failure]: ...
    def explain(self, image: OneImage | Images, **options: Unpack[ExplainArguments]) -> object:
        """Return a heat map for `label`, which defaults to the most likely one."""
        return self._run("explain", ExplainOptions.checked(**options), image)

    @overload
    def embed(self, image: OneImage, **options: Unpack[CropArguments]) -> EmbeddingResult: ...
    @overload
    def embed(self, image: Images, **options: Unpack[CropArguments]) -> list[EmbeddingResult | Failure]: ...
    def embed(self, image: OneImage | Images, **options: Unpack[CropArguments]) -> object:
        """Return a vector of unit length, for similarity search. `crops=10` averages it over ten crops."""
        return self._run("embed", EmbedOptions.checked(**options), image)

    def stream(self, images: Images, **options: Unpack[PredictArguments]) -> Iterator[Result | Failure]:
        """Like `predict` on a list, but yields the results in order and reads only a few batches ahead."""
        several = images if is_several(images) else [cast(OneImage, images)]
        return self._answers("predict", PredictOptions.checked(**options), map(self._named, several))

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close()

    @abstractmethod
    def _preprocessing(self) -> Preprocessing: ...

    @abstractmethod
    def _answers(self, method: Method, options: CropOptions, images: Iterable[Named]) -> Iterator[Any]:
        """Yield a result or a `Failure` for each image, in order."""

    def _run(self, method: Method, options: CropOptions, image: Any) -> object:
        if is_several(image):
            return list(self._answers(method, options, map(self._named, image)))
        [answer] = self._answers(method, options, [self._named(image)])
        if isinstance(answer, Failure):
            raise answer.error.as_exception()
        return answer

    def _named(self, image: OneImage) -> Named:
        try:
            if isinstance(source := source_of(image), Image.Image | np.ndarray):
                # Decode it now: the caller may close it, or reuse its memory, before its turn comes.
                return filename_of(image), self._decoder.decode(source, self._preprocessing())
            return filename_of(image), source
        except (UnreadableImage, TooLarge) as error:
            return filename_of(image), error
