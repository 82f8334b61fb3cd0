"""Reading a CSV as spreadsheets save it, and finding its columns of paths, labels and splits."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Final, NamedTuple

from alexserve.datasets.names import SplitKind, is_plain_split_name, means_unlabelled, normalised, split_kind
from alexserve.errors import UnusableData
from alexserve.images.formats.detection import SUFFIXES

_DELIMITERS: Final = ",;\t|"
_ROWS_TO_SEARCH: Final = 100
_PATH: Final = re.compile(r"((image|img|file|photo|picture) ?)?(file ?)?(path|name|id|id code)?s?|fname")
_LABEL: Final = re.compile(r"(label|class|category|target|species|breed|diagnosis)(s|es| ?name)?")
_CLASS_INDEX: Final = re.compile(r"(label|class|category) ?(id|index|idx)")
_CORRECTION: Final = re.compile(r"(correct|corrected|true) ?(label|class)|corrected|correction")
_SPLIT: Final = re.compile(r"split|set|subset|data ?set|partition|usage|is (val|valid|test|train|training)( image)?")
_NO_VALUE: Final = re.compile(r"#?N/A|NaN|#(REF!|VALUE!|NAME\?|DIV/0!)")  # what a failed lookup leaves in a cell
_RANK: Final = re.compile("rank")
_FLAG: Final = re.compile(r"(1([.,]0+)?|true)|0([.,]0+)?|false|", re.IGNORECASE)
"""The first group matches a flag that is set."""


class NoLabels(UnusableData):
    """The table has no column of labels, or none of paths."""


class Row(NamedTuple):
    line: int
    path: str
    labels: list[str]
    split: str
    rank: int
    """`predict` can write several rows for an image, from the likeliest label down. Otherwise 0."""


class _Cells(NamedTuple):
    line: int
    cells: list[str]

    def at(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


def read_rows(file: Path) -> list[Row]:
    try:
        text = file.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise UnicodeError
        table = max((_Table.find(file, text, delimiter) for delimiter in _DELIMITERS), key=_Table.fit)
        return table.rows(list(_parse(text, table.delimiter, strict=True)))
    except UnicodeError as error:
        raise UnusableData(f"{file} is not UTF-8 text: save it as CSV UTF-8") from error
    except csv.Error as error:
        raise UnusableData(f"{file} is not valid CSV, perhaps for a quote that is never closed: {error}") from error


def has_labels(file: Path) -> bool:
    try:
        return bool(read_rows(file))
    except UnusableData as error:
        return not isinstance(error, NoLabels)  # any other fault is reported when the table is read


def _parse(text: str, delimiter: str, strict: bool = False) -> Iterator[_Cells]:
    reader = csv.reader(StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield _Cells(reader.line_num, cells)


def _names_an_image(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in SUFFIXES


class _Columns(NamedTuple):
    path: int
    label: int | None
    flags: dict[int, str]
    """The class of each column of 0 and 1, in a table that has those in place of `label`."""
    correction: int | None
    rank: int | None
    split: int | None
    flagged_split: SplitKind | None
    """If `split` is a flag such as `is_valid`, the split that it marks."""

    def read(self, row: _Cells) -> Row:
        named = [
            cell for cell in (row.at(self.correction), row.at(self.label)) if cell and not _NO_VALUE.fullmatch(cell)
        ]
        labels = named[:1] or [name for column, name in self.flags.items() if _is_set(row.at(column))]
        split = row.at(self.split)
        if self.flagged_split:
            unflagged = "test" if self.flagged_split == "train" else "train"
            split = self.flagged_split if _is_set(split) else unflagged
        digits = re.match(r"\d{1,9}", row.at(self.rank))
        rank = int(digits[0]) if digits and not row.at(self.correction) else 0
        return Row(row.line, row.at(self.path), labels, split, rank)


@dataclass(frozen=True)
class _Table:
    file: Path
    delimiter: str
    header: _Cells
    """It has no cells if the table has no header."""
    path_column: int | None

    @classmethod
    def find(cls, file: Path, text: str, delimiter: str) -> "_Table":
        """The header is the row above the first image's name. If names lack extensions, its own words must show it."""
        top = [row for row in islice(_parse(text, delimiter), _ROWS_TO_SEARCH) if len(row.cells) > 1]
        first = next((row for row in top if any(map(_names_an_image, row.cells))), None)
        above = [row for row in top if first is None or row.line < first.line]
        headers = [row for row in above if _columns(row, _PATH) and _columns(row, _LABEL)]
        if first is None:
            header = headers[0] if headers else _Cells(0, [])
            return cls(file, delimiter, header, next(iter(_columns(header, _PATH)), None))
        columns = [column for column, cell in enumerate(first.cells) if _names_an_image(cell)]
        headers = headers or [row for row in above if row.at(columns[-1]) and sum(map(bool, row.cells)) > 1]
        header = headers[-1] if headers else _Cells(first.line - 1, [])
        columns = [each for each in columns if each in _columns(header, _PATH)] or columns  # and not `mask` or `url`
        return cls(file, delimiter, header, max(columns, key=lambda each: len(first.at(each))))  # a path, not a name

    def fit(self) -> tuple[bool, int]:
        return self.path_column is not None, len(self.header.cells)

    def rows(self, parsed: list[_Cells]) -> list[Row]:
        if self.path_column is None:
            raise NoLabels(f"{self.file}: it needs a column named `path` and one named `label`")
        body = [row for row in parsed if row.line > self.header.line and row.at(self.path_column)]
        body = [row for row in body if row.cells != self.header.cells]  # tables that were joined repeat it
        return list(map(self._find_columns(self.path_column, body).read, body))

    def _find_columns(self, path: int, body: list[_Cells]) -> _Columns:
        """By their headings, or else by what they hold."""
        header = self.header
        label, correction, split, rank = map(self._only, (_LABEL, _CORRECTION, _SPLIT, _RANK))
        filled = {column for row in body for column, cell in enumerate(row.cells) if cell}
        others = sorted(filled - {path, label, correction, split})
        if split is None and (label is not None or len(others) > 1):
            split = next((each for each in others if self._are_splits({row.at(each) for row in body})), None)
            others = [each for each in others if each != split]
        flags = {}
        if label is None:
            others = _columns(header, _CLASS_INDEX) or [each for each in others if header.at(each)] or others
            if len(others) == 1:
                label = others[0]
            elif others and header.cells and all(_FLAG.fullmatch(row.at(each)) for row in body for each in others):
                flags = {each: header.at(each) for each in others if not means_unlabelled(header.at(each))}
            elif correction is None:
                raise NoLabels(f"{self.file}: it is not clear which column has the labels. Name that one `label`")
        heading = normalised(header.at(split))
        return _Columns(
            path, label, flags, correction, rank, split, split_kind(heading) if heading.startswith("is ") else None
        )

    def _are_splits(self, cells: set[str]) -> bool:
        """A `status` that is always `valid` is no split."""
        return all(map(is_plain_split_name, cells)) and (len(cells) > 1 or not self.header.cells)

    def _only(self, name: re.Pattern[str]) -> int | None:
        columns = _columns(self.header, name)
        if len(columns) > 1:
            names = " and ".join(repr(self.header.at(column)) for column in columns)
            raise UnusableData(f"the columns {names} of {self.file} could mean the same: rename the one not to use")
        return columns[0] if columns else None


def _columns(header: _Cells, name: re.Pattern[str]) -> list[int]:
    return [column for column, cell in enumerate(header.cells) if cell and name.fullmatch(normalised(cell))]


def _is_set(flag: str) -> bool:
    return bool((match := _FLAG.fullmatch(flag)) and match[1])
