"""An evaluation as plain text."""

from collections.abc import Iterator, Sequence
from typing import Final

from alexserve.console import printable
from alexserve.evaluation import wording
from alexserve.evaluation.scores import Mistake
from alexserve.evaluation.summary import Summary
from alexserve.evaluation.wording import percent

_MAX_CLASSES: Final = 20
_MAX_MISTAKES: Final = 5
_MAX_LEFT_OUT: Final = 10


def lines(summary: Summary) -> Iterator[str]:
    for section in (_figures, _comparison, _details, _left_out):
        yield from map(printable, section(summary))


def _figures(summary: Summary) -> Iterator[str]:
    for name, value in wording.subject(summary):
        yield f"{name:<9}{value}"
    yield ""
    for name, centre, ten in [("", "centre", "ten crops"), *wording.figures(summary)]:
        yield f"{name:<32}{centre:>8}{ten:>11}"
    if summary.coverage is None:
        yield wording.NOT_CALIBRATED
    if overlap := wording.training_overlap(summary):
        yield from ["", *overlap]


def _comparison(summary: Summary) -> Iterator[str]:
    if against := summary.against:
        yield from ["", f"Compared, with {wording.crops_used(summary)}"]
        yield from (f"  {sentence}" for sentence in wording.difference_sentences(summary, against))
        for heading, mistakes in wording.disagreements(summary, against):
            yield from ["", heading, *_mistakes(mistakes)]


def _details(summary: Summary) -> Iterator[str]:
    yield from ["", f"The rest is for {wording.crops_used(summary)}. {wording.THRESHOLD_RULE}"]
    yield from (f"  {sentence}" for sentence in wording.threshold_sentences(summary))

    yield from ["", "   top-1  precision  coverage    images  class (worst first)"]
    classes = [
        f"{percent(each.top1):>6}{percent(each.precision):>11}{percent(each.coverage):>10}{each.images:>10}  "
        + each.label
        for each in summary.classes
    ]
    yield from _truncated(_MAX_CLASSES, classes)

    if summary.mistakes:
        yield from ["", "The most confident mistakes", *_mistakes(summary.mistakes)]


def _mistakes(mistakes: Sequence[Mistake]) -> Iterator[str]:
    return _truncated(_MAX_MISTAKES, [f"{each.probability:6.1%} {each.predicted}: {each.path}" for each in mistakes])


def _left_out(summary: Summary) -> Iterator[str]:
    if omissions := wording.left_out(summary):
        yield from ["", "Left out"]
    for heading, entries in omissions:
        yield f"  {heading}"
        yield from (f"  {line}" for line in _truncated(_MAX_LEFT_OUT, entries))


def _truncated(limit: int, entries: Sequence[str]) -> Iterator[str]:
    yield from (f"  {entry}" for entry in entries[:limit])
    if len(entries) > limit:
        yield f"  and {len(entries) - limit:,} more: --json has them all"
