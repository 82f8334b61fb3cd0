"""Starting the servers under test, on loopback."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import httpx
import psutil
from loky import cpu_count


class Server(NamedTuple):
    url: str
    """Where pictures are posted."""
    process: psutil.Process

    def megabytes(self) -> float:
        """Resident memory, with its child processes'."""
        return sum(each.memory_info().rss for each in [self.process, *self.process.children(recursive=True)]) / 1e6


def alexserve(model: Path, crops: int, photo: Path, samples: int = 0) -> AbstractContextManager[Server]:
    route = f"/v1/uncertainty?samples={samples}&crops={crops}" if samples else f"/v1/predict?crops={crops}"
    return _running(["-m", "alexserve", "serve", str(model)], {}, route, photo)


def mosec_openvino(model: Path, crops: int, photo: Path, samples: int, batch: int) -> AbstractContextManager[Server]:
    options = ["--address=127.0.0.1", "--timeout=60000", "--log-level=error"]
    settings = {"PEER_MODEL": model, "PEER_CROPS": crops, "PEER_BATCH": batch, "PEER_WORKERS": cpu_count()}
    settings["PEER_PASSES"] = samples or 1
    environment = {name: str(value) for name, value in settings.items()} | {"OPENBLAS_NUM_THREADS": "1"}
    return _running([str(Path(__file__).with_name("mosec_openvino.py")), *options], environment, "/inference", photo)


@contextmanager
def _running(arguments: list[str], environment: dict[str, str], route: str, photo: Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}{route}", [sys.executable, *arguments, f"--port={port}"]
    with (
        TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **environment}) as process,
    ):
        try:
            deadline = time.monotonic() + 120
            while not _answers(url, photo):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command} did not start:\n{log.read()}")
                time.sleep(0.1)
            yield Server(url, psutil.Process(process.pid))
        finally:
            process.terminate()


def _answers(url: str, photo: Path) -> bool:
    try:
        return httpx.post(url, content=photo.read_bytes(), timeout=60, trust_env=False).is_success
    except httpx.TransportError:
        return False
