"""alexserve against its peers: the same weights and photos, under wrk. MODEL is an AlexNet or any other.

First each server runs alone, once for each of its setups. Then they take turns, each at its best setup.
"""

import os
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final, NamedTuple

import click
import psutil
from loky import cpu_count
from PIL import Image

from alexserve.catalog import find_models
from alexserve.datasets.folders import find_images
from alexserve.engine.loading import LoadedModel
from alexserve.options import CropCount
from benchmarks import servers, usage, wrk
from benchmarks.peers.common import Setup
from benchmarks.peers.quantised import quantise

CORES: Final = cpu_count()


class Work(NamedTuple):
    crops: CropCount
    batches: tuple[int, ...]
    """The sizes that the peers on a CPU try."""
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


class Size(NamedTuple):
    workers: int
    batch: int
    threads: int = 1


class Peer(NamedTuple):
    name: str
    start: Callable[[Setup], servers.Starting]
    runtime: str = ""
    gpu_sizes: Sequence[Size] = ()

    def sizes(self, work: Work) -> Sequence[Size]:
        if self.gpu_sizes:
            return [Size(1, 1)] if work.lone else self.gpu_sizes
        return [Size(CORES, batch) for batch in work.batches] + [Size(1, 1, CORES)] * work.lone


PEERS: Final = {
    "mosec": Peer("mosec + OpenVINO", servers.mosec, "OpenVINO"),
    "mosec-int8": Peer("mosec + OpenVINO, given int8", servers.mosec, "OpenVINO"),
    "litserve": Peer("LitServe + ONNX Runtime", servers.litserve),
    "mosec-torch": Peer("mosec + PyTorch", servers.mosec, "PyTorch", [Size(1, 32), Size(2, 32)]),
    # Its workers also decode, so it needs many. The other cores are for its HTTP processes.
    "litserve-torch": Peer("LitServe + PyTorch", servers.litserve, "PyTorch", [Size(max(1, CORES * 3 // 4), 8)]),
}


class Entry(NamedTuple):
    """One way to run a server, and the kinds of work that it is tried on."""

    server: str
    setup: str
    start: Callable[[], servers.Starting]
    kinds: list[str]

    @property
    def name(self) -> str:
        return f"{self.server}, {self.setup}" if self.setup else self.server


Trial = tuple[Entry, wrk.Result]


class Comparison(NamedTuple):
    keys: Mapping[str, wrk.AnswerKey]
    connections: int
    seconds: int

    def try_alone(self, entries: Sequence[Entry]) -> dict[str, list[Trial]]:
        """For each kind of work, the best setup of each server."""
        trials: dict[str, dict[str, list[Trial]]] = defaultdict(lambda: defaultdict(list))
        wrk.print_header()
        for entry in entries:
            gpu_before = usage.settled_gpu_megabytes()  # a virtual machine may give no figure for each process
            with _reporting_failure(entry.name), entry.start() as server:
                usage.wait_until_idle(server.process)  # its other workers may still be starting
                for kind in entry.kinds:
                    self._warm_up(server, kind)
                    rounds = [self._load(server, kind, self.seconds)]
                    gpu_megabytes = usage.gpu_megabytes() - gpu_before
                    result = wrk.Result(rounds, server.megabytes(), server.seconds_to_start, gpu_megabytes)
                    trials[kind][entry.server].append((entry, result))
                    [(_, first), *_], *_ = trials[kind].values()
                    wrk.print_row(f"{kind}: {entry.name}", result, first)
        return {
            kind: [max(each, key=lambda trial: trial[1].median.right_per_second) for each in by_server.values()]
            for kind, by_server in trials.items()
        }

    def take_turns(self, kind: str, trials: Sequence[Trial], rounds: int) -> dict[str, wrk.Result]:
        """Memory and the time to start stay as they were measured alone."""
        measured: dict[str, list[wrk.Round]] = defaultdict(list)
        with ExitStack() as stack:
            running = {}
            for entry, _ in trials:
                with _reporting_failure(entry.name):
                    self._warm_up(server := stack.enter_context(entry.start()), kind)
                    running[entry.name] = server
            for _ in range(rounds):
                for name, server in running.items():
                    with _reporting_failure(name):
                        measured[name].append(self._load(server, kind, self.seconds))
        return {entry.name: alone._replace(rounds=turns) for entry, alone in trials if (turns := measured[entry.name])}

    def _warm_up(self, server: servers.Server, kind: str) -> None:
        self._load(server, kind, seconds=1 if WORK[kind].lone else 2)

    def _load(self, server: servers.Server, kind: str, seconds: int) -> wrk.Round:
        return server.load(self.keys[kind], 1 if WORK[kind].lone else self.connections, seconds)


@contextmanager
def _reporting_failure(name: str) -> Iterator[None]:
    try:
        yield
    except (servers.DidNotStart, subprocess.CalledProcessError, psutil.NoSuchProcess) as error:
        print(f"{name} failed: {error}", flush=True)


def own_entries(folder: Path, kinds: Sequence[str], workers: str) -> list[Entry]:
    routes = defaultdict(list)
    for kind in kinds:
        feature = f"uncertainty?samples={WORK[kind].samples}&" if WORK[kind].samples else "predict?"
        routes[f"/v1/{feature}crops={WORK[kind].crops}"].append(kind)
    options = [f"--workers={workers}"] if workers else []
    name = " ".join(["alexserve", *options])
    return [Entry(name, "", partial(servers.alexserve, folder, route, *options), routes[route]) for route in routes]


def peer_entries(peer: Peer, folder: Path, file: Path, kinds: Sequence[str], sizes: Sequence[Size]) -> list[Entry]:
    setups = defaultdict(list)
    for kind in kinds:
        work = WORK[kind]
        for workers, batch, threads in sizes or peer.sizes(work):
            setup = Setup(str(folder), str(file), work.crops, work.samples or 1, batch, workers, threads, CORES)
            setups[setup._replace(runtime=peer.runtime)].append(kind)
    return [
        Entry(peer.name, f"{setup.workers} x batches of {setup.batch}", partial(peer.start, setup), setups[setup])
        for setup in setups
    ]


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
@click.option(
    "--setup",
    "setups",
    type=(click.Choice(PEERS), int, int),
    multiple=True,
    metavar="PEER WORKERS BATCH",
    help="Try this in place of the peer's usual setups. WORKERS counts the processes that run the network.",
)
@click.option("--connections", default=32)
@click.option("--workers", multiple=True, help="Values of alexserve's --workers to try. By default, it gets no option.")
@click.option("--seconds", default=6, help="The length of a round.")
@click.option("--rounds", default=3, help="How many turns each server takes. With 0, the runs alone are compared.")
def main(
    model: str,
    photos: Path,
    large: Path | None,
    kinds: list[str],
    peers: list[str],
    setups: list[tuple[str, int, int]],
    connections: int,
    workers: list[str],
    seconds: int,
    rounds: int,
) -> None:
    [folder], small = find_models([model]).values(), list(find_images(photos))
    if any(WORK[kind].samples for kind in kinds) or not usage.has_gpu():
        backend = LoadedModel(model, folder, "cpu", "auto").backend
        print(f"On this CPU, alexserve runs {model} in {backend.precision}.")
        kinds = [kind for kind in kinds if backend.has_dropout or not WORK[kind].samples]
        del backend  # it maps the weights that the server shares, which would lower the server's PSS
    if any(PEERS[peer].runtime == "OpenVINO" for peer in peers):
        print(f"OpenVINO's default here is {openvino_precision()}.")
    with TemporaryDirectory() as scratch:

        @cache
        def answer_key(crops: CropCount, of_large: bool) -> wrk.AnswerKey:
            paths = (list(find_images(large)) if large else enlarge(small, Path(scratch))) if of_large else small
            return wrk.answer_key(folder, paths, crops)

        entries = [entry for count in workers or [""] for entry in own_entries(folder, kinds, count)]
        for peer in peers:
            file = folder / "model.onnx"
            if peer == "mosec-int8":
                quantise(folder, small, file := Path(scratch, "int8.onnx"))
            sizes = [Size(count, batch) for name, count, batch in setups if name == peer]
            entries += peer_entries(PEERS[peer], folder, file, kinds, sizes)
        keys = {kind: answer_key(WORK[kind].crops, WORK[kind].large) for kind in kinds}
        comparison = Comparison(keys, connections, seconds)
        print("\n## Each setup alone\n")
        for kind, best in comparison.try_alone(entries).items():
            print(f"\n## {kind}\n")
            alone = {entry.name: result for entry, result in best}
            wrk.report(comparison.take_turns(kind, best, rounds) if rounds else alone)


if __name__ == "__main__":
    main()
