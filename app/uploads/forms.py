"""Parses multipart and URL-encoded forms, and tells their files from their text fields."""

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
_URL_ENCODED_FIELD: Final = re.compile(rb"([^&=]{0,100})=?([^&]*)&*")  # no name that matters is longer
_URL_TO_QUOTED_PRINTABLE: Final = bytes.maketrans(b"%+", b"= ")
_SPACE_TO_PLUS: Final = bytes.maketrans(b" ", b"+")
_TORCHSERVE_FIELDS: Final = (b"data", b"body")
_OPTIONS: Final = {name.encode() for name in OPTION_NAMES}

# A malformed form is reported to the caller. Logging it too would let any caller fill the log with warnings.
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
        """The field name without digits, so that `file1` and `file2`, or `file[0]` and `file[1]`, are grouped."""
        return self.name.translate(None, b"0123456789")

    @cached_property
    def filename(self) -> str | None:
        """Prefers `filename*` (RFC 6266). Also decodes a `filename` in email encoding (RFC 2047), as .NET writes it."""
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
        """Whether this is what a browser sends for a file input with no file chosen."""
        return b"filename" in self._disposition and not self.filename and self.is_empty

    @cached_property
    def is_file(self) -> bool:
        """Whether the part's own headers or content show that it is a file."""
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
        # A token in a text field may be valid base64 too, so require it to start like a known file type.
        start = from_base64(self._head[:32])
        is_file = isinstance(start, bytes) and ((format_of(start) and b"\0" in start) or start.startswith(b"%PDF-"))
        return bool(is_file or _DATA_URL_START.match(self._head))


async def read_parts(boundary: bytes, chunks: AsyncIterator[bytes], max_parts: int) -> list[Part]:
    # FormParser would be shorter, but it refuses a part with no name and hides its headers.
    parts: list[Part] = []
    name, value, ended = bytearray(), bytearray(), False

    def begin_part() -> None:
        parts.append(Part())
        if len(parts) > max_parts:
            raise TooLarge(f"the form is over the limit of {max_parts} parts")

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


def select_uploads(parts: Sequence[Part]) -> list[Part]:
    """A text part with the same name as a file counts as an upload, since skipping it would shift later results."""
    parts = [part for part in parts if not part.is_unused_input]
    families = {part.family for part in parts if part.is_file}
    # Some frameworks put an empty hidden field before the files. Skip it if those files have file names.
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
    """Whether the body is a form with a `data` or `body` field, which is how TorchServe clients send a file."""
    is_form = _URL_ENCODED_START.match(body) is not None  # curl labels any raw file as URL-encoded
    return is_form and any(body.startswith(name + b"=") or b"&" + name + b"=" in body for name in _TORCHSERVE_FIELDS)


def url_encoded_images(body: bytes, max_fields: int) -> list[NamedImage]:
    if body.count(b"&") >= max_fields:
        raise TooLarge(f"the form is over the limit of {max_fields} fields")
    fields = list(_URL_ENCODED_FIELD.finditer(body))
    _refuse_options(each[1] for each in fields)
    return [NamedImage(None, _url_decoded(each[2])) for each in fields if each[1] in _TORCHSERVE_FIELDS]


def _url_decoded(value: bytes) -> bytes | UnreadableImage:
    """Decodes a field whose value is either the file's bytes or their base64."""
    # urllib allocates an object per escape, which can take gigabytes. Quoted-printable is the same, with = for %.
    value = value.rstrip(b"=")
    if b"=" in value:
        return UnreadableImage("this field is not URL-encoded: with curl, use --data-urlencode data@FILE")
    value = value.translate(_URL_TO_QUOTED_PRINTABLE)
    value = binascii.a2b_qp(value)
    if _starts_a_file(value[:HEAD_SIZE]):
        return value
    value = value.translate(_SPACE_TO_PLUS)  # base64 is often sent with its plus signs unescaped
    return from_base64(value)


def _starts_a_file(head: bytes) -> bool:
    return bool(_CONTROL_BYTE.search(head) or _DOCUMENT_START.match(head))


def _refuse_options(names: Iterable[bytes]) -> None:
    for name in names:
        if name in _OPTIONS:
            raise InvalidRequest(f"options go in the URL, not in the form: add ?{name.decode()}=...")
