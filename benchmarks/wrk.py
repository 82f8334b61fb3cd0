"""Loading a server with wrk, and counting its right answers."""

import base64
import json
import math
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final, NamedTuple

import psutil

from alexserve import Classifier
from alexserve.options import CropCount
from benchmarks import usage

AnswerKey = Mapping[Path, str]
_RAMP_SECONDS: Final = 0.5
"""The start of a round, in which wrk opens its connections, is left out of the rate."""


class Wire(NamedTuple):
    """How an image is posted, and a Lua pattern that finds the top label in the reply. If empty, any 200 counts."""

    route: str
    encode: Callable[[bytes], tuple[dict[str, str], bytes]]
    label: str = '"label":%s*"(.-)"'


def as_is(file: bytes) -> tuple[dict[str, str], bytes]:
    return {"Content-Type": "image/jpeg"}, file


def as_json(file: bytes) -> tuple[dict[str, str], bytes]:
    return {"Content-Type": "application/json"}, json.dumps({"image": base64.b64encode(file).decode()}).encode()


class Round(NamedTuple):
    right_per_second: float
    wrong: float
    median_ms: float
    percentile_99_ms: float
    cores: float
    wrk_cores: float
    gpu_percent: float


class Result(NamedTuple):
    rounds: Sequence[Round]
    megabytes: float
    seconds_to_start: float
    gpu_megabytes: float = math.nan

    @property
    def median(self) -> Round:
        return Round(*map(statistics.median, zip(*self.rounds, strict=True)))


def answer_key(folder: Path, photos: Sequence[Path], crops: CropCount) -> AnswerKey:
    with Classifier(folder, device="cpu", precision="fp32") as exact:
        return {photo: result.label for photo, result in zip(photos, exact.predict(photos, crops=crops), strict=True)}


def load(origin: str, process: psutil.Process, wire: Wire, key: AnswerKey, connections: int, seconds: int) -> Round:
    with TemporaryDirectory() as scratch:
        for number, (photo, label) in enumerate(key.items(), 1):
            headers, body = wire.encode(photo.read_bytes())
            headers |= {"Host": "localhost", "Content-Length": str(len(body))}
            lines = [label, f"POST {wire.route} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
            Path(scratch, str(number)).write_bytes("\r\n".join(lines).encode() + body)
        options = [f"-t{connections}", f"-c{connections}", f"-d{seconds}", "--timeout=60"]
        start, served, loaded = time.time(), usage.cpu_seconds(process), _children_cpu_seconds()
        window = [str(start + _RAMP_SECONDS), str(start + seconds)]
        arguments = [scratch, str(len(key)), str(connections), wire.label, *window]
        command = ["wrk", *options, f"-s{Path(__file__).with_name('photos.lua')}", origin, "--", *arguments]
        with ThreadPoolExecutor(1) as sampler:
            gpu_percent = sampler.submit(usage.gpu_percent_over, seconds)
            done = subprocess.run(command, capture_output=True, text=True, check=True)
            spent = usage.cpu_seconds(process) - served, _children_cpu_seconds() - loaded
            cores, wrk_cores = (each / (time.time() - start) for each in spent)
    usage.wait_until_idle(process)  # its queue would take CPU time from the next round
    rate, wrong, median, worst = map(float, done.stdout.splitlines()[-1].split())
    return Round(rate, wrong, median, worst, cores, wrk_cores, gpu_percent.result())


def _children_cpu_seconds() -> float:
    """Counts only the child processes that have ended."""
    times = os.times()
    return times.children_user + times.children_system


def print_header() -> None:
    print(
        "| server | right answers a second (range) | first / this | other answers | median ms | 99% ms "
        "| cores | wrk's cores | GPU % | GPU MB | host MB | seconds to first answer |"
    )
    print("| --- " * 12 + "|")


def print_row(name: str, result: Result, first: Result) -> None:
    rates, median = [one.right_per_second for one in result.rounds], result.median
    gpu = ["" if math.isnan(each) else f"{each:.0f}" for each in (median.gpu_percent, result.gpu_megabytes)]
    print(
        f"| {name} | {median.right_per_second:.1f} ({min(rates):.1f}-{max(rates):.1f}) "
        f"| {first.median.right_per_second / max(median.right_per_second, 1e-9):.2f} "
        f"| {sum(one.wrong for one in result.rounds):.0f} | {median.median_ms:.1f} | {median.percentile_99_ms:.0f} "
        f"| {median.cores:.1f} | {median.wrk_cores:.2f} | {' | '.join(gpu)} "
        f"| {result.megabytes:.0f} | {result.seconds_to_start:.2f} |",
        flush=True,
    )


def report(results: Mapping[str, Result]) -> None:
    """The first server is the one that the others are compared with."""
    print_header()
    for name, result in results.items():
        print_row(name, result, next(iter(results.values())))
