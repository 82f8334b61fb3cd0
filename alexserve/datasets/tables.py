"""From the rows of a table to labelled images. `predict --format csv` writes one such table."""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Final

from alexserve.datasets.columns import Row, read_rows
from alexserve.datasets.contents import Contents, Example, Reason
from alexserve.datasets.folders import subfolders
from alexserve.datasets.names import normalised, split_kind
from alexserve.errors import UnusableData

log = logging.getLogger(__name__)

_SAMPLE_ROWS: Final = 20
_IMPLIED_SUFFIXES: Final = (".jpg", ".jpeg", ".png", ".tif", ".JPG", ".JPEG", ".PNG")
_WHOLE_NUMBER: Final = re.compile(r"\A(\d+)[.,]0+\Z")  # as pandas and spreadsheets may write it
_FORMULA_GUARD: Final = re.compile(r"\A'(?=\s*[=+\-@])")
_ESCAPED_CONTROL: Final = re.compile(r"\\([nrt]|x[01][0-9a-f]|x7f|u20[26][0-9a-f])")
_ESCAPED_BYTE: Final = re.compile(r"\\x([89a-f][0-9a-f])")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") and path.is_file()


def read_table(file: Path, contents: Contents, split: str, labels: Sequence[str] = ()) -> None:
    """Add the table's images to `contents`. They go in `split`, unless a column gives theirs."""
    rows = read_rows(file) if split else _with_splits_of_paths(read_rows(file))
    folder = _images_folder(file, rows) if rows else file.parent
    located = [(row, _locate(folder, row.path)) for row in rows]
    contents.left_out[Reason.MISSING] += dict.fromkeys(folder / row.path for row, path in located if not path)
    found = sorted(((row, path) for row, path in located if path), key=lambda pair: pair[0].rank)
    spellings = _spellings((label for row, _ in found for label in row.labels), labels)
    splits = _split_names(file, [row for row, _ in found], split)
    chosen: dict[Path, Row] = {}
    for row, path in found:
        row = row._replace(labels=[spellings[label] for label in row.labels], split=splits[row.split])
        first = chosen.setdefault(path, row)
        if first.rank == row.rank and (first.labels, first.split) != (row.labels, row.split):
            raise UnusableData(f"lines {first.line} and {row.line} of {file} disagree about {row.path!r}: keep one")
    for path in sorted(chosen, key=lambda path: path.parts):
        if len(names := chosen[path].labels) == 1:
            contents.add(chosen[path].split, Example(path, names[0]))
        else:
            contents.left_out[Reason.SEVERAL_LABELS if names else Reason.NO_LABEL].append(path)


def _with_splits_of_paths(rows: list[Row]) -> list[Row]:
    """Where no column gives the splits, folders may: the first that differ, as in `data/train/` and `data/test/`."""
    levels = zip(*(row.path.replace("\\", "/").split("/")[:-1] for row in rows), strict=False)
    names = next((level for level in levels if len(set(level)) > 1), ())
    kinds = set(map(split_kind, set(names)))
    if None in kinds or not kinds > {"train"} or any(split_kind(row.split) for row in rows):
        return rows
    split_rows = [row._replace(split=name) for row, name in zip(rows, names, strict=True)]
    return rows if any(row.split in row.labels for row in split_rows) else split_rows


def _images_folder(file: Path, rows: Sequence[Row]) -> Path:
    """The folder that the paths start from: the table's, one below it, or the current one, as `predict` has it."""
    sample = rows[:: len(rows) // _SAMPLE_ROWS + 1]

    def found_in(folder: Path) -> int:
        return sum(_locate(folder, row.path) is not None for row in sample)

    for folder in (file.parent, Path.cwd()):
        if found_in(folder):
            return folder
    counts = {each: found_in(each) for folder in subfolders(file.parent) for each in (folder, *subfolders(folder))}
    if not (most := max(counts.values(), default=0)):
        raise UnusableData(f"found none of the images in {file}, such as {rows[0].path!r}: paths start at its folder")
    best = [folder for folder, count in counts.items() if count == most]
    best = [folder for folder in best if split_kind(folder.name) == split_kind(file.stem)] or best
    if len(best) > 1:
        raise UnusableData(f"{file} could list the images in {best[0]} or {best[1]}: add the folder to the paths")
    log.info("The images of %s are in %s", file.name, best[0].relative_to(file.parent))
    return best[0]


def _locate(folder: Path, cell: str) -> Path | None:
    # os.path.isfile is false for a name that is too long, where Path.is_file raises.
    return next((path for name in _readings(cell) if os.path.isfile(path := folder / name)), None)  # noqa: PTH113


def _readings(cell: str) -> Iterator[str]:
    """The file names that a cell may stand for: as `predict`, Windows or macOS writes them, or without an extension."""
    yield cell
    unescaped = _ESCAPED_BYTE.sub(lambda match: chr(0xDC00 + int(match[1], 16)), _unescaped(cell))
    for name in (unescaped, cell.replace("\\", "/")):
        yield from (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    yield from (_WHOLE_NUMBER.sub(r"\1", cell) + suffix for suffix in _IMPLIED_SUFFIXES)


def _unescaped(cell: str) -> str:
    """Undo what `predict` does to keep a cell from being a formula, or from holding control characters."""
    return _ESCAPED_CONTROL.sub(lambda match: match[0].encode().decode("unicode_escape"), _FORMULA_GUARD.sub("", cell))


def _spellings(cells: Iterable[str], labels: Sequence[str]) -> dict[str, str]:
    """Map each cell to a label. `Roses`, typed once among many `roses`, is the same class."""
    known, commonest, spellings = set(labels), dict[str, str](), {}
    counts = Counter(cells)
    numbered = all(cell.isdecimal() or _WHOLE_NUMBER.match(cell) for cell in counts)
    for cell, _ in counts.most_common():
        plain = _WHOLE_NUMBER.sub(r"\1", cell) if numbered else unicodedata.normalize("NFC", _unescaped(cell))
        label = cell if cell in known else plain
        usual = commonest.setdefault(normalised(label), label) if len(label) > 1 else label  # `a` is not `A`
        spellings[cell] = label if label in known else usual
        if spellings[cell] != label:
            log.warning("Reading the label %r as %r", label, usual)
    return spellings


def _split_names(file: Path, rows: Sequence[Row], default: str) -> dict[str, str]:
    """Map each cell to a split. A column that names no split at all is about something else."""
    kinds = {cell: split_kind(cell) for cell in {row.split for row in rows}}
    if any(kinds.values()) and (odd := next((row for row in rows if not kinds[row.split]), None)):
        raise UnusableData(f"line {odd.line} of {file} has the split {odd.split!r}: use train, val or test")
    return {cell: kind or default for cell, kind in kinds.items()}
