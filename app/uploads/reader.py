"""Reads the images from a request body, which may be a form, JSON with base64, or a raw file."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Final, TypeVar

from fastapi import Request
from python_multipart.multipart import parse_options_header

from alexserve.app.limits.admission import Reservation, read_all
from alexserve.app.schemas import Base64Images
from alexserve.app.uploads.compression import read_inflated
from alexserve.app.uploads.forms import (
    MAX_TEXT_FIELDS,
    has_url_encoded_file,
    read_parts,
    select_uploads,
    url_encoded_images,
)
from alexserve.app.uploads.json_bodies import Shape, from_base64, parse_json
from alexserve.engine.engine import NamedImage
from alexserve.errors import InvalidRequest, TooLarge, UnreadableImage
from alexserve.images.formats.detection import HEAD_SIZE, format_of, why_unreadable

T = TypeVar("T")

_JSON_ADVICE: Final = 'Send {"image": BASE64} or {"images": [BASE64, ...]}, with options in the URL'
_MAX_INLINE_BYTES: Final = 256 * 1024  # a smaller body takes less time to parse than to hand to a thread
_URL_ENCODED: Final = b"application/x-www-form-urlencoded"
_LOOKALIKES: Final = {
    b"{": "JSON: send it with Content-Type: application/json",
    b"--": "a multipart form: let the client set Content-Type, which must give the boundary",
    b"\x1f\x8b": "gzip: send it with Content-Encoding: gzip",
}


class UploadReader:
    def __init__(self, max_images: int) -> None:
        self._max_images = max_images
        self._max_fields = 2 * max_images + MAX_TEXT_FIELDS
        # Parsing briefly takes three times the body's size and holds the GIL, so more threads would only cost memory.
        self._parsing_thread = ThreadPoolExecutor(1, "alexserve-parsing")

    async def read(self, request: Request, reservation: Reservation) -> list[NamedImage]:
        return await self.read_with(self._images_in_json, request, reservation)

    async def read_with(
        self, from_json: Callable[[bytes], T], request: Request, reservation: Reservation
    ) -> list[NamedImage] | T:
        """Like `read`, for a protocol that has its own JSON format."""
        media_type, parameters = parse_options_header(request.headers.get("content-type"))
        if media_type.startswith(b"multipart/"):
            return await self._read_multipart(parameters.get(b"boundary"), request, reservation)
        body = await read_all(read_inflated(request, reservation))
        # Many clients use one content type for all requests, so trust an image's first bytes over the header.
        if not format_of(head := body[:HEAD_SIZE]):
            if media_type.endswith((b"/json", b"+json")):
                return await self._parse(from_json, body)
            if media_type == _URL_ENCODED and (images := await self._parse(self._images_in_form, body)):
                return images
            _refuse_lookalikes(head)
        # Every image format has one of these bytes in its header, and `curl -d` removes them all.
        if media_type == _URL_ENCODED and head and not set(head) & set(b"\0\r\n"):
            raise UnreadableImage(f"{why_unreadable(head)}. Note that `curl -d` damages files: use --data-binary @FILE")
        return [NamedImage(None, body)]

    async def parsed(self, parse: Callable[[bytes], T], request: Request, reservation: Reservation) -> T:
        """Reads the whole body and calls `parse` on it, whatever the content type."""
        return await self._parse(parse, await read_all(read_inflated(request, reservation)))

    def validated(self, shape: type[Shape], json: bytes, advice: str) -> Shape:
        return parse_json(shape, json, self._max_fields, advice)

    def check_image_count(self, count: int) -> None:
        if count > self._max_images:
            raise TooLarge(f"the request is over the limit of {self._max_images} images")

    async def _parse(self, parse: Callable[[bytes], T], body: bytes) -> T:
        return parse(body) if len(body) <= _MAX_INLINE_BYTES else await self._in_thread(lambda: parse(body))

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._parsing_thread, work)

    async def _read_multipart(
        self, boundary: bytes | None, request: Request, reservation: Reservation
    ) -> list[NamedImage]:
        if not boundary:
            raise InvalidRequest(
                "Content-Type says multipart but gives no boundary: "
                "let the client set it for a form, or use application/octet-stream for a file's own bytes"
            )
        uploads = select_uploads(await read_parts(boundary, read_inflated(request, reservation), self._max_fields))
        self.check_image_count(len(uploads))

        def images() -> list[NamedImage]:
            return [part.as_image() for part in uploads]

        return await self._in_thread(images) if any(part.needs_decoding for part in uploads) else images()

    def _images_in_form(self, body: bytes) -> list[NamedImage]:
        images = url_encoded_images(body, self._max_fields) if has_url_encoded_file(body) else []
        self.check_image_count(len(images))
        return images

    def _images_in_json(self, body: bytes) -> list[NamedImage]:
        parsed = self.validated(Base64Images, body, _JSON_ADVICE)
        if (parsed.image is None) == (not parsed.images):
            raise InvalidRequest(f"the JSON must have either one image or a list of them. {_JSON_ADVICE}")
        texts = parsed.images or [parsed.image or b""]
        self.check_image_count(len(texts))
        return [NamedImage(None, from_base64(text)) for text in texts]


def only_one(images: Sequence[NamedImage]) -> NamedImage:
    if len(images) != 1:
        raise InvalidRequest(f"this route takes one image a request, not {len(images)}: /v1/predict takes several")
    return images[0]


def _refuse_lookalikes(head: bytes) -> None:
    for start, kind in _LOOKALIKES.items():
        if head.lstrip().startswith(start):
            raise UnreadableImage(f"this is not an image but looks like {kind}")
