"""Logging setup, and escaping of user-supplied text for terminals and logs."""

import logging
import os
import re
import sys
import warnings
from typing import Final

from tqdm import tqdm

_CONTROLS: Final = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape line breaks and control characters, so that the text cannot forge or hide a line of output."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def path_text(path: str | os.PathLike[str]) -> str:
    """A path as valid Unicode: bytes that are not UTF-8 are written as escapes."""
    return os.fsencode(path).decode(errors="backslashreplace")


class _EscapingFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return printable(super().formatMessage(record))


class _TqdmStream:
    def write(self, text: str) -> None:
        tqdm.write(text, sys.stderr, end="")


def configure_logging(serving: bool = False) -> None:
    """With `serving`, lines have a timestamp and bypass tqdm, whose lock would be taken for every request."""
    handler = logging.StreamHandler(sys.stderr if serving else _TqdmStream())
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(message)s" if serving else "%(message)s"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("alexserve").setLevel(logging.INFO)
    # Pillow warns about odd metadata in files that it reads correctly, and may quote their contents.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    logging.getLogger("PIL").setLevel(logging.CRITICAL)
