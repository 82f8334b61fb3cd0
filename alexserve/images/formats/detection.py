"""Detects a file's format, and explains why any other file is refused."""

from typing import Final

import pillow_heif
from PIL import Image

from alexserve.images.formats.bmp import BmpReader
from alexserve.images.formats.gif import GifReader
from alexserve.images.formats.heif import HeifReader
from alexserve.images.formats.jpeg import JpegReader
from alexserve.images.formats.png import PngReader
from alexserve.images.formats.reader import Reader
from alexserve.images.formats.tiff import TiffReader
from alexserve.images.formats.webp import WebpReader

pillow_heif.register_heif_opener()

# The keys are Pillow's format names. Importing a reader registers its Pillow plugin.
READERS: Final[dict[str, type[Reader]]] = {
    "JPEG": JpegReader,
    "PNG": PngReader,
    "WEBP": WebpReader,
    "AVIF": HeifReader,
    "HEIF": HeifReader,
    "GIF": GifReader,
    "BMP": BmpReader,
    "TIFF": TiffReader,
}
SUFFIXES: Final = frozenset({".mpo"} | {suffix for suffix, name in Image.EXTENSION.items() if name in READERS})
HEAD_SIZE: Final = 512

_ADVICE: Final = "use JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP or TIFF"
_OTHER_FILES: Final = {
    b"%pdf-": "a PDF document",
    b"<html": "a web page",
    b"<!doctype html": "a web page",
    b"<svg": "an SVG drawing",
}


def format_of(head: bytes) -> str | None:
    """The format that a file's first bytes indicate, if any."""
    return next((name for name in READERS if (accepts := Image.OPEN[name][1]) and accepts(head) is True), None)


def why_unreadable(head: bytes) -> str:
    if not head:
        return "the file is empty"
    if name := format_of(head):
        return f"the {name} file is damaged, cut short, or of a kind that cannot be read"
    for marker, kind in _OTHER_FILES.items():
        if marker in head.lower():
            return f"this is {kind}, not an image made of pixels: {_ADVICE}"
    return f"this is not an image in a known format: {_ADVICE}"
