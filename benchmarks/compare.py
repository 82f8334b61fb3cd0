"""alexserve against its peers: the same weights and photos, taking turns under wrk.

MODEL is an AlexNet or any other. Each peer is first tried with several batch sizes, and then compared at its best one.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final, NamedTuple

import click
from loky import cpu_count
from PIL import Image

from alexserve.catalog import find_models
from alexserve.datasets.folders import find_images
from alexserve.engine.backends.sessions import choose_device
from alexserve.engine.loading import LoadedModel
from alexserve.options import CropCount
from benchmarks import servers, wrk
from benchmarks.peers.common import Setup
from benchmarks.peers.quantised import quantise


class Work(NamedTuple):
    crops: CropCount
    batches: tuple[int, ...]
    """The sizes that the peers try."""
    samples: int = 0
    lone: bool = False
    large: bool = False


WORK: Final = {
    "ten-crop": Work(10, (1, 4)),
    "centre": Work(1, (1, 8, 16)),
    "large": Work(1, (1, 4), large=True),
    "dropout": Work(1, (1,), samples=32),
    "one-caller": Work(10, (1,), lone=True),
}
PEERS: Final[dict[str, tuple[str, Callable[[Setup], servers.Starting]]]] = {
    "mosec": ("mosec + OpenVINO", servers.mosec_openvino),
    "mosec-int8": ("mosec + OpenVINO, given int8", servers.mosec_openvino),
    "litserve": ("LitServe + ONNX Runtime", servers.litserve),
    "litserve-torch": ("LitServe + PyTorch", lambda setup: servers.litserve(setup._replace(runtime="PyTorch"))),
}


class Comparison(NamedTuple):
    key: wrk.AnswerKey
    connections: int

    def best(self, start: Callable[[Setup], servers.Starting], setups: Sequence[Setup]) -> Setup:
        def rate(setup: Setup) -> float:
            with start(setup) as server:
                server.load(self.key, self.connections, seconds=1)
                return server.load(self.key, self.connections, seconds=3).right_per_second

        return max(setups, key=rate) if len(setups) > 1 else setups[0]

    def run(self, launchers: dict[str, servers.Starting], rounds: int, seconds: int) -> None:
        with ExitStack() as stack:
            running = {name: stack.enter_context(launcher) for name, launcher in launchers.items()}
            for server in running.values():
                server.load(self.key, self.connections, seconds=1)  # to warm up
            results: dict[str, list[wrk.Round]] = {name: [] for name in running}
            for _ in range(rounds):
                for name, server in running.items():
                    results[name].append(server.load(self.key, self.connections, seconds))
            wrk.report(results, {name: server.megabytes() for name, server in running.items()})
            print(f"\nalexserve gave its first answer {running['alexserve'].seconds_to_start:.2f} s after its launch.")


def openvino_precision() -> str:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    return str(openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name())


def enlarge(photos: Sequence[Path], folder: Path) -> list[Path]:
    """Save up to eight of the photos, upscaled to 8 and 12 megapixels."""
    paths = [folder / f"{number}.jpg" for number in range(min(8, len(photos)))]
    for number, path in enumerate(paths):
        size = (4032, 3024) if number % 2 else (3264, 2448)
        Image.open(photos[number]).convert("RGB").resize(size, Image.Resampling.BICUBIC).save(path, quality=92)
    return paths


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--large", type=click.Path(exists=True, path_type=Path), help="By default, PHOTOS enlarged.")
@click.option("--work", "kinds", type=click.Choice(WORK), multiple=True, default=list(WORK))
@click.option("--peer", "peers", type=click.Choice(PEERS), multiple=True, default=list(PEERS)[:3])
@click.option("--connections", default=32)
@click.option("--workers", default=1, help="How many worker processes alexserve runs.")
@click.option("--seconds", default=6, help="The length of a round.")
@click.option("--rounds", default=3)
def main(
    model: str,
    photos: Path,
    large: Path | None,
    kinds: list[str],
    peers: list[str],
    connections: int,
    workers: int,
    seconds: int,
    rounds: int,
) -> None:
    [folder], small, cores = find_models([model]).values(), list(find_images(photos)), cpu_count()
    backend = LoadedModel(model, folder, choose_device("auto")[0], "auto").backend
    print(f"alexserve runs {model} in {backend.precision}. OpenVINO's default here is {openvino_precision()}.")
    kinds = [kind for kind in kinds if backend.has_dropout or not WORK[kind].samples]
    del backend  # it would hold GPU memory
    with TemporaryDirectory() as scratch:
        int8_file = Path(scratch, "int8.onnx")
        if "mosec-int8" in peers:
            quantise(folder, small, int8_file)
        for kind in kinds:
            work = WORK[kind]
            paths = (list(find_images(large)) if large else enlarge(small, Path(scratch))) if work.large else small
            comparison = Comparison(wrk.answer_key(folder, paths, work.crops), 1 if work.lone else connections)
            route = f"/v1/uncertainty?samples={work.samples}&" if work.samples else "/v1/predict?"
            launchers = {"alexserve": servers.alexserve(folder, f"{route}crops={work.crops}", f"--workers={workers}")}
            for peer in peers:
                (name, start), file = PEERS[peer], int8_file if peer == "mosec-int8" else folder / "model.onnx"
                setup = Setup(str(folder), str(file), work.crops, work.samples or 1, 1, workers=cores, threads=1)
                setup = comparison.best(start, [setup._replace(batch=batch) for batch in work.batches])
                launchers[f"{name}, batches of {setup.batch}"] = start(setup)
                if work.lone:
                    launchers[f"{name}, one worker on every core"] = start(setup._replace(workers=1, threads=cores))
            print(f"\n## {kind}\n")
            comparison.run(launchers, rounds, seconds)


if __name__ == "__main__":
    main()
