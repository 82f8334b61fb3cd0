"""What Ray Serve costs: `alexserve cluster` against `alexserve serve`, on the same CPUs of one machine."""

from pathlib import Path
from typing import get_args

import click
from loky import cpu_count

from alexserve.catalog import find_models
from alexserve.datasets.folders import find_images
from alexserve.options import CropCount
from benchmarks import servers, wrk


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--crops", type=click.Choice(get_args(CropCount)), default=10)
@click.option("--connections", default=32)
@click.option("--seconds", default=6, help="The length of a round.")
@click.option("--rounds", default=3)
@click.option("--replicas", multiple=True, default=[1, 2], help="Replica counts to try. Replicas share the CPUs.")
def main(
    model: str, photos: Path, crops: CropCount, connections: int, seconds: int, rounds: int, replicas: list[int]
) -> None:
    [folder], route = find_models([model]).values(), f"/v1/predict?crops={crops}"
    key = wrk.answer_key(folder, list(find_images(photos)), crops)
    launchers = {"alexserve": servers.alexserve(folder, route)}
    for count in replicas:
        options = [f"--replicas={count}", f"--threads={cpu_count() // count}"]
        launchers[f"on Ray, replicas: {count}"] = servers.alexserve(folder, route, *options, command="cluster")
    results = {}
    for name, launcher in launchers.items():  # one at a time, as an idle Ray still uses the CPU
        with launcher as server:
            server.load(key, connections, seconds=3)  # to warm up
            measured = [server.load(key, connections, seconds) for _ in range(rounds)]
            results[name] = wrk.Result(measured, server.megabytes(), server.seconds_to_start)
    wrk.report(results)


if __name__ == "__main__":
    main()
