"""How long a small request takes, alone and beside each kind of heavy one, on a real server."""

import asyncio
import time
from collections.abc import Sequence
from io import BytesIO
from itertools import cycle
from pathlib import Path
from typing import Final, NamedTuple

import click
import httpx
import numpy as np
from PIL import Image

from alexserve.catalog import find_models
from alexserve.datasets.folders import find_images
from benchmarks import servers, usage

SMALL: Final = {"ten crops": "/v1/predict", "centre": "/v1/predict?crops=1"}
_SAMPLED: Final = "/v1/uncertainty?samples=1024&crops=10"
_SETTLING_SECONDS: Final = 0.5


class Heavy(NamedTuple):
    route: str
    content_type: str
    body: bytes

    @classmethod
    def of(cls, route: str, images: Sequence[bytes]) -> "Heavy":
        form = httpx.Request("POST", route, files=[("file", ("image", image)) for image in images])
        return cls(route, form.headers["content-type"], form.read())

    async def repeat(self, http: httpx.AsyncClient) -> None:
        while True:
            reply = await http.post(self.route, content=self.body, headers={"content-type": self.content_type})
            reply.raise_for_status()


def blank_png(width: int, height: int) -> bytes:
    Image.new("RGB", (width, height)).save(file := BytesIO(), "PNG")
    return file.getvalue()


def heavy_callers(photos: Sequence[bytes]) -> dict[str, list[Heavy]]:
    dot = blank_png(1, 1)
    kinds = {
        "256 tiny images, 1,024 samples of ten crops": [Heavy.of(_SAMPLED, [dot] * 256)],
        "256 PNGs of 49 MP": [Heavy.of("/v1/predict", [blank_png(7000, 7000)] * 256)],
        "one PNG of 210 MP": [Heavy.of("/v1/predict", [blank_png(14_000, 15_000)])],
        "256 heat maps": [Heavy.of("/v1/explain", [dot] * 256)],
        "32 photos": [Heavy.of("/v1/predict", photos[:32])],
        "8 callers, one image of 1,024 samples each": [Heavy.of(_SAMPLED, [dot])] * 8,
    }
    return {"nothing": [], **kinds, "all of these": [each for callers in kinds.values() for each in callers]}


def time_small_requests(origin: str, photos: Sequence[bytes], seconds: float) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in SMALL}
    with httpx.Client(base_url=origin, timeout=60, trust_env=False) as http:
        end, upcoming = time.perf_counter() + seconds, cycle(photos)
        while time.perf_counter() < end:
            photo = next(upcoming)
            for name, route in SMALL.items():
                start = time.perf_counter()
                http.post(route, content=photo).raise_for_status()
                times[name].append(1000 * (time.perf_counter() - start))
    return times


async def measure(
    server: servers.Server, callers: Sequence[Heavy], photos: Sequence[bytes], seconds: float
) -> tuple[float, dict[str, list[float]]]:
    """Return the cores that the heavy callers use alone, and the small requests' latencies in ms under that load."""
    client = httpx.AsyncClient(base_url=server.origin, timeout=None, trust_env=False)
    async with client as http, asyncio.TaskGroup() as group:
        running = [group.create_task(each.repeat(http)) for each in callers]
        await asyncio.sleep(_SETTLING_SECONDS)
        cores = await asyncio.to_thread(cores_in_use, server)
        times = await asyncio.to_thread(time_small_requests, server.origin, photos, seconds)
        for task in running:
            task.cancel()
    return cores, times


def cores_in_use(server: servers.Server) -> float:
    before = usage.cpu_seconds(server.process)
    time.sleep(_SETTLING_SECONDS)
    return (usage.cpu_seconds(server.process) - before) / _SETTLING_SECONDS


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--threads", type=int, help="The server's thread count. By default, one for each CPU.")
@click.option("--seconds", default=3.0, help="How long to measure under each kind of load.")
def main(model: str, photos: Path, threads: int | None, seconds: float) -> None:
    [folder] = find_models([model]).values()
    files = [Path(path).read_bytes() for path, _ in zip(cycle(find_images(photos)), range(32), strict=False)]
    kinds, baseline = heavy_callers(files), {}
    options = ["--no-access-log", *([f"--threads={threads}"] if threads else [])]
    with servers.alexserve(folder, "/v1/predict", *options) as server:
        columns = " | ".join(f"{name}: median / 95th percentile, ms" for name in SMALL)
        print(f"| beside | cores that it uses alone | {columns} | MB |\n|{' --- |' * (3 + len(SMALL))}")
        for kind, callers in kinds.items():
            while cores_in_use(server) > 0.1:  # the last kind's running steps cannot be interrupted
                pass
            cores, times = asyncio.run(measure(server, callers, files, seconds))
            cells = []
            for name, milliseconds in times.items():
                median, slow = now = np.percentile(milliseconds, [50, 95])
                ratios = now / baseline.setdefault(name, now)
                cells.append(f"{median:.1f} / {slow:.1f} ({ratios[0]:.1f}x / {ratios[1]:.1f}x)")
            print(f"| {kind} | {cores:.1f} | {' | '.join(cells)} | {server.megabytes():.0f} |", flush=True)


if __name__ == "__main__":
    main()
