"""The input and output of `alexserve predict`."""

import csv
import sys
from collections.abc import Iterable, Iterator, Sequence
from io import StringIO
from pathlib import Path
from typing import Any, Final

from tqdm import tqdm

from alexserve.console import printable
from alexserve.datasets.folders import file_or_error, find_files, looks_like_an_image
from alexserve.engine.engine import Engine, NamedImage
from alexserve.engine.results import Failure, Result, UncertainPrediction, UncertainResult
from alexserve.engine.tasks import Task, Uncertainty
from alexserve.errors import AlexserveError, UnusableData

Answers = Iterable[Result | Failure]

_COLUMNS: Final = ["filename", "rank", "index", "label", "probability", "in_prediction_set", "novelty", "unfamiliar"]
_UNCERTAINTY_COLUMNS: Final = ["std", "entropy", "mutual_information", "variation_ratio", "seed"]


def find_inputs(paths: Sequence[str]) -> list[NamedImage]:
    """Expand folders to their images. Any other path is opened as given, so a pipe or /dev/stdin works."""
    images = []
    for path in paths:
        if Path(path).is_dir():
            images += [_image_in_folder(file) for file in find_files(Path(path)) if looks_like_an_image(file)]
        else:
            images.append(NamedImage.at(path))
    if not images:
        raise UnusableData(f"found no images in {', '.join(paths)}")
    return images


def _image_in_folder(path: Path) -> NamedImage:
    image = NamedImage.at(str(path))  # a string takes far less memory than a Path
    return image._replace(source=error) if isinstance(error := file_or_error(path), AlexserveError) else image


def list_answers(engine: Engine, task: Task[Result], files: Sequence[NamedImage], output_format: str) -> None:
    """Print each file's result as it arrives. At the end, raise if any file was unreadable."""
    failures = 0

    def answers() -> Answers:
        nonlocal failures
        stream = engine.stream(task, files)
        for answer in tqdm(stream, total=len(files), unit="image", leave=False, disable=None):
            failures += isinstance(answer, Failure)
            yield answer

    write = tqdm.write if sys.stdout.isatty() else print  # redrawing the bar for each line is slow
    for line in _lines(answers(), output_format, isinstance(task, Uncertainty)):
        write(line)
    if failures:
        raise AlexserveError(f"{failures} of {len(files)} files could not be read")


def _lines(answers: Answers, output_format: str, with_uncertainty: bool) -> Iterator[str]:
    if output_format == "jsonl":
        return (answer.model_dump_json() for answer in answers)
    if output_format == "csv":
        return _csv_lines(answers, [*_COLUMNS, *(_UNCERTAINTY_COLUMNS if with_uncertainty else []), "error"])
    return (printable(line) for answer in answers for line in _text_lines(answer))


def _text_lines(answer: Result | Failure) -> Iterator[str]:
    yield answer.filename or ""
    if isinstance(answer, Failure):
        yield f"  error: {answer.error.detail}"
        return
    if answer.unfamiliar:
        yield "  unfamiliar: not like the images that this model knows"
    elif answer.prediction_set and len(answer.prediction_set) > 1:
        yield f"  torn between {len(answer.prediction_set)} labels"
    for prediction in answer.predictions:
        spread = f" +/- {prediction.std:5.1%}" if isinstance(prediction, UncertainPrediction) else ""
        yield f"  {prediction.probability:6.1%}{spread}  {prediction.label}"
    if isinstance(answer, UncertainResult):
        yield f"  entropy {answer.entropy:.3f}, mutual information {answer.mutual_information:.3f}, seed {answer.seed}"


def _csv_lines(answers: Answers, columns: list[str]) -> Iterator[str]:
    yield ",".join(columns)
    for answer in answers:
        for row in _csv_rows(answer):
            csv.writer(line := StringIO()).writerow(_escape_formula(row.get(column)) for column in columns)
            yield line.getvalue().removesuffix("\r\n")


def _csv_rows(answer: Result | Failure) -> Iterator[dict[str, Any]]:
    """One row per prediction."""
    if isinstance(answer, Failure):
        yield {"filename": answer.filename, "error": answer.error.detail}
        return
    for rank, prediction in enumerate(answer.predictions, 1):
        in_set = answer.prediction_set and prediction.label in answer.prediction_set
        yield {**vars(answer), **vars(prediction), "rank": rank, "in_prediction_set": in_set}


def _escape_formula(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
