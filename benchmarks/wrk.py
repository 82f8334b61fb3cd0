"""Loading a server with wrk, and counting its right answers."""

import base64
import json
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

from alexserve import Classifier
from alexserve.options import CropCount

AnswerKey = Mapping[Path, str]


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


def answer_key(folder: Path, photos: Sequence[Path], crops: CropCount) -> AnswerKey:
    with Classifier(folder, precision="fp32") as exact:
        return {photo: result.label for photo, result in zip(photos, exact.predict(photos, crops=crops), strict=True)}


def load(origin: str, process: psutil.Process, wire: Wire, key: AnswerKey, connections: int, seconds: int) -> Round:
    with TemporaryDirectory() as scratch:
        for number, (photo, label) in enumerate(key.items(), 1):
            headers, body = wire.encode(photo.read_bytes())
            headers |= {"Host": "localhost", "Content-Length": str(len(body))}
            lines = [label, f"POST {wire.route} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
            Path(scratch, str(number)).write_bytes("\r\n".join(lines).encode() + body)
        options = [f"-t{connections}", f"-c{connections}", f"-d{seconds}", "--timeout=60"]
        arguments = [scratch, str(len(key)), str(connections), wire.label]
        script = [f"-s{Path(__file__).with_name('photos.lua')}", origin, "--", *arguments]
        done = subprocess.run(["wrk", *options, *script], capture_output=True, text=True, check=True)
    _wait_until_idle(process)
    return Round(*map(float, done.stdout.splitlines()[-1].split()))


def _wait_until_idle(process: psutil.Process) -> None:
    """Let the server drain its queue, which would otherwise take CPU time from the next server's round."""
    family, used = [process, *process.children(recursive=True)], -1.0
    while (now := sum(sum(each.cpu_times()[:2]) for each in family)) - used > 0.08:
        used = now
        time.sleep(0.25)


def report(results: Mapping[str, Sequence[Round]], megabytes: Mapping[str, float]) -> None:
    """The first server is the one that the others are compared with."""
    print("| server | right answers a second (range) | first / this | other answers | median ms | 99% ms | MB |")
    print("| --- " * 7 + "|")
    first = None
    for name, rounds in results.items():
        rates = [one.right_per_second for one in rounds]
        rate, _, median, worst = map(statistics.median, zip(*rounds, strict=True))
        first = first or rate
        print(
            f"| {name} | {rate:.1f} ({min(rates):.1f}-{max(rates):.1f}) | {first / max(rate, 1e-9):.2f} "
            f"| {sum(one.wrong for one in rounds):.0f} | {median:.1f} | {worst:.0f} | {megabytes[name]:.0f} |",
            flush=True,
        )
