"""The output formats of `alexserve predict`."""

import csv
from collections.abc import Iterable, Iterator
from io import StringIO

from alexserve.engine.results import Failure, Result
from alexserve.model.text import printable

Answers = Iterable[Result | Failure]


def table(answers: Answers) -> Iterator[str]:
    for answer in answers:
        yield printable(answer.filename or "")
        if isinstance(answer, Failure):
            yield f"  error: {printable(answer.error.detail)}"
        else:
            yield from (f"  {guess.probability:6.1%}  {printable(guess.label)}" for guess in answer.predictions)


def jsonl(answers: Answers) -> Iterator[str]:
    return (answer.model_dump_json() for answer in answers)


def spreadsheet(answers: Answers) -> Iterator[str]:
    """CSV with a row for each prediction."""
    yield _csv_row("filename", "rank", "index", "label", "probability", "error")
    for answer in answers:
        if isinstance(answer, Failure):
            yield _csv_row(answer.filename, None, None, None, None, answer.error.detail)
        else:
            for rank, guess in enumerate(answer.predictions, 1):
                yield _csv_row(answer.filename, rank, guess.index, guess.label, guess.probability, None)


def _csv_row(*cells: str | float | None) -> str:
    csv.writer(row := StringIO()).writerow(_never_a_formula(cell) if isinstance(cell, str) else cell for cell in cells)
    return row.getvalue().removesuffix("\r\n")


def _never_a_formula(text: str) -> str:
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


FORMATS = {"table": table, "jsonl": jsonl, "csv": spreadsheet}
