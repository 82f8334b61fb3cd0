"""Rollouts and rollbacks under wrk, with one broken version: failed requests, wrong versions, and memory."""

import math
import shutil
import signal
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import httpx

from alexserve import Classifier
from alexserve.manifest import ONNX_FILE, read_manifest
from benchmarks import servers

_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command()
@click.argument("old", type=_FOLDER)
@click.argument("new", type=_FOLDER)
@click.argument("photo", type=click.Path(exists=True, dir_okay=False))
@click.option("--workers", default=1)
@click.option("--rollouts", default=50, help="Each is followed by a rollback.")
def main(old: Path, new: Path, photo: str, workers: int, rollouts: int) -> None:
    expected = {read_manifest(folder).version: _top_probability(folder, photo) for folder in (old, new)}
    with TemporaryDirectory() as scratch:
        (live := Path(scratch, "live")).symlink_to(old)
        (broken := shutil.copytree(new, Path(scratch, "broken"))).joinpath(ONNX_FILE).write_bytes(b"cut short")
        with servers.alexserve(live, "/v1/predict?crops=1", f"--workers={workers}") as server:
            _wait_for(server, f'alexserve_model_workers{{model="live",version="{next(iter(expected))}"}} {workers}.0')
            script = f"-s{Path(__file__).with_name('answers.lua')}"
            command = ["wrk", "-t1", "-c8", "-d1h", "--timeout=60", script, server.url, "--", photo]
            wrk, megabytes = subprocess.Popen(command, stdout=subprocess.PIPE, text=True), []
            try:
                for number, folder in enumerate([new, old] * rollouts, 1):
                    _roll_out(server, live, folder, "loaded", number * workers)
                    if folder == old:
                        megabytes.append(server.megabytes())
                    if number == rollouts:
                        _roll_out(server, live, broken, "failed", workers)
            finally:
                wrk.send_signal(signal.SIGINT)
                _report(wrk.communicate()[0], expected)
    print("MB after every fifth rollback:", *(f"{each:.0f}" for each in megabytes[4::5]))


def _top_probability(folder: Path, photo: str) -> float:
    with Classifier(folder) as classifier:
        return classifier.predict(photo, crops=1).probability


def _roll_out(server: servers.Server, link: Path, folder: Path, outcome: str, count: int) -> None:
    (temporary := link.with_suffix(".new")).symlink_to(folder)
    temporary.replace(link)
    server.process.send_signal(signal.SIGHUP)
    _wait_for(server, f'alexserve_rollouts_total{{outcome="{outcome}"}} {count}.0')
    time.sleep(0.2)  # let this version answer


def _wait_for(server: servers.Server, line: str) -> None:
    deadline = time.monotonic() + 120
    while line not in httpx.get(f"{server.origin}/metrics", timeout=60, trust_env=False).text:
        if time.monotonic() > deadline:
            raise click.ClickException(f"the metrics never had {line}")
        time.sleep(0.1)


def _report(wrk_output: str, expected: dict[str, float]) -> None:
    for line in wrk_output.splitlines():
        match line.split():
            case ["reply", count, status, version, probability]:
                is_right = math.isclose(float(probability), expected.get(version, math.nan), abs_tol=1e-5)
                print(f"{count} replies: status {status}, version {version}, {'its' if is_right else 'WRONG'} answer")
            case ["lost", count, milliseconds]:
                print(f"{count} requests got no reply. The slowest took {float(milliseconds):.0f} ms")


if __name__ == "__main__":
    main()
