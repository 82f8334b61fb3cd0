"""The text that the terminal's table and the HTML report share."""

from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from alexserve.datasets.contents import Reason
from alexserve.datasets.description import by_extension, count, listed
from alexserve.engine.results import Failure
from alexserve.evaluation.comparison import Comparison, Difference
from alexserve.evaluation.scores import Mistake
from alexserve.evaluation.summary import Summary

_FEW_CLASSES: Final = 10  # top-5 says little with this many classes or fewer

NOT_CALIBRATED: Final = "The model is not calibrated, so it has no prediction sets and no novelty."
THRESHOLD_RULE: Final = "To answer only when the top probability reaches a threshold:"


class Omission(NamedTuple):
    """One category of files or classes that the evaluation skipped."""

    heading: str
    entries: Sequence[str]


def subject(summary: Summary) -> Iterator[tuple[str, str]]:
    """What was evaluated, on what, and when."""
    yield "Model", f"{_identity(summary)} ({summary.model_sha256[:12]})"
    if summary.against:
        yield "Against", _identity(summary.against)
    contents = f"{count(summary.images, 'image')} of {count(len(summary.classes), 'class', 'classes')}"
    yield "Data", f"{summary.data}: {contents}" + (f" in {summary.split}/" if summary.split else "")
    if summary.outside_split:
        yield "Not used", listed(summary.outside_split)
    if summary.other:
        yield "Other", f"{summary.other.folder}: {count(summary.other.images, 'image')} outside the classes"
    yield "Date", f"{summary.date:%Y-%m-%d %H:%M %z}"


def _identity(model: Summary | Comparison) -> str:
    return f"{model.model}, version {model.version}, in {model.precision}, from {model.model_folder}"


def training_overlap(summary: Summary) -> list[str]:
    """A warning, if the model was trained on some of the images."""
    if not summary.trained_on:
        return []
    if Reason.TRAINED_ON.name.lower() in summary.skipped:
        return [f"The figures leave out {count(summary.trained_on, 'image')} that the model was trained on."]
    warning = f"The model was trained on {summary.trained_on:,} of these {count(summary.images, 'image')}"
    sentences = [f"{warning}, so the figures are too good."]
    if unseen := summary.unseen:
        sentences.append(f"On the other {unseen.images:,}, its top-1 is {unseen.top1:.1%} with {crops_used(summary)}.")
    return sentences


def difference_sentences(summary: Summary, against: Comparison) -> Iterator[str]:
    ours, theirs = _names(summary, against)

    def sentences(scope: str, figures: Difference) -> Iterator[str]:
        low, high = figures.interval
        verdict = f"{ours} is better" if low > 0 else f"{theirs} is better" if high < 0 else "it could be chance"
        yield f"On {scope}, top-1 is {figures.model_top1:.1%} for {ours} and {figures.top1:.1%} for {theirs}."
        yield (
            f"The difference is {100 * figures.difference:+.1f} points, "
            f"with a 95% interval from {100 * low:+.1f} to {100 * high:+.1f}: {verdict}."
        )

    yield from sentences(f"the {count(against.images, 'image')} whose class both know", against)
    if against.trained_on:
        yield f"{theirs} was trained on {count(against.trained_on, 'image')} here."
    if against.unseen:
        yield from sentences(f"the {against.unseen.images:,} that neither was trained on", against.unseen)


def disagreements(summary: Summary, against: Comparison) -> Iterator[tuple[str, list[Mistake]]]:
    """Each model's mistakes on the images that the other gets right, under a heading."""
    for name, mistakes in zip(
        _names(summary, against), [against.only_model_wrong, against.only_against_wrong], strict=True
    ):
        yield f"Only {name} is wrong about {count(len(mistakes), 'image')}", mistakes


def _names(summary: Summary, against: Comparison) -> list[str]:
    models: list[Summary | Comparison] = [summary, against]
    return [f"{each.model} {each.version}" if summary.model == against.model else each.model for each in models]


def figures(summary: Summary) -> Iterator[tuple[str, str, str]]:
    """Each figure's name, and its value for the centre crop and for ten crops."""
    rows = [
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
    for source, field, name, style in rows:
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
        _omission("Classes that match no label", unmatched),
        _omission(Reason.LOOSE, summary.loose_files),
        _unsupported(Reason.UNSUPPORTED, summary.unsupported_files),
        *(_omission(Reason[name.upper()], paths) for name, paths in summary.skipped.items()),
        _unreadable("Unreadable files", summary.unreadable),
    ]
    if other := summary.other:
        omissions.append(_unsupported("Files of --other in formats that are not read", other.unsupported_files))
        omissions.append(_unreadable("Unreadable files of --other", other.unreadable))
    return [each for each in omissions if each.entries]


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _omission(heading: str, entries: Sequence[str]) -> Omission:
    return Omission(f"{heading}: {len(entries):,}", entries)


def _unreadable(heading: str, failures: Sequence[Failure]) -> Omission:
    return _omission(heading, [f"{each.filename}: {each.error.detail}" for each in failures])


def _unsupported(heading: str, paths: Sequence[str]) -> Omission:
    return Omission(f"{heading}: {len(paths):,}", by_extension(paths))
