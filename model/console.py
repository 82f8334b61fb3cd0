"""Messages on standard error."""

import logging
import sys
import warnings

from tqdm import tqdm

from alexserve.model.text import printable


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return printable(super().formatMessage(record))


class _AboveProgressBars:
    def write(self, text: str) -> None:
        tqdm.write(text, sys.stderr, end="")


def show_messages(serving: bool = False) -> None:
    """A server's lines have the time, and skip the progress bars' lock: it logs every request."""
    handler = logging.StreamHandler(sys.stderr if serving else _AboveProgressBars())
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s" if serving else "%(message)s"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("alexserve").setLevel(logging.INFO)
    # Pillow remarks on odd metadata in files that it reads well, and may quote their contents.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    logging.getLogger("PIL").setLevel(logging.CRITICAL)
