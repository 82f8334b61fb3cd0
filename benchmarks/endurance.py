"""Memory under a flood, over many requests, and over many files."""

import base64
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import httpx
import psutil
from PIL import Image

from alexserve.catalog import find_models
from alexserve.datasets.folders import find_images
from benchmarks import servers


def enlarged(photo: Path, size: tuple[int, int], mode: str, file_format: str, **options: int) -> bytes:
    with Image.open(photo) as image:
        image.convert(mode).resize(size, Image.Resampling.NEAREST).save(file := BytesIO(), file_format, **options)
    return file.getvalue()


def outcome(http: httpx.Client, url: httpx.URL | str, **request: Any) -> str:
    try:
        return str(http.post(url, **request).status_code)
    except httpx.TransportError as error:
        return type(error).__name__


def client() -> httpx.Client:
    return httpx.Client(timeout=300, limits=httpx.Limits(max_keepalive_connections=0), trust_env=False)


def peak_megabytes(process_id: int) -> float:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process_id}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


def flood(model: Path, photos: list[Path], callers: int = 300, requests: int = 1200) -> None:
    jpegs = [enlarged(photo, (3264, 2448), "RGB", "JPEG", quality=98) for photo in photos[:8]]
    pngs = [enlarged(photos[0], (12_000, 12_000), mode, "PNG", compress_level=1) for mode in ("RGB", "RGBA")]
    bodies = [pngs[n // 200 % 2] if n % 200 == 0 else jpegs[n % len(jpegs)] for n in range(requests)]
    with servers.alexserve(model) as server, client() as http, ThreadPoolExecutor(callers) as pool:

        def call(body: bytes) -> list[str]:
            """Retry as Retry-After asks, so that every image is decoded in the end."""
            statuses = [outcome(http, server.url, content=body)]
            while statuses[-1] == "503" and len(statuses) < 300:
                time.sleep(1)
                statuses.append(outcome(http, server.url, content=body))
            return [f"{'PNG' if body in pngs else 'JPEG'} {status}" for status in statuses]

        calls, health_seconds, peak = [pool.submit(call, body) for body in bodies], [], 0.0
        while not all(each.done() for each in calls):
            reply = httpx.get(httpx.URL(server.url).join("/healthz"), timeout=30, trust_env=False).raise_for_status()
            health_seconds.append(reply.elapsed.total_seconds())
            peak = max(peak, server.megabytes())
            time.sleep(0.2)
        print(f"flood of {callers} callers, JPEGs of {sum(map(len, jpegs)) / len(jpegs) / 1e6:.1f} MB:")
        statuses = Counter(status for each in calls for status in each.result())
        print(f"  {dict(statuses)}, highest sample {peak:.0f} MB")
        print(f"  /healthz answered {len(health_seconds)} times, at worst in {max(health_seconds):.2f} s")


def soak(model: Path, photos: list[Path], requests: int = 50_000, parts: int = 10) -> None:
    files = [photo.read_bytes() for photo in photos]
    files += [
        enlarged(photos[0], (400, 300), "RGB", name) for name in ("PNG", "WEBP", "AVIF", "HEIF", "GIF", "TIFF")
    ] * 2
    files += [b"", b"not an image", files[0][:5000]] * 4
    generator = random.Random(0)

    def mixed_request() -> dict[str, Any]:
        file = generator.choice(files)
        forms: list[dict[str, Any]] = [
            {"content": file},
            {"files": [("file", file), ("file", generator.choice(files))]},
            {"json": {"image": base64.b64encode(file).decode()}},
        ]
        route = generator.choice(["predict"] * 8 + ["uncertainty", "explain"])
        forms = [form | {"url": httpx.URL(server.url).join(route)} for form in forms]
        return {
            "params": {"crops": generator.choice([1, 1, 1, 10]), "top_k": generator.randint(0, 50)}
        } | generator.choice(forms)

    with servers.alexserve(model) as server, client() as http, ThreadPoolExecutor(16) as pool:
        statuses: Counter[str] = Counter()
        megabytes = []
        for _ in range(parts):
            statuses.update(pool.map(lambda _: outcome(http, **mixed_request()), range(requests // parts)))
            megabytes.append(round(server.megabytes()))
        print(f"soak: {dict(statuses)}, MB after each {requests // parts} requests: {megabytes}")


def many_files(model: Path, photos: list[Path]) -> None:
    for count in (2_000, 20_000):
        with TemporaryDirectory() as folder:
            for number, photo in enumerate(islice(cycle(photos), count)):
                Path(folder, f"{number}.jpg").symlink_to(photo.resolve())
            command = [sys.executable, "-m", "alexserve", "predict", folder, "--model", str(model), "--format=jsonl"]
            start, memory = time.monotonic(), ""
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
                for number, _ in enumerate(process.stdout or []):
                    if number == count - 100:
                        resident = psutil.Process(process.pid).memory_info().rss / 1e6
                        memory = f"{resident:.0f} MB near the end, peak {peak_megabytes(process.pid):.0f} MB"
            print(f"predict on {count} files: {count / (time.monotonic() - start):.0f} a second, {memory}")


CHECKS: dict[str, Callable[[Path, list[Path]], None]] = {"flood": flood, "soak": soak, "files": many_files}


@click.command(help=f"{__doc__} Linux only.")
@click.argument("check", type=click.Choice(CHECKS))
@click.argument("model")
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(check: str, model: str, photos: Path) -> None:
    [folder] = find_models([model]).values()
    CHECKS[check](folder, list(find_images(photos)))


if __name__ == "__main__":
    main()
