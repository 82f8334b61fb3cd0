"""What Ray Serve costs: `alexserve cluster` against `alexserve serve`, on the same CPUs of one machine."""

from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import get_args

import click
from loky import cpu_count

from alexserve import Classifier
from alexserve.catalog import find_models
from alexserve.model.folders import find_pictures
from alexserve.model.options import CropCount
from benchmarks import servers
from benchmarks.compare import Round, load, report


def on_ray(model: Path, crops: int, photo: Path, replicas: int) -> AbstractContextManager[servers.Server]:
    options = [f"--replicas={replicas}", f"--threads={cpu_count() // replicas}"]
    return servers._running(
        ["-m", "alexserve", "cluster", str(model), *options], {}, f"/v1/predict?crops={crops}", photo
    )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--crops", type=click.Choice(get_args(CropCount)), default=10)
@click.option("--connections", default=32)
@click.option("--seconds", default=10, help="The length of a round.")
@click.option("--rounds", default=3)
@click.option("--replicas", multiple=True, default=[1, 2], help="Ray is run with each. They share the CPUs.")
def main(
    model: str, photos: Path, crops: CropCount, connections: int, seconds: int, rounds: int, replicas: list[int]
) -> None:
    [folder] = find_models([model]).values()
    paths = list(find_pictures(photos))
    contenders = {"alexserve": servers.alexserve(folder, crops, paths[0])}
    contenders |= {f"on Ray, replicas: {count}": on_ray(folder, crops, paths[0], count) for count in replicas}
    results: dict[str, list[Round]] = {}
    megabytes: dict[str, float] = {}
    with NamedTemporaryFile("w") as answer_key:
        with Classifier(folder, precision="fp32") as exact:
            answer_key.writelines(f"{path}\t{exact.predict(path, crops=crops).label}\n" for path in paths)
        answer_key.flush()
        for name, contender in contenders.items():  # one at a time, as an idle Ray still uses the CPU
            with contender as server:
                load(server, answer_key.name, connections, seconds=min(3, seconds))  # to warm up
                results[name] = [load(server, answer_key.name, connections, seconds) for _ in range(rounds)]
                megabytes[name] = server.megabytes()
    report(results, megabytes)


if __name__ == "__main__":
    main()
