"""The formats that `alexserve predict` writes."""

import csv
from collections.abc import Callable, Iterable, Iterator
from io import StringIO
from typing import Any, Final, NamedTuple

from alexserve.console import printable
from alexserve.engine.results import Failure, Result

Row = dict[str, Any]

_COLUMNS: Final = ["filename", "rank", "index", "label", "probability", "in_prediction_set", "novelty", "unfamiliar"]
_WIDE_COLUMNS: Final = ["filename", "label", "probability", "prediction_set", "novelty", "unfamiliar"]
_UNCERTAINTY_COLUMNS: Final = ["std", "entropy", "mutual_information", "variation_ratio", "seed"]


class Format(NamedTuple):
    """The header, and each image's entry, are whole lines."""

    header: str
    entry: Callable[[Result | Failure], str]


def make_format(name: str, ranks: int, with_uncertainty: bool) -> Format:
    """`ranks` is how many predictions each result has."""
    extra = _UNCERTAINTY_COLUMNS if with_uncertainty else []
    match name:
        case "jsonl":
            return Format("", lambda answer: answer.model_dump_json() + "\n")
        case "csv":
            return _csv_format([*_COLUMNS, *extra], _row_per_prediction)
        case "wide-csv":
            runners_up = [f"{column}_{rank}" for rank in range(2, ranks + 1) for column in ("label", "probability")]
            return _csv_format([*_WIDE_COLUMNS, *extra, *runners_up], _row_per_image)
    return Format("", _paragraph)


def _paragraph(answer: Result | Failure) -> str:
    return "\n  ".join(map(printable, [answer.filename or "", *answer.summary()])) + "\n"


def _csv_format(columns: list[str], rows_of: Callable[[Result], Iterable[Row]]) -> Format:
    columns = [*columns, "error"]

    def entry(answer: Result | Failure) -> str:
        rows = [vars(answer) | {"error": answer.error.detail}] if isinstance(answer, Failure) else rows_of(answer)
        cells = ([_escape_formula(row.get(column)) for column in columns] for row in rows)
        csv.writer(text := StringIO(), lineterminator="\n").writerows(cells)
        return text.getvalue()

    return Format(",".join(columns) + "\n", entry)


def _row_per_prediction(result: Result) -> Iterator[Row]:
    for rank, prediction in enumerate(result.predictions, 1):
        in_set = result.prediction_set and prediction.label in result.prediction_set
        yield {**vars(result), **vars(prediction), "rank": rank, "in_prediction_set": in_set}


def _row_per_image(result: Result) -> Iterator[Row]:
    row = {**vars(result), **vars(result.predictions[0]), "prediction_set": "; ".join(result.prediction_set or ())}
    for rank, prediction in enumerate(result.predictions[1:], 2):
        row |= {f"label_{rank}": prediction.label, f"probability_{rank}": prediction.probability}
    yield row


def _escape_formula(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
