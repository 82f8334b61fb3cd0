"""What a data set holds: its splits, their labelled images, and everything that was left out."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Final, NamedTuple, Self

from alexserve.console import path_text
from alexserve.datasets.names import SplitKind, is_plain_split_name, normalised, split_kind
from alexserve.errors import UnusableData

UNSPLIT: Final = ""
"""The name of the only split, in a data set that has no splits."""


class Example(NamedTuple):
    path: Path
    label: str


class Reason(StrEnum):
    """Why something was left out, as a heading."""

    NO_IMAGES = "Folders with no images in a format that is read"
    UNLABELLED = "Folders of images with no labels"
    OUTSIDE = "Outside the splits in use"
    NESTED = "Folders that hold the classes once more"
    LOOSE = "Loose files, in no class folder"
    UNSUPPORTED = "Files in formats that are not read"
    SYSTEM = "System files, thumbnails and recycle bins"
    LINK = "Links that lead back up, or to images that are listed elsewhere"
    NO_LABEL = "Rows with no label"
    SEVERAL_LABELS = "Rows with several labels"
    MISSING = "Rows whose file is missing"
    UNLISTED = "Folders and files that the table does not list"
    TRAINED_ON = "Images that the model was trained on"


@dataclass(frozen=True)
class Contents:
    source: Path
    """The folder, archive or table that the user named."""
    root: Path
    """The folder that paths are shown relative to."""
    splits: dict[str, list[Example]] = field(default_factory=dict)
    """By the data set's own names, such as `seg_train`."""
    left_out: defaultdict[Reason, list[Path]] = field(default_factory=lambda: defaultdict(list))
    split_folders: dict[str, Path] = field(default_factory=dict)
    """For the splits that have a folder of their own."""

    @property
    def examples(self) -> list[Example]:
        return [example for examples in self.splits.values() for example in examples]

    def add(self, split: str, example: Example) -> None:
        self.splits.setdefault(split, []).append(example)

    def shown(self, path: Path) -> str:
        return path_text((path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix())

    def in_source(self, path: Path) -> Path:
        """The path to report, which for an archive's file is not where it was unpacked."""
        return path if self.root in (self.source, self.source.parent) else self.source / self.shown(path)

    def find(self, kind: SplitKind) -> str | None:
        """The name of the split of this kind. `train` is preferred to a name such as `train_old`."""
        names = [name for name in self.splits if (split_kind(name) or "train") == kind]
        names = [name for name in names if is_plain_split_name(name)] or names
        if len(names) > 1:
            raise UnusableData(
                f"{' and '.join(names)} in {self.source} could each be the {kind} split: merge them, or rename one"
            )
        return names[0] if names else None

    def held_out(self, split: str | None = None) -> Self:
        """Only the split of this name or kind. The default is the validation split, or else the test split."""
        if split is None:
            name = self.find("val") or self.find("test") or self.find("train")
        else:
            name = next((name for name in self.splits if normalised(name) == normalised(split)), None)
            if name is None and (kind := split_kind(split)):
                name = self.find(kind) or None
        if name is None:
            choices = "no splits" if UNSPLIT in self.splits else ", ".join(self.splits)
            raise UnusableData(f"there is no split {split!r} with labelled images in {self.source}: it has {choices}")
        others = [self.split_folders.get(other, self.root / other) for other in self.splits if other != name]
        left_out = {
            reason: [path for path in paths if not any(map(path.is_relative_to, others))]
            for reason, paths in self.left_out.items()
        }
        left_out[Reason.OUTSIDE] = sorted([*others, *left_out.get(Reason.OUTSIDE, [])])
        return replace(self, splits={name: self.splits[name]}, left_out=defaultdict(list, left_out))
