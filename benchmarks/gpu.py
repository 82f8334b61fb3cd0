"""The engine on a GPU: its rate beside the plain `model.onnx`, mixed batch sizes, memory, and fp16's accuracy."""

import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import cycle, islice, product
from pathlib import Path
from typing import Final, get_args

import click
import numpy as np

from alexserve.catalog import find_models
from alexserve.datasets.folders import find_images
from alexserve.engine.backends.interface import Passes
from alexserve.engine.engine import Engine, NamedImage
from alexserve.engine.tasks import Predict
from alexserve.images.decoding import Decoded, Decoder
from alexserve.images.preprocessing import CROPS
from alexserve.options import CropCount, DeviceChoice, PredictOptions
from alexserve.workflows.evaluating import evaluate

MIXED_SIZES: Final = [1, 16, 3, 32, 9, 4, 23]
MIXED_SAMPLES: Final = [2, 32, 100, 256, 1024] * 2


def rate(run: Callable[[int], object], sizes: Sequence[int], seconds: float) -> float:
    """Images a second, for batches of these sizes in turn."""
    for size in sizes:
        run(size)
    start, done, upcoming = time.perf_counter(), 0, cycle(sizes)
    while time.perf_counter() - start < seconds:
        run(size := next(upcoming))
        done += size
    return done / (time.perf_counter() - start)


def decoded_photos(folder: Path, count: int) -> list[Decoded]:
    return [Decoder().decode(path) for path in islice(cycle(find_images(folder)), count)]


def plain_rate(engine: Engine, images: Sequence[Decoded], seconds: float) -> float:
    """The rate of `model.onnx` with default settings, at its best batch size. Preprocessing is not timed."""
    import onnxruntime  # after the engine, which turns its telemetry off

    model = engine.model()
    session = onnxruntime.InferenceSession(
        model.folder / "model.onnx", providers=[f"{model.device.upper()}ExecutionProvider"]
    )
    crops = np.array([crop.of(each.pixels).transpose(2, 0, 1) for each in images for crop in CROPS], np.float32) / 255
    return max(rate(lambda size: session.run(None, {"crops": crops[: 10 * size]}), [size], seconds) for size in (4, 16))


def card(field: str) -> str:
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip()


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--flowers", type=click.Path(exists=True, path_type=Path), help="Score the built-in model on these.")
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", help="cpu is for testing this script.")
@click.option("--seconds", default=3.0)
def main(model: str, photos: Path, flowers: Path | None, device: DeviceChoice, seconds: float) -> None:
    images = decoded_photos(photos, 32)
    memory = (lambda: card("memory.used")) if device == "cuda" else (lambda: "none")
    with closing(Engine(find_models([model]), device)) as engine:
        backend, task = engine.model().backend, Predict(engine.model(), PredictOptions(crops=10))
        print(card("name") if device == "cuda" else "No GPU", "in", backend.precision)

        def batch(size: int) -> None:
            backend.run([each.pixels for each in images[:size]], Passes(10))

        print(f"GPU memory after the warm-up: {memory()}")
        for samples, crops in product(MIXED_SAMPLES, get_args(CropCount)):
            passes = Passes(crops, samples)
            size = max(1, int(1 / backend.batch_share(passes)))
            backend.run([each.pixels for each in images[:size]], passes, range(size))
        print(f"GPU memory after mixed samples: {memory()}")
        fixed = {size: rate(batch, [size], seconds / len(MIXED_SIZES)) for size in MIXED_SIZES}
        expected = sum(fixed) / sum(size / each for size, each in fixed.items())
        for _ in range(3):
            mixed = rate(batch, MIXED_SIZES, seconds)
            print(f"Mixed batch sizes: {mixed / expected:.0%} of their rates when kept apart. GPU memory: {memory()}")
        named = [NamedImage(None, each) for each in images]
        ours = rate(lambda size: engine.submit(task, named * (size // len(images))).result(), [512], seconds)
        plain = plain_rate(engine, images, seconds)
        print(f"Ten crops of decoded images: {ours:.0f} a second; plain model.onnx {plain:.0f}: {ours / plain:.2f}x")
    for precision in ("fp32", "auto") if flowers else ():
        scores = evaluate(flowers, device=device, precision=precision)
        print(f"flowers in {scores.precision}: {scores.top1:.2%}")


if __name__ == "__main__":
    main()
