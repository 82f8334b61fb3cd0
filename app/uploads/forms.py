"""The uploads in a form, multipart or URL-encoded, told apart from its text fields."""

import binascii
import logging
import re
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from io import BytesIO
from typing import Final
from urllib.parse import unquote_to_bytes

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from alexserve.app.schemas import OPTION_NAMES
from alexserve.app.uploads.json_bodies import from_base64
from alexserve.engine.engine import NamedImage
from alexserve.errors import InvalidRequest, TooLarge, UnreadableImage
from alexserve.images.formats.detection import HEAD_SIZE, format_of

MAX_TEXT_FIELDS: Final = 100

_MAX_PART_HEADERS: Final = 16
_MAX_PART_HEADER: Final = 4224
_TEXT_FIELD_TYPES: Final = (b"", b"text/plain", b"application/json")
_CONTROL_BYTE: Final = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_DOCUMENT_START: Final = re.compile(rb"\s*(%PDF-|%!PS|(<[?!].*)?<svg)", re.DOTALL)
_DATA_URL_START: Final = re.compile(rb"data:[^,]*;base64,")
_ENCODED_WORD: Final = re.compile(rb"=\?utf-8\?B\?(.*)\?=", re.IGNORECASE)
_URL_ENCODED_START: Final = re.compile(rb"[\w.%+-]{1,100}=")
_URL_ENCODED_FIELD: Final = re.compile(rb"([^&=]*)=?([^&]*)&*")
_URL_TO_QUOTED_PRINTABLE: Final = bytes.maketrans(b"%+", b"= ")
_TORCHSERVE_FIELDS: Final = (b"data", b"body")

# A malformed form is the caller's news, and would let any caller add warnings to the log.
logging.getLogger("python_multipart").setLevel(logging.ERROR)


@dataclass
class Part:
    """One part of a multipart form."""

    headers: dict[bytes, bytes] = field(default_factory=dict)
    content: BytesIO = field(default_factory=BytesIO)

    @property
    def name(self) -> bytes:
        return self._disposition.get(b"name", b"")

    @property
    def family(self) -> bytes:
        """What `file1` and `file2`, or `file[0]` and `file[1]`, have in common."""
        return self.name.translate(None, b"0123456789")

    @cached_property
    def filename(self) -> str | None:
        """`filename*` comes first, as in RFC 6266. Beside it, .NET writes `filename` as in an email (RFC 2047)."""
        if b"filename*" in (header := self.headers.get(b"content-disposition", b"")):
            # python-multipart skips any parameter with a star in its name.
            starred = parse_options_header(header.replace(b"filename*", b"starred"))[1].get(b"starred", b"")
            if name := unquote_to_bytes(starred.split(b"'", 2)[-1]):
                return name.decode("latin-1" if starred.lower().startswith(b"iso-8859-1'") else "utf-8", "replace")
        name = self._disposition.get(b"filename", b"")
        if (word := _ENCODED_WORD.fullmatch(name)) and isinstance(decoded := from_base64(word[1]), bytes):
            name = decoded
        return name.decode(errors="replace") or None

    @property
    def is_empty(self) -> bool:
        return not self._head

    @property
    def is_unused_input(self) -> bool:
        """What a browser sends for a file input in which nothing was chosen."""
        return b"filename" in self._disposition and not self.filename and self.is_empty

    @cached_property
    def is_file(self) -> bool:
        """Whether its own headers or content show it."""
        if self.filename or b"filename" in self._disposition or not self.name:
            return True
        if parse_options_header(self.headers.get(b"content-type"))[0] not in _TEXT_FIELD_TYPES:
            return True
        return _starts_a_file(self._head) or self._is_base64

    @property
    def needs_decoding(self) -> bool:
        return self._transfer_encoding == b"quoted-printable" or self._is_base64

    def as_image(self) -> NamedImage:
        content = self.content.getvalue()
        if self._transfer_encoding == b"quoted-printable":
            content = binascii.a2b_qp(content)
        return NamedImage(self.filename, from_base64(content) if self._is_base64 else content)

    @cached_property
    def _disposition(self) -> dict[bytes, bytes]:
        return parse_options_header(self.headers.get(b"content-disposition"))[1]

    @property
    def _transfer_encoding(self) -> bytes:
        return self.headers.get(b"content-transfer-encoding", b"").lower()

    @property
    def _head(self) -> bytes:
        return self.content.getvalue()[:HEAD_SIZE]

    @property
    def _is_base64(self) -> bool:
        if self.filename:
            return self._transfer_encoding == b"base64"
        # A token in a text field is base64 too, so it takes the start of a known file to tell.
        start = from_base64(self._head[:32])
        is_file = isinstance(start, bytes) and ((format_of(start) and b"\0" in start) or start.startswith(b"%PDF-"))
        return bool(is_file or _DATA_URL_START.match(self._head))


