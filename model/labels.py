"""Matching class folders to a model's labels."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence

log = logging.getLogger(__name__)


def match_folders(
    names: Iterable[str], labels: Sequence[str], wordnet_ids: Sequence[str] = ()
) -> dict[str, int | None]:
    """Each name's class. Failing an exact match, case and separators may differ, if only one label fits then.

    Names that match nothing get None, and are reported.
    """
    exact = {name: index for spellings in (wordnet_ids, labels) for index, name in enumerate(spellings)}
    loose: dict[str, int | None] = {}
    for index, label in enumerate(labels):
        loose[_loosely(label)] = None if _loosely(label) in loose else index
    matches = {name: exact.get(name, loose.get(_loosely(name))) for name in sorted(set(names))}
    if unmatched := [name for name, index in matches.items() if index is None]:
        log.warning("These class folders match none of the model's labels: %s", ", ".join(unmatched))
    return matches


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()
