"""The one reader of data sets, for `train`, `export --data` and `evaluate`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from alexserve.datasets import archives
from alexserve.datasets.contents import UNSPLIT, Contents, Example
from alexserve.datasets.description import describe
from alexserve.datasets.layouts import read_folder
from alexserve.datasets.tables import is_table, read_table
from alexserve.errors import UnusableData
from alexserve.storage import STAGING_PREFIX


@contextmanager
def open_data_set(source: Path, labels: Sequence[str] = (), scratch: Path | None = None) -> Iterator[Contents]:
    """Read a folder, an archive or a table. `labels` are those already known, such as a model's.

    An archive is unpacked for the length of the block, under `scratch` or else in the system's temporary folder.
    """
    with ExitStack() as stack:
        if source.is_dir():
            read_folder(contents := Contents(source, source), labels)
        elif not source.is_file():
            raise UnusableData(f"there is no folder or file at {source}")
        elif source.name.lower().endswith(archives.SUFFIXES):
            temporary = stack.enter_context(TemporaryDirectory(prefix=STAGING_PREFIX, dir=scratch))
            (root := Path(temporary, source.name)).mkdir()
            archives.unpack(source, root)
            read_folder(contents := Contents(source, root), labels)
        elif is_table(source) or source.suffix.lower() == ".txt":
            read_table(source, contents := Contents(source, source.parent), UNSPLIT, labels)
        else:
            raise UnusableData(f"{source} is not a folder, a zip, a tar or a CSV. Save a spreadsheet as CSV UTF-8")
        if not contents.splits:
            describe(contents)
            advice = (
                "each row needs a path and a label" if is_table(source) else "put each class in a folder of its own"
            )
            raise UnusableData(f"{source} has no labelled images: {advice}")
        for examples in contents.splits.values():
            examples.sort(key=lambda example: example.label)
        yield contents


@contextmanager
def open_held_out(source: Path, labels: Sequence[str] = (), split: str | None = None) -> Iterator[Contents]:
    """Read and describe the one split that a model is scored or calibrated on."""
    with open_data_set(source, labels) as contents:
        describe(held_out := contents.held_out(split))
        yield held_out


def find_held_out(folder: Path) -> list[Example]:
    with open_held_out(folder) as contents:
        return contents.examples
