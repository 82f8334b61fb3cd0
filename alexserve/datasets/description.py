"""Telling the user what was understood of a data set."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Final

from alexserve.datasets.contents import Contents, Example, Reason
from alexserve.datasets.names import normalised, split_kind

log = logging.getLogger(__name__)

_MAX_LISTED: Final = 20
_EXAMPLES: Final = 3
_ROLES: Final = {"train": "training", "val": "validation", "test": "test"}


def describe(contents: Contents) -> None:
    log.info("Reading %s", contents.source)
    for name, examples in contents.splits.items():
        title = f"{name}, a {_ROLES[kind]} split, has " if (kind := split_kind(name)) else ""
        log.info("  %s%s", title, _class_sizes(examples))
        labels = sorted({label for _, label in examples})
        spellings = Counter(map(normalised, labels))
        if twins := [repr(label) for label in labels if spellings[normalised(label)] > 1]:
            log.warning("  These are separate classes, though their names are nearly the same: %s", listed(twins))
    for reason in Reason:
        if paths := [contents.shown(path) for path in contents.left_out.get(reason, [])]:
            entries = "; ".join(by_extension(paths)) if reason is Reason.UNSUPPORTED else listed(paths)
            if reason is Reason.OUTSIDE:  # this is usual, so it is no warning
                log.info("  %s (%s): %s", reason, f"{len(paths):,}", entries)
            else:
                log.warning("  Left out. %s (%s): %s", reason, f"{len(paths):,}", entries)


def _class_sizes(examples: Sequence[Example]) -> str:
    sizes = Counter(example.label for example in examples)
    entries = [f"{label} ({size:,})" for label, size in sorted(sizes.items())]
    text = f"{count(len(examples), 'image')} of {count(len(sizes), 'class', 'classes')}: {listed(entries)}"
    if len(sizes) > _MAX_LISTED:
        (largest, most), *_, (smallest, fewest) = sizes.most_common()
        text += f". The smallest is {smallest} ({fewest:,}), and the largest {largest} ({most:,})"
    return text


def listed(entries: Sequence[str], limit: int = _MAX_LISTED) -> str:
    return ", ".join(entries[:limit]) + (f" and {len(entries) - limit:,} more" if len(entries) > limit else "")


def by_extension(paths: Sequence[str]) -> list[str]:
    """One entry for each extension, since a data set may have an annotation file for each image."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(PurePosixPath(path).suffix.lower() or "no extension", []).append(path)
    return [
        f"{suffix} ({len(group):,}): {listed(group, _EXAMPLES)}"
        for suffix, group in sorted(groups.items(), key=lambda item: -len(item[1]))
    ]


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
