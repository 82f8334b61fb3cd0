"""Messages for a terminal or a log, in which users' text stays text."""

import logging
import re
import sys
import warnings
from typing import Final

from tqdm import tqdm

_CONTROLS: Final = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With line breaks, terminal codes and the like spelled out, so that it cannot forge or hide a line."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return printable(super().formatMessage(record))


class _AboveProgressBars:
    def write(self, text: str) -> None:
        tqdm.write(text, sys.stderr, end="")


def configure_logging(serving: bool = False) -> None:
    """A server's lines have the time, and skip the progress bars' lock: it logs every request."""
    handler = logging.StreamHandler(sys.stderr if serving else _AboveProgressBars())
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s" if serving else "%(message)s"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("alexserve").setLevel(logging.INFO)
    # Pillow remarks on odd metadata in files that it reads well, and may quote their contents.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    logging.getLogger("PIL").setLevel(logging.CRITICAL)
