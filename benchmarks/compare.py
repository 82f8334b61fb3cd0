"""alexserve against mosec + OpenVINO: the same weights and photos, taking turns under wrk."""

import statistics
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple, get_args

import click

from alexserve import Classifier
from alexserve.catalog import find_models
from alexserve.model.folders import find_pictures
from alexserve.model.options import CropCount
from benchmarks import servers


class Round(NamedTuple):
    right_per_second: float
    wrong: float
    median_ms: float
    percentile_99_ms: float


def load(server: servers.Server, answer_key: str, connections: int, seconds: int) -> Round:
    script = Path(__file__).with_name("photos.lua")
    options = [f"-t{connections}", f"-c{connections}", f"-d{seconds}", "--timeout=60", f"-s{script}"]
    done = subprocess.run(["wrk", *options, server.url, "--", answer_key], capture_output=True, text=True, check=True)
    while any(each.cpu_percent(0.3) > 10 for each in [server.process, *server.process.children(recursive=True)]):
        time.sleep(0.1)  # it is still working off its queue, at the next server's expense
    return Round(*map(float, done.stdout.splitlines()[-1].split()))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--crops", type=click.Choice(get_args(CropCount)), default=10)
@click.option("--samples", default=0, help="Time this many dropout samples, against as many whole passes.")
@click.option("--connections", default=32)
@click.option("--seconds", default=10, help="The length of a round.")
@click.option("--rounds", default=3)
@click.option("--peer-batch", multiple=True, default=[1, 4, 16], help="The peer is run with each, and its best counts.")
def main(
    model: str,
    photos: Path,
    crops: CropCount,
    samples: int,
    connections: int,
    seconds: int,
    rounds: int,
    peer_batch: list[int],
) -> None:
    [folder] = find_models([model]).values()
    paths = list(find_pictures(photos))
    with ExitStack() as stack:
        answer_key = stack.enter_context(NamedTemporaryFile("w"))
        with Classifier(folder, precision="fp32") as exact:
            answer_key.writelines(f"{path}\t{exact.predict(path, crops=crops).label}\n" for path in paths)
        answer_key.flush()
        running = {"alexserve": stack.enter_context(servers.alexserve(folder, crops, paths[0], samples))}
        for batch in peer_batch:
            peer = servers.mosec_openvino(folder, crops, paths[0], samples, batch)
            running[f"mosec + OpenVINO, batches of {batch}"] = stack.enter_context(peer)
        for server in running.values():
            load(server, answer_key.name, connections, seconds=3)  # to warm up
        results: dict[str, list[Round]] = {name: [] for name in running}
        for _ in range(rounds):
            for name, server in running.items():
                results[name].append(load(server, answer_key.name, connections, seconds))
        report(results, {name: server.megabytes() for name, server in running.items()})


def report(results: dict[str, list[Round]], megabytes: dict[str, float]) -> None:
    print("| server | right answers a second (range) | other answers | median ms | 99% ms | MB |")
    print("| --- " * 6 + "|")
    rates = {}
    for name, rounds in results.items():
        each_rate = [one.right_per_second for one in rounds]
        rates[name], _, median, worst = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"| {name} | {rates[name]:.1f} ({min(each_rate):.1f}-{max(each_rate):.1f}) "
            f"| {sum(one.wrong for one in rounds):.0f} | {median:.0f} | {worst:.0f} | {megabytes[name]:.0f} |"
        )
    print(f"\nalexserve runs at {rates.pop('alexserve') / max(rates.values()):.2f}x the peer's best rate.")


if __name__ == "__main__":
    main()
