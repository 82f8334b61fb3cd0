"""The CPU time an image of `Client` against plain HTTP, and of arrays against files."""

import time
from collections.abc import Callable
from http.client import HTTPConnection
from io import BytesIO
from itertools import islice
from json import loads
from pathlib import Path

import click
import numpy as np
from PIL import Image

from alexserve import Classifier, Client
from alexserve.catalog import find_models
from alexserve.datasets.folders import find_files
from benchmarks import servers, usage


@click.command()
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--model", default="flowers")
@click.option("--images", default=64)
@click.option("--width", default=640, help="The photos are scaled to this width, at 4:3.")
@click.option("--rounds", default=3, help="The best one counts.")
def main(photos: Path, model: str, images: int, width: int, rounds: int) -> None:
    """Classify PHOTOS by the centre crop, where all else counts for most."""
    scaled = [
        Image.open(path).convert("RGB").resize((width, width * 3 // 4)) for path in islice(find_files(photos), images)
    ]
    jpegs, arrays = [as_jpeg(image) for image in scaled], [np.asarray(image) for image in scaled]
    planar = [np.ascontiguousarray(array.transpose(2, 0, 1)) for array in arrays]
    [folder] = find_models([model]).values()
    with servers.alexserve(folder) as server, Client(server.origin) as client, Classifier(folder) as classifier:
        connection = HTTPConnection(server.origin.removeprefix("http://"))

        def post(jpeg: bytes) -> object:
            connection.request("POST", "/v1/predict?crops=1", jpeg)
            return loads(connection.getresponse().read())

        def cost(work: Callable[[], object]) -> tuple[float, float]:
            before = np.array([time.process_time(), usage.cpu_seconds(server.process)])
            work()
            after = np.array([time.process_time(), usage.cpu_seconds(server.process)])
            return tuple((after - before) * 1000 / len(jpegs))

        cases: dict[str, Callable[[], object]] = {
            "http.client, a JPEG at a time": lambda: [post(jpeg) for jpeg in jpegs],
            "Client, a JPEG at a time": lambda: [client.predict(jpeg, crops=1) for jpeg in jpegs],
            "Client, a list of JPEGs": lambda: client.predict(jpegs, crops=1),
            "Client, a list of arrays": lambda: client.predict(arrays, crops=1),
            "Classifier, JPEGs": lambda: classifier.predict(jpegs, crops=1),
            "Classifier, arrays": lambda: classifier.predict(arrays, crops=1),
            "Classifier, arrays with channels first": lambda: classifier.predict(planar, crops=1),
        }
        print(f"{'CPU milliseconds an image':40}{'caller':>8}{'server':>8}")
        for name, work in cases.items():
            caller, served = min((cost(work) for _ in range(rounds)), key=sum)
            print(f"{name:40}{caller:8.2f}{served:8.2f}")


def as_jpeg(image: Image.Image) -> bytes:
    image.save(file := BytesIO(), "JPEG", quality=90)
    return file.getvalue()


if __name__ == "__main__":
    main()