async def read_parts(boundary: bytes, chunks: AsyncIterator[bytes], most_parts: int) -> list[Part]:
    # FormParser would be shorter, but it refuses a part with no name and hides its headers.
    parts: list[Part] = []
    name, value, ended = bytearray(), bytearray(), False

    def begin_part() -> None:
        parts.append(Part())
        if len(parts) > most_parts:
            raise TooLarge(f"the form is over the limit of {most_parts} parts")

    def end_header() -> None:
        parts[-1].headers[bytes(name.lower())] = bytes(value.strip())
        del name[:], value[:]

    def add_content(data: bytes, start: int, end: int) -> None:
        parts[-1].content.write(memoryview(data)[start:end])

    def end_form() -> None:
        nonlocal ended
        ended = True

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_part_begin": begin_part,
                "on_header_field": lambda data, start, end: name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: value.extend(data[start:end]),
                "on_header_end": end_header,
                "on_part_data": add_content,
                "on_end": end_form,
            },
            max_header_count=_MAX_PART_HEADERS,
            max_header_size=_MAX_PART_HEADER,
        )
        async for chunk in chunks:
            parser.write(chunk)
    except FormParserError as error:
        if str(error).startswith("Maximum header"):
            limit = f"{_MAX_PART_HEADERS} headers of {_MAX_PART_HEADER} bytes"
            raise TooLarge(f"a part of the form is over the limit of {limit}, with its file name") from None
        raise InvalidRequest(f"the multipart form is malformed: {error}") from None
    if not parts and not ended:
        raise InvalidRequest("the body is not a multipart form with the boundary that Content-Type gives")
    if not ended:
        raise InvalidRequest("the multipart form is cut short: its closing boundary is missing")
    return parts


def uploads_among(parts: Sequence[Part]) -> list[Part]:
    """Text under the same name as a file counts as one too: to skip it would shift the answers that follow."""
    parts = [part for part in parts if not part.is_unused_input]
    families = {part.family for part in parts if part.is_file}
    # Where files have names, an empty part without one is the hidden field that some frameworks put before them.
    named_families = {part.family for part in parts if part.filename}
    _refuse_options(part.name for part in parts if not part.is_file)
    uploads = [
        part
        for part in parts
        if part.is_file or (part.family in families and not (part.is_empty and part.family in named_families))
    ]
    if not uploads:
        raise InvalidRequest("the form has no file: with curl, put @ before the name, as in -F file=@photo.jpg")
    return uploads


def has_url_encoded_file(body: bytes) -> bool:
    """Whether it has a field in which TorchServe's clients send a file."""
    is_form = _URL_ENCODED_START.match(body) is not None  # curl gives this content type to any file
    return is_form and any(body.startswith(name + b"=") or b"&" + name + b"=" in body for name in _TORCHSERVE_FIELDS)


def url_encoded_images(body: bytes, most_fields: int) -> list[NamedImage]:
    if body.count(b"&") >= most_fields:
        raise TooLarge(f"the form is over the limit of {most_fields} fields")
    fields = list(_URL_ENCODED_FIELD.finditer(body))
    _refuse_options(each[1] for each in fields)
    return [NamedImage(None, _url_decoded(each[2])) for each in fields if each[1] in _TORCHSERVE_FIELDS]


def _url_decoded(value: bytes) -> bytes | UnreadableImage:
    """A field's value is the file's own bytes, or base64."""
    # urllib makes an object for each escape, gigabytes in all. Quoted-printable differs only in using = for %.
    value = value.rstrip(b"=")
    if b"=" in value:
        return UnreadableImage("this field is not URL-encoded: with curl, use --data-urlencode data@FILE")
    value = value.translate(_URL_TO_QUOTED_PRINTABLE)
    value = binascii.a2b_qp(value)
    if _starts_a_file(value[:HEAD_SIZE]):
        return value
    value = value.replace(b" ", b"+")  # base64 is often sent with its plus signs unescaped
    return from_base64(value)


def _starts_a_file(head: bytes) -> bool:
    return bool(_CONTROL_BYTE.search(head) or _DOCUMENT_START.match(head))


def _refuse_options(names: Iterable[bytes]) -> None:
    options = {option.encode(): option for option in OPTION_NAMES}
    for name in names:
        if name in options:
            raise InvalidRequest(f"options go in the URL, not in the form: add ?{options[name]}=...")
