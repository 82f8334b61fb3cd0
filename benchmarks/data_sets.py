"""How the time and memory to read and split a data set grow with its files, as a folder, a CSV and a zip.

The files are empty, and their signatures random: decoding takes the same time for each image, and is left out.
"""

import random
import resource
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from alexserve.datasets.copies import Signature
from alexserve.datasets.reader import open_data_set
from alexserve.datasets.splitting import split_data_sets

CLASSES = 10


def write_data_sets(folder: Path, files: int) -> None:
    names = [f"images/class {number % CLASSES}/{number}.jpg" for number in range(files)]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / "labels.csv").write_text("path,label\n" + "".join(f"{name},{name.split('/')[1]}\n" for name in names))
    shutil.make_archive(str(folder / "images"), "zip", folder / "images")


def random_signatures(paths: Sequence[Path]) -> list[Signature]:
    generator = random.Random(0)
    return [Signature(number, generator.randbytes(35)) for number in range(len(paths))]


def measure(source: Path) -> tuple[int, float, float]:
    """The images found, CPU seconds, and the rise in peak memory in MB, as Linux counts it."""
    start, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open_data_set(source) as contents:
        training, held_out, _ = split_data_sets([contents], 0, signatures_of=random_signatures)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return len(training) + len(held_out), time.process_time() - start, memory / 1000


@click.command(help=__doc__)
@click.option("--files", multiple=True, type=int, default=[25_000, 100_000])
def main(files: Sequence[int]) -> None:
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:  # a new process each time, for its own peak
        for count in files:
            with TemporaryDirectory() as folder:
                pool.submit(write_data_sets, Path(folder), count).result()
                for name in ("images", "labels.csv", "images.zip"):
                    found, seconds, memory = pool.submit(measure, Path(folder, name)).result()
                    print(f"{name:<11}{found:>9,} files {seconds:6.1f} CPU seconds {memory:6.0f} MB")


if __name__ == "__main__":
    main()
