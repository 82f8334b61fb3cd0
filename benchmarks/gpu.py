"""The engine on a GPU: its distance from the CPU, its memory under mixed work, and its rate beside `model.onnx`."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import cycle, islice, product
from pathlib import Path
from typing import Final

import click
import numpy as np

from alexserve.catalog import find_models
from alexserve.datasets.folders import find_images
from alexserve.engine.backends.interface import Backend, Passes
from alexserve.engine.engine import Engine, NamedImage
from alexserve.engine.loading import LoadedModel
from alexserve.engine.probabilities import mean_of_crops
from alexserve.engine.tasks import Explain, Predict, Task, Uncertainty
from alexserve.images.decoding import Decoded, Decoder
from alexserve.images.preprocessing import ALEXNET_PREPROCESSING, Pixels, Preprocessing
from alexserve.options import DeviceChoice, ExplainOptions, PredictOptions, UncertaintyOptions
from alexserve.workflows.evaluating import evaluate
from benchmarks.usage import gpu_megabytes

_MIXED_SIZES: Final = (1, 16, 3, 64, 9, 4, 23)
_MIXED_SAMPLES: Final = (2, 32, 100, 1024)


def rate(run: Callable[[], object], images: int, seconds: float) -> float:
    """Images a second, where each run has that many."""
    run()
    start, done = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        run()
        done += images
    return done / (time.perf_counter() - start)


def decoded_photos(folder: Path, count: int, preprocessing: Preprocessing = ALEXNET_PREPROCESSING) -> list[Decoded]:
    return [Decoder().decode(path, preprocessing) for path in islice(cycle(find_images(folder)), count)]


def distances(backend: Backend, exact: Backend, images: Sequence[Pixels]) -> Iterator[str]:
    """The largest total variation in any pass, for each kind of work that the model supports."""
    kinds = {"centre": Passes(1), "ten crops": Passes(10)}
    kinds |= {"dropout": Passes(1, samples=8)} if backend.has_dropout else {}
    kinds |= {"heat map": Passes(1, heatmap=True)} if backend.heatmap_span else {}
    for name, passes in kinds.items():
        ours, theirs = (
            np.array([mean_of_crops(output.logits) for output in each.run(images, passes, range(len(images)))])
            for each in (backend, exact)
        )
        yield f"{name} {np.abs(ours - theirs).sum(axis=-1).max() / 2:.4f}"


def mixed_tasks(model: LoadedModel) -> Iterator[Task[object]]:
    for crops in (1, 10):
        yield Predict(model, PredictOptions(crops=crops))
        for samples in _MIXED_SAMPLES if model.backend.has_dropout else ():
            yield Uncertainty(model, UncertaintyOptions(crops=crops, samples=samples))
    if model.backend.heatmap_span:
        yield Explain(model, ExplainOptions())


def plain_rate(model: LoadedModel, images: Sequence[Pixels], seconds: float) -> float:
    """The rate of `model.onnx` with default settings, at its best batch size. Preprocessing is not timed."""
    import onnxruntime  # after the engine, which turns its telemetry off

    provider = f"{model.device.upper()}ExecutionProvider"
    session = onnxruntime.InferenceSession(model.folder / "model.onnx", providers=[provider])
    crops = np.concatenate([model.backend.preprocessing.cut(image, 10) for image in images]).transpose(0, 3, 1, 2)
    feeds = {size: {"crops": np.ascontiguousarray(crops[: 10 * size], np.float32) / 255} for size in (1, 4, 16, 32)}
    return max(rate(lambda feed=feed: session.run(None, feed), size, seconds / 4) for size, feed in feeds.items())


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("name", metavar="MODEL")
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--flowers", type=click.Path(exists=True, path_type=Path), help="Score the built-in model on these.")
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", help="cpu is for testing this script.")
@click.option("--seconds", default=3.0)
def main(name: str, photos: Path, flowers: Path | None, device: DeviceChoice, seconds: float) -> None:
    before, start = gpu_megabytes(), time.perf_counter()
    with closing(Engine(find_models([name]), device)) as engine:
        model = engine.model()
        print(f"Loaded in {model.precision} in {time.perf_counter() - start:.1f} s")
        decoded = decoded_photos(photos, max(_MIXED_SIZES), model.backend.preprocessing)
        named, images = [NamedImage(None, each) for each in decoded], [each.pixels for each in decoded]

        megabytes = [gpu_megabytes()]
        for _ in range(3):
            work = product(mixed_tasks(model), _MIXED_SIZES)
            for future in [
                engine.submit(task, named[: size // (1 + task.passes.samples // 100)]) for task, size in work
            ]:
                assert not [outcome for outcome in future.result() if isinstance(outcome, Exception)]
            megabytes.append(gpu_megabytes())
        print("GPU MB after the warm-up, and each round of mixed work:", *(f"{mb - before:.0f}" for mb in megabytes))

        exact = LoadedModel(name, model.folder, "cpu", "fp32").backend
        print("Distance from the CPU's fp32:", ", ".join(distances(model.backend, exact, images[:8])))

        task = Predict(model, PredictOptions(crops=10))
        ours = rate(lambda: engine.submit(task, named * 8).result(), len(named) * 8, seconds)
        plain = plain_rate(model, images[:32], seconds)
        print(f"Ten crops of decoded images: {ours:.0f} a second; plain model.onnx {plain:.0f}: {ours / plain:.2f}x")
    for precision in ("fp32", "auto") if flowers else ():
        scores = evaluate(flowers, device=device, precision=precision)
        print(f"flowers in {scores.precision}: {scores.top1:.2%}")


if __name__ == "__main__":
    main()
