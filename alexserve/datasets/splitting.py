"""Choosing the images to train on and those to hold out, so that no image or copy of it is on both sides."""

import logging
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final, NamedTuple

from alexserve.datasets.contents import UNSPLIT, Contents, Example
from alexserve.datasets.copies import Signature, group_copies
from alexserve.datasets.decoded import read_signatures
from alexserve.datasets.description import count, describe, listed
from alexserve.datasets.names import SplitKind, is_plain_split_name, match_names, split_kind
from alexserve.datasets.reader import open_data_set
from alexserve.datasets.seen import SeenImages
from alexserve.errors import UnusableData

log = logging.getLogger(__name__)

_HELD_OUT_FRACTION: Final = 0.15
_NONE_SEEN: Final = SeenImages()

SignatureReader = Callable[[Sequence[Path]], Sequence[Signature | None]]


class Split(NamedTuple):
    training: list[Example]
    held_out: list[Example]
    copies: frozenset[int] = frozenset()
    """The fingerprints of validation images that were left out, as copies of training images."""


@dataclass(slots=True)
class _Image:
    path: Path
    label: str
    source: int
    """The position of its data set among those given."""
    kind: SplitKind
    fingerprint: int = 0
    group: int = 0
    """Copies share it."""


def split_data_sets(
    data_sets: Sequence[Contents],
    seed: int,
    seen: SeenImages = _NONE_SEEN,
    signatures_of: SignatureReader = read_signatures,
) -> Split:
    """`seen` is for weights that have been trained already. Given what this split leads to, it gives the same one."""
    listed_images = _list_images(data_sets)
    signatures = {}
    images = []
    for image, signature in zip(listed_images, signatures_of([each.path for each in listed_images]), strict=True):
        if signature:
            image.fingerprint, signatures[signature.fingerprint] = signature.fingerprint, signature
            images.append(image)
    if lost := sorted({each.label for each in listed_images if each.kind != "test"} - {each.label for each in images}):
        log.warning("These classes have no readable image, and are left out: %s", listed(lost))
    if not (images := _merged(_without_tested(images))):
        raise UnusableData("there are no readable training images")
    groups = group_copies([signatures[each.fingerprint] for each in images], [each.label for each in images])
    for image, group in zip(images, groups, strict=True):
        image.group = group

    if not (held := _held_groups(images, seed, seen)) and seen.trained_on:
        log.warning("The weights were trained on all these images, so the held-out scores will be too good")
        held = _held_groups(images, seed, _NONE_SEEN)
    if not held:
        raise UnusableData("there are too few images to hold any out: a class needs two that are not copies")
    return _divided(images, held)


def split_for_training(folder: Path, seed: int) -> tuple[list[Example], list[Example]]:
    """The training and held-out examples of one folder."""
    with open_data_set(folder) as contents:
        describe(contents)
        return split_data_sets([contents], seed)[:2]


def held_out_count(images: int) -> int:
    return min(images - 1, max(1, round(_HELD_OUT_FRACTION * images)))


def match_classes(training: Iterable[str], held_out: Iterable[str]) -> dict[str, str]:
    """Validate the classes, and map each held-out label to its training label."""
    if len(labels := sorted(set(training))) < 2:
        raise UnusableData(f"training needs two classes or more, and found only {labels}")
    matches = match_names(held_out, labels)
    if unknown := [name for name, index in matches.items() if index is None]:
        raise UnusableData(f"these classes have held-out images, but no readable ones to train on: {unknown}")
    return {name: labels[index] for name, index in matches.items() if index is not None}


def _list_images(data_sets: Sequence[Contents]) -> list[_Image]:
    """Every class gets the spelling that it first had. Test splits are listed only to keep their copies out."""
    parts: list[tuple[SplitKind, int, list[Example]]] = []
    for source, contents in enumerate(data_sets):
        used = contents.find("train"), contents.find("val")
        for name, examples in contents.splits.items():
            if source and name == UNSPLIT and is_plain_split_name(contents.source.stem):  # as in `train/ test/`
                kind = split_kind(contents.source.stem) or "train"
            else:
                kind = split_kind(name) or "train"
            if name not in used or kind == "test":
                log.info("Not training on %s", contents.source / name)
            if name in used or kind == "test":
                parts.append((kind, source, examples))
    images: list[_Image] = []
    for kind, source, examples in sorted(parts, key=lambda part: part[0] != "train"):
        labels = sorted({each.label for each in images})
        matches = match_names((label for _, label in examples), labels)
        spellings = {name: name if index is None else labels[index] for name, index in matches.items()}
        images += (_Image(path, spellings[label], source, kind) for path, label in examples)
    if not (training := {each.label for each in images if each.kind == "train"}):
        raise UnusableData(f"{data_sets[0].source} has no training split, only {listed(list(data_sets[0].splits))}")
    match_classes(training, (each.label for each in images if each.kind == "val"))
    return images


