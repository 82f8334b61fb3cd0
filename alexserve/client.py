"""The Python API over HTTP: classify images on a server."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from threading import Thread
from typing import Any, Final, NamedTuple
from urllib.parse import urlencode

import urllib3
from PIL import Image
from pydantic import BaseModel
from pydantic_core import from_json

from alexserve.base_classifier import BaseClassifier, Method, Named, Source
from alexserve.engine.results import (
    EmbeddingResult,
    ExplainedResult,
    Failure,
    Problem,
    Result,
    UncertainResult,
    result_or_failure,
)
from alexserve.errors import AlexserveError, InvalidRequest, TooLarge, UnknownModel, UnreadableImage, one_line
from alexserve.images.decoding import Decoded, Decoder
from alexserve.images.preprocessing import Preprocessing
from alexserve.images.streams import read_stream
from alexserve.options import CropOptions

_RESULTS: Final[dict[Method, type[BaseModel]]] = {
    "predict": Result,
    "uncertainty": UncertainResult,
    "explain": ExplainedResult,
    "embed": EmbeddingResult,
}
_BATCH_IMAGES: Final = 16
_BATCH_BYTES: Final = 8_000_000
_SECONDS_TO_KEEP_PREPROCESSING: Final = 1  # a rollout may change it
_KEPT_CONNECTIONS: Final = 32


class Unreachable(AlexserveError):
    code = "unreachable"


class BadReply(AlexserveError):
    code = "bad_reply"


class _Upload(NamedTuple):
    filename: str | None
    source: Source
    file: bytes | AlexserveError


class Client(BaseClassifier):
    """Has `Classifier`'s methods and results, from the server at `url`. Threads may share one.

    `model` is one of the server's models, by default its first. `timeout` is how many seconds to wait for a reply.
    A request that gets 503 is sent again up to `retries` times. A call with many images keeps up to `concurrency`
    requests under way.
    """

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        *,
        model: str | None = None,
        timeout: float = 120,
        retries: int = 10,
        concurrency: int = 4,
    ) -> None:
        if not url.lower().startswith(("http://", "https://")):
            raise InvalidRequest(f"the server's URL must start with http:// or https://, and {url!r} does not")
        if not (key := (api_key or "").strip()).isprintable():
            raise InvalidRequest("the API key has a line break or another unprintable character inside it")
        if concurrency < 1:
            raise InvalidRequest("concurrency must be 1 or more")
        self.url, self.model, self._concurrency = url.rstrip("/"), model, concurrency
        # Headers are sent as Latin-1, and the server compares UTF-8.
        self._headers = {"Authorization": f"Bearer {key}".encode().decode("latin-1")} if key else {}
        retry = urllib3.Retry(
            total=retries,
            connect=2,
            read=2,
            other=0,
            allowed_methods=None,  # POST too, as a prediction changes nothing
            status_forcelist=[503],
            backoff_factor=0.25,
            backoff_max=5,
            raise_on_status=False,
        )
        self._http = urllib3.PoolManager(maxsize=max(_KEPT_CONNECTIONS, concurrency), retries=retry, timeout=timeout)
        self._decoder = Decoder()
        self._known: tuple[Preprocessing, float] | None = None

    def __repr__(self) -> str:
        return f"Client({self.url!r}, model={self.model!r})"

    @property
    def labels(self) -> tuple[str, ...]:
        """Like `version`, `device` and `precision`, this asks the server each time, since a rollout may change it."""
        return tuple(self._description()["labels"])

    @property
    def version(self) -> str:
        return str(self._description()["version"])

    @property
    def device(self) -> str:
        return str(self._description()["device"])

    @property
    def precision(self) -> str:
        return str(self._description()["precision"])

    def close(self) -> None:
        """Close the connections that are kept open between requests."""
        self._http.clear()

    def _preprocessing(self) -> Preprocessing:
        """Pixels are cut to the model's square here, so that a large image costs no more to send than a small one."""
        if self._known is None or time.monotonic() > self._known[1]:
            fields = self._description()["preprocessing"]
            self._known = Preprocessing.model_validate(fields), time.monotonic() + _SECONDS_TO_KEEP_PREPROCESSING
        return self._known[0]

    def _answers(self, method: Method, options: CropOptions, images: Iterable[Named]) -> Iterator[Any]:
        # Options that were not given are left to the server, which may have its own default for `crops`.
        query = options.model_dump(exclude_unset=True, exclude_none=True) | {"model": self.model or ""}
        if method == "uncertainty":  # one call has one seed, however many requests it takes
            query.setdefault("seed", secrets.randbits(32))
        ask = partial(self._batch_answers, method, query)
        pending: deque[Future[list[Any]]] = deque()
        batch: list[_Upload] = []
        for filename, source in images:
            batch.append(_Upload(filename, source, _file_of(source)))
            if _is_full(batch):
                pending.append(_in_background(partial(ask, batch)))
                batch = []
            # A slow source, such as a camera, gets each reply at its next image.
            while pending and (pending[0].done() or len(pending) == self._concurrency):
                yield from pending.popleft().result()
        if not pending:  # a few images need no thread
            yield from ask(batch)
            return
        for reply in [*pending, _in_background(partial(ask, batch))]:
            yield from reply.result()

    def _batch_answers(self, method: Method, query: dict[str, Any], batch: list[_Upload]) -> list[Any]:
        entries = self._entries(method, query, _files_in(batch))
        return [_answer(method, each, next(entries) if isinstance(each.file, bytes) else each.file) for each in batch]

    def _entries(
        self, method: Method, query: dict[str, Any], files: list[bytes]
    ) -> Iterator[dict[str, Any] | AlexserveError]:
        """Yield each file's entry in the reply, or its error. A request that is refused as a whole is halved."""
        size = len(files)
        while files:
            try:
                reply = self._request("POST", f"{method}?{urlencode(query)}", files[:size])
            except (TooLarge, UnreadableImage) as error:  # over a limit, or every image is bad
                if str(error).startswith("samples "):  # the only limit that is not on the images
                    raise
                if size > 1:
                    size //= 2
                    continue
                yield error
            else:
                yield from reply["results"]
            files = files[size:]

    def _description(self) -> dict[str, Any]:
        models: dict[str, dict[str, Any]] = {each["name"]: each for each in self._request("GET", "models")["models"]}
        if (name := self.model or next(iter(models))) not in models:
            raise UnknownModel(f"there is no model {name!r} at {self.url}: choose from {', '.join(models)}")
        return models[name]

    def _request(self, verb: str, route: str, files: list[bytes] | None = None) -> Any:
        body, headers = None, self._headers
        if files:
            body, content_type = urllib3.encode_multipart_formdata([("file", ("image", file)) for file in files])
            headers = headers | {"Content-Type": content_type}
        try:
            response = self._http.request(verb, f"{self.url}/v1/{route}", body=body, headers=headers)
        except urllib3.exceptions.HTTPError as error:
            cause = one_line(getattr(error, "reason", None) or error)
            raise Unreachable(f"no answer from {self.url}: {cause}") from error
        with suppress(ValueError):  # not JSON
            match reply := from_json(response.data):
                case {"results": list()} | {"models": list()}:
                    return reply
                case {"code": str(code), "detail": str(detail)}:
                    raise Problem(code=code, detail=detail).as_exception()
        kind = TooLarge if response.status == 413 else BadReply  # from a proxy, or from another kind of server
        raise kind(f"{self.url} answered {response.status} {response.reason}, and not as alexserve does")


