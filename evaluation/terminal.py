"""An evaluation as plain text."""

from collections.abc import Iterator
from typing import Final

from alexserve.evaluation.scores import Summary
from alexserve.model.text import printable

_MOST_CLASSES: Final = 20


def lines(summary: Summary) -> Iterator[str]:
    yield f"{printable(summary.model)} in {summary.precision}, on {summary.images:,} images"
    if summary.other:
        yield f"and {summary.other.images:,} other images in {printable(summary.other.folder)}"
    yield ""
    for name, centre, ten in [("", "centre", "ten crops"), *summary.comparison()]:
        yield f"{name:<24}{centre:>8}{ten:>11}"
    if summary.coverage is None:
        yield "It is not calibrated, so it has no prediction sets and no novelty."
    yield f"\n top-1  coverage    images  class ({'ten crops' if summary.crops == 10 else 'centre crop'}, worst first)"
    for each in summary.classes[:_MOST_CLASSES]:
        coverage = "" if each.coverage is None else f"{each.coverage:.1%}"
        yield f"{each.top1:6.1%}{coverage:>10}{each.images:>10}  {printable(each.label)}"
    if (more := len(summary.classes) - _MOST_CLASSES) > 0:
        yield f"and {more} more: --json and --report have them all"
