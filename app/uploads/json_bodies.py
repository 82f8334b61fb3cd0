"""Parses JSON bodies that hold files as long base64 strings.

Long strings are swapped for placeholders before pydantic sees the JSON. Otherwise each validation error would copy
them, at four bytes per character if they contain a single emoji, and a 99 MB body could take 1.3 GB.
"""

import base64
import binascii
import codecs
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Final, TypeVar

import pybase64
from pydantic import BaseModel, GetPydanticSchema, TypeAdapter, ValidationError, ValidationInfo
from pydantic_core import core_schema

from alexserve.errors import InvalidRequest, TooLarge, UnreadableImage, first_fault

Shape = TypeVar("Shape", bound=BaseModel)

_MAX_TEXT: Final = 4096
_STRING: Final = TypeAdapter(bytes)
_URL_SAFE_TO_STANDARD: Final = bytes.maketrans(b"-_", b"+/")


def _restored(text: str, info: ValidationInfo[dict[str, bytes]]) -> bytes:
    return info.context.pop(text, None) or text.encode()


Base64Text = Annotated[
    bytes,
    GetPydanticSchema(lambda *_: core_schema.with_info_after_validator_function(_restored, core_schema.str_schema())),
]
"""A base64 field. Only these may be longer than `_MAX_TEXT`."""


def parse_json(shape: type[Shape], json: bytes, max_values: int, advice: str) -> Shape:
    try:
        rest, long_strings = _without_long_strings(json, max_values)
        # Millions of tiny values would take gigabytes to parse, and each needs a comma.
        if rest.count(b",") > max_values:
            raise _too_many_values(max_values)
        parsed = shape.model_validate_json(rest.removeprefix(codecs.BOM_UTF8), context=long_strings)
    except ValidationError as error:
        raise InvalidRequest(f"{first_fault(error)}. {advice}") from None
    if long_strings:
        raise TooLarge(f"a string in the JSON that is not an image is over the limit of {_MAX_TEXT} bytes")
    return parsed


def _without_long_strings(json: bytes, max_values: int) -> tuple[bytes, dict[str, bytes]]:
    """Returns the JSON with a placeholder for each long string, and a map from placeholder to string."""
    pieces: list[bytes] = []
    long_strings: dict[str, bytes] = {}
    done = 0
    for start, end in _strings(json, max_values):
        if end - start > _MAX_TEXT:
            placeholder = f"<{end - start} bytes at {start}>"
            has_escapes = json.find(b"\\", start, end) >= 0
            text = _STRING.validate_json(json[start - 1 : end + 1]) if has_escapes else json[start:end]
            long_strings[placeholder] = text
            pieces += json[done:start], placeholder.encode()
            done = end
    return b"".join([*pieces, json[done:]]), long_strings


def _strings(json: bytes, max_values: int) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each string's content. `find` is many times faster than a regular expression."""
    start, quote = 0, -1
    for _ in range(4 * max_values + _MAX_TEXT):  # two quotes per key and per value, plus escaped ones in an id
        previous, quote = quote, json.find(b'"', quote + 1)
        if quote < 0:
            return
        if not start:
            start = quote + 1
        elif not (json.endswith(b"\\", 0, quote) and _ends_in_escape(json[previous:quote])):
            yield start, quote
            start = 0
    raise _too_many_values(max_values)


def _ends_in_escape(text: bytes) -> bool:
    return (len(text) - len(text.rstrip(b"\\"))) % 2 == 1


def _too_many_values(limit: int) -> TooLarge:
    return TooLarge(f"the JSON has too many values, over the limit of {limit}: send each image as one base64 string")


def from_base64(text: bytes) -> bytes | UnreadableImage:
    """Accepts the standard or URL-safe alphabet. Padding, line breaks and a data URL prefix are optional."""
    if text.startswith((b"http://", b"https://")):
        return UnreadableImage("this is a URL, and the server downloads nothing: send the file itself as base64")
    if text.startswith(b"data:"):
        text = text.partition(b",")[2]
    with suppress(binascii.Error):  # the standard form, which nearly all clients send, is decoded with SIMD
        return pybase64.b64decode(text, validate=True)
    try:
        text = text.translate(_URL_SAFE_TO_STANDARD, delete=b" \t\r\n")
        text += b"=" * (-len(text) % 4)
        return base64.b64decode(text, validate=True)
    except binascii.Error as error:
        return UnreadableImage(f"this is not base64: {error}")
