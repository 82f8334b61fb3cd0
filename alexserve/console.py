"""Messages on standard error."""

import logging
import sys
import warnings
from contextlib import suppress

from tqdm import tqdm

from alexserve.model.text import printable


class _Handler(logging.Handler):
    """One line for each message, written above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = printable(record.getMessage()), None
        with suppress(OSError):  # a closed log must not stop the work
            tqdm.write(self.format(record), sys.stderr)


def show_messages(timestamps: bool = False) -> None:
    template = "%(asctime)s %(levelname)s %(message)s" if timestamps else "%(message)s"
    logging.basicConfig(format=template, handlers=[_Handler()], force=True)
    logging.getLogger("alexserve").setLevel(logging.INFO)
    # Pillow remarks on odd metadata in files that it reads well, and may quote their contents.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    logging.getLogger("PIL").setLevel(logging.CRITICAL)
