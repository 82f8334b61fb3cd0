"""Which images a model has seen. Its folder keeps their fingerprints, in 8 bytes each."""

from io import BytesIO
from pathlib import Path
from typing import Final, NamedTuple
from zipfile import BadZipFile

import numpy as np

from alexserve.errors import UnusableModel, one_line

FINGERPRINTS_FILE: Final = "fingerprints.npz"


class SeenImages(NamedTuple):
    trained_on: frozenset[int] = frozenset()
    held_out: frozenset[int] = frozenset()


def seen_files(seen: SeenImages) -> dict[str, bytes]:
    """The file to add to a model folder, if anything is known."""
    trained_on, held_out = (np.array(sorted(values), "<i8") for values in seen)
    np.savez(file := BytesIO(), trained_on=trained_on, held_out=held_out)
    return {FINGERPRINTS_FILE: file.getvalue()} if seen.trained_on else {}


def read_seen(folder: Path) -> SeenImages:
    """Empty for a model that does not say."""
    if not (path := folder / FINGERPRINTS_FILE).is_file():
        return SeenImages()
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return SeenImages(*(frozenset(arrays[name].tolist()) for name in SeenImages._fields))
    except (BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
        raise UnusableModel(f"{path} is damaged, and the model works without it: {one_line(error)}") from error