def _without_tested(images: Sequence[_Image]) -> list[_Image]:
    """Drop the test splits, and the training images that are exact copies of theirs."""
    tested = {each.fingerprint for each in images if each.kind == "test"}
    training = [each for each in images if each.kind == "train"]
    copies = [str(each.path) for each in training if each.fingerprint in tested]
    if 2 * len(copies) > len(training):
        log.warning("The test split repeats most of the training images, so scores on it will be too good")
        tested.clear()
    elif copies:
        log.warning(
            "Leaving out training images that are copies of test images (%d): %s", len(copies), listed(copies, 5)
        )
    return [each for each in images if each.kind == "val" or (each.kind == "train" and each.fingerprint not in tested)]


def _merged(images: Sequence[_Image]) -> list[_Image]:
    """An image that is in several data sets keeps its place in the first, and takes its label from the last."""
    first: dict[int, int] = {}
    last: dict[int, _Image] = {}
    for image in sorted(images, key=lambda each: (each.source, each.kind)):
        first.setdefault(image.fingerprint, image.source)
        last[image.fingerprint] = image
    # A validation image stays one, wherever else it is.
    kept = [each for each in images if each.source == first[each.fingerprint] or each.kind == "val"]
    corrected = [
        each for each in kept if each.source != (new := last[each.fingerprint]).source and each.label != new.label
    ]
    for image in corrected:
        image.label = last[image.fingerprint].label
    if repeats := len(images) - len(kept):
        log.info(
            "%s in more than one data set. The later data set corrects %s.",
            *(count(repeats, "image is", "images are"), count(len(corrected), "label")),
        )
    if torn := [str(each.path) for each in kept if each.label != last[each.fingerprint].label]:
        log.warning("These images also have an exact copy in another class: %s", listed(torn, 5))
    several = len({each.source for each in kept}) > 1  # then the order is that of one merged folder
    return sorted(kept, key=lambda each: (each.label, each.path.name if several else ""))


def _held_groups(images: Sequence[_Image], seed: int, seen: SeenImages) -> dict[int, SplitKind]:
    """The groups to hold out, each with the kind of split that it is taken from."""
    trained = {each.group for each in images if each.fingerprint in seen.trained_on}
    training = {(each.group, each.source) for each in images if each.kind == "train"}
    validation = [each for each in images if each.kind == "val"]
    spoiled = trained | {each.group for each in validation if (each.group, each.source) in training}
    validation = [each for each in validation if each.group not in spoiled]
    held: dict[int, SplitKind] = {each.group: "val" for each in validation}

    validated_sources = {each.source for each in validation}
    validated_labels = {each.label for each in images if each.source in validated_sources}
    rest = [each for each in images if each.kind == "train" and each.label not in validated_labels]
    known = Counter((each.source, each.group in trained or each.fingerprint in seen.held_out) for each in rest)
    old_sources = {source for source, _ in known if known[source, True] > known[source, False]}
    by_label: dict[str, list[_Image]] = {}
    for image in random.Random(seed).sample(rest, len(rest)):
        by_label.setdefault(image.label, []).append(image)
    for members in by_label.values():
        for group in _cut(members, trained, seen.held_out, old_sources):
            held.setdefault(group, "train")
    return held


def _cut(members: Sequence[_Image], trained: set[int], held_before: frozenset[int], old_sources: set[int]) -> list[int]:
    """The groups to hold out of one shuffled class. Data sets beside those that the weights know are all trained on."""
    pool = [each for each in members if each.source in old_sources] or members
    sizes = Counter(each.group for each in members)
    kept = dict.fromkeys(
        each.group for each in members if each.fingerprint in held_before and each.group not in trained
    )
    unseen = dict.fromkeys(each.group for each in pool if each.group not in trained and each.group not in kept)
    if kept:
        wanted = round(_HELD_OUT_FRACTION * sum(sizes[group] for group in unseen))
    else:  # Version 0.1 did not record its hold-out. It counted unreadable files, so it may have held out one more.
        wanted = held_out_count(len(pool)) + any(each.group in trained for each in pool)
    groups, taken = list(kept), 0
    for group in unseen:
        if taken + sizes[group] <= wanted or (wanted and not groups):
            groups.append(group)
            taken += sizes[group]
    return groups[: len(sizes) - 1]  # something must be left to train on


def _divided(images: Sequence[_Image], held: dict[int, SplitKind]) -> Split:
    training, held_out, left_out = [], [], []
    for image in images:
        if image.kind == held.get(image.group):
            held_out.append(Example(image.path, image.label))
        elif image.kind == "train" and image.group not in held:
            training.append(Example(image.path, image.label))
        else:
            left_out.append(image)
    copies = [each for each in left_out if each.group not in held]
    for dropped, text in [
        (copies, "validation images that are copies of training images"),
        ([each for each in left_out if each.group in held], "copies of held-out images"),
    ]:
        if dropped:
            log.warning("Leaving out %s (%d): %s", text, len(dropped), listed([str(each.path) for each in dropped], 5))
    cut = sum(each.kind == held.get(each.group) == "train" for each in images)
    origins = [(len(held_out) - cut, "of the validation split"), (cut, "cut from the training images")]
    log.info("Holding out %s", " and ".join(f"{count(number, 'image')} {text}" for number, text in origins if number))
    return Split(training, held_out, frozenset(each.fingerprint for each in copies))
