"""What the names of folders mean: a split, a class, or neither."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Final, Literal

from alexserve.console import path_text
from alexserve.sorting import UNSURE, label_of

log = logging.getLogger(__name__)

SplitKind = Literal["train", "val", "test"]

_KINDS: Final[dict[str, SplitKind]] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev", "eval", "evaluation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_SPLIT_WORD: Final = re.compile(rf"({'|'.join(_KINDS)}) ?(?:set|data|dataset|images|imgs|split)?")
_PREDICTIONS: Final = {"pred", "predict", "prediction", "predictions"}
_NOT_CLASSES: Final = {*_PREDICTIONS, "unlabeled", "unlabelled", "other", "others"}
_EXTRAS: Final = {*_PREDICTIONS, "sample", "samples", "example", "examples", "preview", "docs"}


def split_kind(name: str) -> SplitKind | None:
    """The split that a name such as `Valid`, `val2017` or `seg_train` suggests. It may be a class: `test_tube`."""
    kinds = {_KINDS[match[1]] for word in _words(name) if (match := _SPLIT_WORD.fullmatch(word))}
    return kinds.pop() if len(kinds) == 1 else None


def is_plain_split_name(name: str) -> bool:
    """True for `Train` and `test_set`, but not for `seg_train` or `test2`."""
    return bool(_SPLIT_WORD.fullmatch(normalised(name)))


def suggests_no_labels(name: str) -> bool:
    """For a folder beside the splits, such as `seg_pred`."""
    return not _NOT_CLASSES.isdisjoint(_words(name))


def suggests_extras(name: str) -> bool:
    """For a folder of a few images that ships beside a data set, such as `samples` or `test`."""
    return split_kind(name) == "test" or not _EXTRAS.isdisjoint(_words(name))


def means_unlabelled(name: str) -> bool:
    """For a folder among the classes: that of `--sort-into` and `--capture`, or Roboflow's."""
    return name == UNSURE or name.lower() in ("unlabeled", "unlabelled")


def suggests_any_images(name: str) -> bool:
    """For a folder that a table's paths may lead into, such as `images` or `images_part_1`."""
    return not {"images", "imgs", "img"}.isdisjoint(_words(name))


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def folder_label(folder: Path) -> str:
    # macOS stores accents in file names decomposed (NFD), while typed labels are composed.
    return label_of(unicodedata.normalize("NFC", path_text(folder.name)))


def match_names(names: Iterable[str], labels: Sequence[str], wordnet_ids: Sequence[str] = ()) -> dict[str, int | None]:
    """Map names to class indices: by exact match, or else ignoring case and separators if that is unambiguous."""
    exact = {name: index for spellings in (wordnet_ids, labels) for index, name in enumerate(spellings)}
    loose: dict[str, int | None] = {}
    for index, label in enumerate(labels):
        loose[normalised(label)] = None if normalised(label) in loose else index
    return {name: exact.get(name, loose.get(normalised(name))) for name in sorted(set(names))}


def match_folders(
    names: Iterable[str], labels: Sequence[str], wordnet_ids: Sequence[str] = ()
) -> dict[str, int | None]:
    """Like `match_names`, and log the names that match none of a model's labels."""
    matches = match_names(names, labels, wordnet_ids)
    if unmatched := [name for name, index in matches.items() if index is None]:
        log.warning("These classes match none of the model's labels: %s", ", ".join(unmatched))
    return matches


def normalised(name: str) -> str:
    """Without case or separators. A hyphen at either end is a sign, as in `-1` or `HER2-`."""
    return re.sub(r"([\s_]|(?<=.)-(?=.))+", " ", unicodedata.normalize("NFKC", name).casefold().strip()).strip(" .")
