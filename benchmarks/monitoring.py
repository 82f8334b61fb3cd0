"""How well drift is noticed, and what monitoring costs."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import click
import httpx
import numpy as np

from alexserve import Classifier
from alexserve.app.monitoring.drift import drift_scores
from alexserve.app.monitoring.predictions import VersionRecord
from alexserve.app.monitoring.window import WINDOW_IMAGES
from alexserve.app.server import create_app
from alexserve.app.service import Service
from alexserve.app.settings import Settings
from alexserve.catalog import find_models
from alexserve.datasets.folders import find_images
from alexserve.engine.engine import Engine
from alexserve.engine.results import Result
from alexserve.engine.tasks import Predict
from alexserve.manifest import read_manifest

_FAMILIAR_REQUESTS = 20_000
_MIXED_REQUESTS = 200
_OTHER_SHARE = 0.25


@click.group()
def main() -> None:
    pass


@main.command()
@click.argument("model")
@click.argument("others", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--runs", default=1000)
def drift(model: str, others: Sequence[Path], runs: int) -> None:
    """Simulate traffic from the novelty of MODEL's held-out images, and of the images in each folder of OTHERS."""
    [folder], random = find_models([model]).values(), np.random.default_rng(0)
    population = read_manifest(folder).calibration.pictures
    with Classifier(folder) as classifier:
        ranks = [_novelties(classifier, each) * population for each in others]

    def draw(from_ranks: np.ndarray, count: int) -> np.ndarray:
        return random.choice(from_ranks, count) + random.random(count)  # new images would not tie

    familiar = np.arange(population + 1)
    print("| held-out images | false alarm |", " | ".join(each.name for each in others), "|")
    for size in (22, 50, 100, 200, population):
        false_alarms, delays = 0, [[] for _ in others]
        for _ in range(runs):
            held_out, traffic = np.sort(draw(familiar, size)), draw(familiar, _FAMILIAR_REQUESTS)
            novelties = np.searchsorted(held_out, traffic) / size
            false_alarms += drift_scores(novelties, size).max() > 1
            for other, delays_of_other in zip(ranks, delays, strict=True):
                is_other = random.random(_MIXED_REQUESTS) < _OTHER_SHARE
                mixed = np.where(is_other, draw(other, _MIXED_REQUESTS), draw(familiar, _MIXED_REQUESTS))
                latest = [*novelties[-_MIXED_REQUESTS:], *np.searchsorted(held_out, mixed) / size]
                if (alarms := drift_scores(latest, size)[_MIXED_REQUESTS:] > 1).any():
                    delays_of_other.append(alarms.argmax() + 1)
        noticed = (f"{len(each) / runs:.1%}, after {np.median(each):.0f}" for each in delays)
        print(f"| {size} | {false_alarms / runs:.1%} |", " | ".join(noticed), "|")


def _novelties(classifier: Classifier, folder: Path) -> np.ndarray:
    results = classifier.stream(find_images(folder), crops=1)
    return np.array([each.novelty for each in results if isinstance(each, Result)])


@main.command()
@click.argument("model")
@click.argument("photo", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--requests", default=2000)
def cost(model: str, photo: Path, requests: int) -> None:
    """CPU time for a centre-crop request to the application, with no socket, and the part spent on monitoring."""
    recording: list[float] = []
    scoring: list[float] = []
    Service._record, Predict.result = _timed(Service._record, recording), _timed(Predict.result, scoring)
    VersionRecord.count = _timed(VersionRecord.count, recording)
    with closing(Engine(find_models([model]), threads=1)) as engine:
        app = httpx.ASGITransport(create_app(engine, Settings(access_log=False)))

        async def cpu_seconds(request: httpx.Request, times: int) -> float:
            start = time.process_time()
            for _ in range(times):
                assert (await app.handle_async_request(request)).is_success
            return (time.process_time() - start) / times

        predict = httpx.Request("POST", f"http://app/hf/{engine.model().name}?crops=1", content=photo.read_bytes())
        asyncio.run(cpu_seconds(predict, WINDOW_IMAGES))  # these are all scored
        print(f"Scoring an image: {1e6 * np.mean(scoring):.0f} us")
        recording.clear()
        scoring.clear()
        whole = asyncio.run(cpu_seconds(predict, requests))
        scrape = asyncio.run(cpu_seconds(httpx.Request("GET", "http://app/metrics"), 50))
    part = sum(recording + scoring) / requests
    print(f"A request: {1e6 * whole:.0f} us, of which monitoring {1e6 * part:.1f} us, or {part / whole:.2%}")
    print(f"A scrape: {1e3 * scrape:.1f} ms")


def _timed(function: Callable[..., object], seconds: list[float]) -> Callable[..., object]:
    def timed(*arguments: object) -> object:
        start = time.thread_time()
        value = function(*arguments)
        seconds.append(time.thread_time() - start)
        return value

    return timed


if __name__ == "__main__":
    main()