def _in_background(work: Callable[[], list[Any]]) -> Future[list[Any]]:
    """A `ThreadPoolExecutor` would keep an interrupted program waiting, and takes no work once the main thread ends."""
    future: Future[list[Any]] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, name="alexserve-client", daemon=True).start()
    return future


def _file_of(source: Source) -> bytes | AlexserveError:
    if isinstance(source, bytes | AlexserveError):
        return source
    if isinstance(source, Decoded):
        Image.fromarray(source.pixels).save(bitmap := BytesIO(), "BMP")  # lossless, in a tenth of PNG's time
        return bitmap.getvalue()
    try:
        with Path(source).open("rb") as file:
            return read_stream(file)
    except OSError as error:
        return UnreadableImage(f"cannot open the file: {error.strerror}")
    except TooLarge as error:
        return error


def _files_in(batch: list[_Upload]) -> list[bytes]:
    return [each.file for each in batch if isinstance(each.file, bytes)]


def _is_full(batch: list[_Upload]) -> bool:
    return len(batch) == _BATCH_IMAGES or sum(map(len, _files_in(batch))) >= _BATCH_BYTES


def _answer(method: Method, upload: _Upload, entry: dict[str, Any] | AlexserveError) -> Any:
    if isinstance(entry, AlexserveError):
        return result_or_failure(upload.filename, entry)
    if "box" in entry and isinstance(upload.source, Decoded):
        entry["box"] = _in_whole_image(entry["box"], upload.source)
    return (Failure if "error" in entry else _RESULTS[method]).model_validate(entry | {"filename": upload.filename})


def _in_whole_image(box: list[float], sent: Decoded) -> list[float]:
    """The server saw only the square, and gave the box in the square's pixels."""
    left, top, right, bottom = sent.square
    axes = [(left, right - left), (top, bottom - top)] * 2
    return [round(start + span * edge / len(sent.pixels), 2) for edge, (start, span) in zip(box, axes, strict=True)]
