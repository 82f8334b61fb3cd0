"""The text that the terminal's table and the HTML report share."""

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Final, NamedTuple

from alexserve.engine.results import Failure
from alexserve.evaluation.summary import Summary

_FEW_CLASSES: Final = 10  # top-5 says little with this many classes or fewer
_EXAMPLES: Final = 3

NOT_CALIBRATED: Final = "The model is not calibrated, so it has no prediction sets and no novelty."
THRESHOLD_RULE: Final = "To answer only when the top probability reaches a threshold:"


class Omission(NamedTuple):
    """One category of files or classes that the evaluation skipped."""

    heading: str
    entries: Sequence[str]


def subject(summary: Summary) -> Iterator[tuple[str, str]]:
    """What was evaluated, on what, and when."""
    yield "Model", f"{summary.model} in {summary.precision}, from {summary.model_folder} ({summary.model_sha256[:12]})"
    contents = f"{count(summary.images, 'image')} of {count(len(summary.classes), 'class', 'classes')}"
    yield "Data", f"{summary.data}: {contents}" + (f" in {summary.split}/" if summary.split else "")
    if summary.other:
        yield "Other", f"{summary.other.folder}: {count(summary.other.images, 'image')} outside the classes"
    yield "Date", f"{summary.date:%Y-%m-%d %H:%M %z}"


def comparison(summary: Summary) -> Iterator[tuple[str, str, str]]:
    """Each figure's name, and its value for the centre crop and for ten crops."""
    figures = [
        (summary, "top1", "top-1", ".1%"),
        (summary if summary.label_count > _FEW_CLASSES else None, "top5", "top-5", ".1%"),
        (summary, "balanced_accuracy", "balanced accuracy", ".1%"),
        (summary, "macro_f1", "macro-F1", ".3f"),
        (summary, "ece", "calibration error", ".3f"),
        (summary, "coverage", f"coverage of {100 * summary.target_coverage:g}% sets", ".1%"),
        (summary, "mean_set_size", "mean set size", ".2f"),
        (summary, "unfamiliar", "called unfamiliar", ".1%"),
        (summary.other, "unfamiliar", "other images called unfamiliar", ".1%"),
        (summary.other, "auroc", "AUROC of novelty", ".4f"),
    ]
    for source, field, name, style in figures:
        if source and getattr(source, field) is not None:
            centre, ten = getattr(source.centre_crop, field), getattr(source.ten_crop, field)
            yield name, format(centre, style), format(ten, style)


def crops_used(summary: Summary) -> str:
    return "ten crops" if summary.crops == 10 else "the centre crop"


def threshold_sentences(summary: Summary) -> list[str]:
    return [
        f"A threshold of {each.threshold:.3f} answers {each.answered:.1%} of the images, "
        f"with {each.accuracy:.1%} accuracy."
        for each in summary.thresholds
    ]


def left_out(summary: Summary) -> list[Omission]:
    unmatched = [f"{name} ({count(images, 'image')})" for name, images in summary.unmatched_images.items()]
    omissions = [
        _omission("Classes with no images", summary.classes_without_images),
        _omission("Folders that match no label", unmatched),
        _omission(f"Folders and files outside {summary.split}/", summary.outside_split),
        _omission("Loose files, in no class folder", summary.loose_files),
        _unsupported("Files in formats that are not read", summary.unsupported_files),
        _unreadable("Unreadable files", summary.unreadable),
    ]
    if other := summary.other:
        omissions.append(_unsupported("Files of --other in formats that are not read", other.unsupported_files))
        omissions.append(_unreadable("Unreadable files of --other", other.unreadable))
    return [each for each in omissions if each.entries]


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def _omission(heading: str, entries: Sequence[str]) -> Omission:
    return Omission(f"{heading}: {len(entries):,}", entries)


def _unreadable(heading: str, failures: Sequence[Failure]) -> Omission:
    return _omission(heading, [f"{each.filename}: {each.error.detail}" for each in failures])


def _unsupported(heading: str, paths: Sequence[str]) -> Omission:
    """Group by extension, since a dataset may have an annotation file for each image."""
    by_suffix: dict[str, list[str]] = {}
    for path in paths:
        by_suffix.setdefault(PurePosixPath(path).suffix.lower() or "no extension", []).append(path)
    entries = [
        f"{suffix} ({len(group):,}): {', '.join(group[:_EXAMPLES])}{', ...' if len(group) > _EXAMPLES else ''}"
        for suffix, group in sorted(by_suffix.items(), key=lambda item: -len(item[1]))
    ]
    return Omission(f"{heading}: {len(paths):,}", entries)
