"""The pictures in a request body: a multipart form, JSON with base64, or a file's own bytes."""

import asyncio
import base64
import binascii
import codecs
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from typing import Final, TypeVar

from pydantic import BaseModel, ValidationError
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from alexserve.app.schemas import OPTION_NAMES, Base64Images
from alexserve.engine.core import NamedImage
from alexserve.model.errors import InvalidRequest, TooLarge, UnreadableImage, first_fault
from alexserve.model.formats import HEAD_SIZE, format_of, why_unopened

T = TypeVar("T")
Shape = TypeVar("Shape", bound=BaseModel)

_MOST_TEXT_FIELDS: Final = 100
_JSON_ADVICE: Final = 'Send {"image": BASE64} or {"images": [BASE64, ...]}, with options in the URL'
_URL_SAFE_TO_STANDARD: Final = bytes.maketrans(b"-_", b"+/")


class UploadReader:
    def __init__(self, max_images: int) -> None:
        self._max_images = max_images
        # Parsing JSON briefly triples its size and holds the GIL, so more threads would only cost memory.
        self._json_thread = ThreadPoolExecutor(1, "alexserve-json")

    async def read(self, content_type: str | None, chunks: AsyncIterator[bytes]) -> list[NamedImage]:
        media_type, parameters = parse_options_header(content_type)
        if media_type == b"multipart/form-data":
            return await self._read_form(parameters.get(b"boundary"), chunks)
        if is_json(content_type):
            return await self.parsed(self._images_in_json, chunks)
        body = await _whole(chunks)
        _refuse_common_slips(media_type, body[:HEAD_SIZE])
        return [NamedImage(None, body)]

    async def parsed(self, parse: Callable[[bytes], T], chunks: AsyncIterator[bytes]) -> T:
        """What `parse` makes of the whole body, away from the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._json_thread, parse, await _whole(chunks))

    def validated(self, shape: type[Shape], json: bytes, advice: str) -> Shape:
        # Millions of tiny values would take gigabytes to parse. Each needs a comma, and a data URL has one more.
        if json.count(b",") > 2 * self._max_images + _MOST_TEXT_FIELDS:
            raise TooLarge(f"the JSON has too many values: send up to {self._max_images} pictures, each as base64")
        try:
            return shape.model_validate_json(json.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            raise InvalidRequest(f"{first_fault(error)}. {advice}") from None

    def require_few_enough(self, count: int) -> None:
        if count > self._max_images:
            raise TooLarge(f"the request is over the limit of {self._max_images} pictures")

    async def _read_form(self, boundary: bytes | None, chunks: AsyncIterator[bytes]) -> list[NamedImage]:
        images: list[NamedImage] = []
        ended = asyncio.Event()

        def add(filename: str | None, content: bytes) -> None:
            images.append(NamedImage(filename, content))
            self.require_few_enough(len(images))

        def on_file(file: File) -> None:
            with file.file_object as stored:
                stored.seek(0)
                content = stored.read()
            # A browser sends an unused file input as a file with no name and no content.
            if content or file.file_name:
                add((file.file_name or b"").decode(errors="replace") or None, content)

        def on_field(field: Field) -> None:
            name, content = (field.field_name or b"").decode(errors="replace"), field.value or b""
            if name in OPTION_NAMES:
                raise InvalidRequest(f"options go in the URL, not in the form: add ?{name}=...")
            if b"\0" in content and format_of(content[:HEAD_SIZE]):  # a picture that was sent without a file name
                add(None, content)

        config = {"MAX_MEMORY_FILE_SIZE": None, "MAX_FIELDS": self._max_images + _MOST_TEXT_FIELDS}
        try:
            parser = FormParser("multipart/form-data", on_field, on_file, ended.set, boundary, config=config)
            async for chunk in chunks:
                parser.write(chunk)
            if not ended.is_set():
                raise InvalidRequest("the multipart form is cut short: its closing boundary is missing")
            if not images:
                raise InvalidRequest("the form has no file: with curl, put @ before the name, as in -F file=@photo.jpg")
            return images.copy()
        except (FormParserError, binascii.Error) as error:
            raise InvalidRequest(f"the multipart form is malformed: {error}") from None
        finally:
            images.clear()  # the parser's callbacks form a cycle, which would keep the uploads until a collection

    def _images_in_json(self, body: bytes) -> list[NamedImage]:
        parsed = self.validated(Base64Images, body, _JSON_ADVICE)
        if (parsed.image is None) == (not parsed.images):
            raise InvalidRequest(f"the JSON must have either one image or a list of them. {_JSON_ADVICE}")
        texts = parsed.images or [parsed.image or ""]
        self.require_few_enough(len(texts))
        return [NamedImage(None, from_base64(text)) for text in texts]


def only_one(images: Sequence[NamedImage]) -> NamedImage:
    if len(images) != 1:
        raise InvalidRequest(f"this route takes one image a request, not {len(images)}: /v1/predict takes several")
    return images[0]


def is_json(content_type: str | None) -> bool:
    return parse_options_header(content_type)[0] == b"application/json"


def from_base64(text: str) -> bytes | UnreadableImage:
    if text.startswith(("http://", "https://")):
        return UnreadableImage("this is a URL, and the server downloads nothing: send the file itself as base64")
    if text.startswith("data:"):
        text = text.partition(",")[2]
    try:
        digits = text.encode().translate(_URL_SAFE_TO_STANDARD, delete=b" \t\r\n")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error as error:
        return UnreadableImage(f"this is not base64: {error}")


async def _whole(chunks: AsyncIterator[bytes]) -> bytes:
    buffer = BytesIO()
    async for chunk in chunks:
        buffer.write(chunk)
    return buffer.getvalue()


def _refuse_common_slips(media_type: bytes, head: bytes) -> None:
    if head.lstrip().startswith(b"{"):
        raise UnreadableImage("this is not a picture but looks like JSON: send it with Content-Type: application/json")
    # Every picture format has one of these bytes in its header, and `curl -d` removes them all.
    if media_type == b"application/x-www-form-urlencoded" and head and not set(head) & set(b"\0\r\n"):
        raise UnreadableImage(f"{why_unopened(head)}. Note that `curl -d` damages files: use --data-binary @FILE")
