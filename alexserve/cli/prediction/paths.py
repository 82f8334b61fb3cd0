"""Finding the images that `alexserve predict` is given."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from alexserve.datasets.folders import file_or_error, find_files, looks_like_an_image
from alexserve.engine.engine import NamedImage
from alexserve.errors import AlexserveError, InvalidRequest, UnusableData


class Input(NamedTuple):
    path: str
    """A string takes far less memory than a Path."""
    error: AlexserveError | None = None

    @property
    def absolute(self) -> str:
        """The same however the path was spelled. A link to a file counts as an image of its own."""
        folder, name = os.path.split(self.path)
        return str(Path(os.path.realpath(folder), name))

    def as_image(self) -> NamedImage:
        image = NamedImage.at(self.path)
        return image._replace(source=self.error) if self.error else image


def find_inputs(arguments: Sequence[str]) -> list[Input]:
    """Expand folders to their images. Any other path is opened as given, so a pipe or /dev/stdin works."""
    paths = (path for argument in arguments for path in (_paths_on_stdin() if argument == "-" else [argument]))
    if not (inputs := [found for path in paths for found in _inputs_at(path)]):
        places = ("the paths on standard input" if argument == "-" else argument for argument in arguments)
        raise UnusableData(f"found no images in {', '.join(places)}")
    return inputs


def without_repeats(inputs: Sequence[Input]) -> list[Input]:
    unique: dict[str, Input] = {}
    for each in inputs:
        unique.setdefault(each.absolute, each)
    return list(unique.values())


def _inputs_at(path: str) -> Iterator[Input]:
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        yield Input(path)
        return
    for file in filter(looks_like_an_image, find_files(Path(path))):
        yield Input(str(file), error if isinstance(error := file_or_error(file), AlexserveError) else None)


def _paths_on_stdin() -> list[str]:
    """One on each line, or each ended by a NUL, as `find -print0` writes them."""
    text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    if "\0" not in text:
        return [path for path in re.split(r"\r?\n", text) if path.strip()]
    if not text.endswith("\0") or "\0\0" in text or "\n\0" in text:
        raise InvalidRequest("- reads a list of paths in UTF-8, and this is not one: give /dev/stdin for a piped image")
    return text.split("\0")[:-1]
