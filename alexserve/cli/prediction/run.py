"""Classifying the inputs of `alexserve predict`, and sending each answer where it belongs."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Final, TypeVar

from tqdm import tqdm

from alexserve.cli.prediction.formats import Format
from alexserve.cli.prediction.output_file import OutputFile
from alexserve.cli.prediction.paths import Input
from alexserve.cli.prediction.sorter import Sorter
from alexserve.engine.engine import Engine
from alexserve.engine.results import Failure, Result
from alexserve.engine.tasks import Task
from alexserve.errors import AlexserveError, UnusableData

log = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_BETWEEN_COUNTS: Final = 10


def classify(
    engine: Engine,
    task: Task[Result],
    inputs: Sequence[Input],
    output_format: Format,
    output: OutputFile | None,
    sorter: Sorter | None,
) -> None:
    """Write each image's entry as it arrives. At the end, raise if any file was unreadable."""
    if sorter and not (inputs := [each for each in inputs if not sorter.holds(Path(each.absolute))]):
        raise UnusableData("all these images are already in the folders of --sort-into: choose another")
    inputs, earlier = _still_to_do(inputs, output) if output else (inputs, [])
    failures, total = sum(earlier), len(earlier) + len(inputs)
    show = tqdm.write if sys.stdout.isatty() else print  # redrawing the bar for each line is slow
    if not output:
        show(output_format.header, end="")
    answers = _counted(engine.stream(task, map(Input.as_image, inputs)), len(earlier), total)
    for each, answer in zip(inputs, answers, strict=True):
        failures += (failed := isinstance(answer, Failure))
        if sorter and isinstance(answer, Result):  # first, because --resume skips an image that has its entry
            sorter.place(Path(each.absolute), answer)
        if output:
            output.write(each.absolute, failed, output_format.entry(answer))
        else:
            show(output_format.entry(answer), end="")
    if sorter:
        sorter.log_summary()
    if failures:
        raise AlexserveError(f"{failures} of {total} files could not be read")


def _still_to_do(inputs: Sequence[Input], output: OutputFile) -> tuple[list[Input], list[bool]]:
    """The inputs that have no entry yet, and whether each of the others failed."""
    outcomes = [output.failed_by_path.get(each.absolute) for each in inputs]
    if earlier := [failed for failed in outcomes if failed is not None]:
        log.info("Resuming after %d of %d images", len(earlier), len(inputs))
    return [each for each, failed in zip(inputs, outcomes, strict=True) if failed is None], earlier


def _counted(answers: Iterable[T], done: int, total: int) -> Iterator[T]:
    """Show a progress bar on a terminal. Anywhere else, log a count now and then, and at the end."""
    if sys.stderr.isatty():
        yield from tqdm(answers, initial=done, total=total, unit="image", leave=False)
        return
    logged = time.monotonic()
    for count, answer in enumerate(answers, done + 1):
        yield answer
        if count == total or time.monotonic() - logged >= _SECONDS_BETWEEN_COUNTS:
            log.info("%d of %d images done", count, total)
            logged = time.monotonic()
