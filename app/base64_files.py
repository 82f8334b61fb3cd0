"""Files that were sent as base64."""

import base64
import binascii
from typing import Final

from alexserve.model.errors import UnreadableImage

_URL_SAFE_TO_STANDARD: Final = bytes.maketrans(b"-_", b"+/")


def from_base64(text: bytes) -> bytes | UnreadableImage:
    """Either alphabet, with or without padding, line breaks and the start of a data URL."""
    if text.startswith((b"http://", b"https://")):
        return UnreadableImage("this is a URL, and the server downloads nothing: send the file itself as base64")
    if text.startswith(b"data:"):
        text = text.partition(b",")[2]
    try:
        text = text.translate(_URL_SAFE_TO_STANDARD, delete=b" \t\r\n")
        text += b"=" * (-len(text) % 4)
        return base64.b64decode(text, validate=True)
    except binascii.Error as error:
        return UnreadableImage(f"this is not base64: {error}")
