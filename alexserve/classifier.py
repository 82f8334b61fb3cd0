"""The Python API: classify images in the calling process."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import starmap
from typing import Any, Final, get_args

from alexserve.base_classifier import BaseClassifier, Method, Named
from alexserve.catalog import ModelChoice, find_models
from alexserve.engine.engine import Engine, NamedImage
from alexserve.engine.tasks import Embed, Explain, Predict, Task, Uncertainty
from alexserve.errors import InvalidRequest
from alexserve.images.preprocessing import Preprocessing
from alexserve.options import MAX_MEGAPIXELS, CropOptions, DeviceChoice, PrecisionChoice

_TASKS: Final[dict[Method, Callable[..., Task[Any]]]] = {
    "predict": Predict,
    "uncertainty": Uncertainty,
    "explain": Explain,
    "embed": Embed,
}


class Classifier(BaseClassifier):
    """Runs a model in this process. Threads may share one, and their work is batched together.

    `model` is "flowers" (the default, which knows five flowers), "imagenet", or the path of a model folder.
    An image is a path, encoded bytes, an open file, a Pillow image, or an array or a tensor of uint8 RGB.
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
        self._decoder = self._engine.decoder
        self._finalizer = weakref.finalize(self, self._engine.close)
        self.labels = self._model.labels
        self.version = self._model.version
        self.device = self._engine.device
        self.precision = self._model.precision

    def __repr__(self) -> str:
        model = f"{self._model.name!r}, version {self.version}, {len(self.labels)} labels"
        return f"<Classifier {model}, on {self.device} in {self.precision}>"

    def close(self) -> None:
        """Wait for pending requests, then stop the engine's threads. Garbage collection also stops them."""
        try:
            self._engine.close(drain=True)
        finally:  # Ctrl-C may interrupt the wait
            self._finalizer()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self._finalizer()
        else:
            self.close()

    def _preprocessing(self) -> Preprocessing:
        return self._model.backend.preprocessing

    def _answers(self, method: Method, options: CropOptions, images: Iterable[Named]) -> Iterator[Any]:
        return self._engine.stream(_TASKS[method](self._model, options), starmap(NamedImage, images))
