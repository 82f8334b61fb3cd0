"""Starting the servers under test, on loopback."""

import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from typing import Final, NamedTuple

import httpx
import psutil
from PIL import Image

from benchmarks import usage, wrk
from benchmarks.peers.common import Setup

_SECONDS_TO_START: Final = 60


class Server(NamedTuple):
    origin: str
    wire: wrk.Wire
    process: psutil.Process
    seconds_to_start: float

    @property
    def url(self) -> str:
        return self.origin + self.wire.route

    def load(self, key: wrk.AnswerKey, connections: int, seconds: int) -> wrk.Round:
        return wrk.load(self.origin, self.process, self.wire, key, connections, seconds)

    def megabytes(self) -> float:
        return usage.host_megabytes(self.process)


class DidNotStart(Exception):
    pass


Starting = AbstractContextManager[Server]


def alexserve(model: Path, route: str = "/v1/predict", *options: str, command: str = "serve") -> Starting:
    return _running(lambda port: (["alexserve", command, str(model), f"--port={port}", *options], {}), route, wrk.as_is)


def mosec(setup: Setup) -> Starting:
    options = ["--address=127.0.0.1", "--timeout=60000", "--log-level=error"]
    module = "mosec_torch" if setup.runtime == "PyTorch" else "mosec_openvino"
    return _running(_peer(module, setup, *options), "/inference", wrk.as_is)


def litserve(setup: Setup) -> Starting:
    return _running(_peer("lit_serve", setup), "/predict", wrk.as_json)  # it takes no raw bytes


Launch = Callable[[int], tuple[list[str], dict[str, str]]]
"""Given a port, returns a module to run with its arguments, and the environment variables to set."""


def _peer(module: str, setup: Setup, *options: str) -> Launch:
    return lambda port: (
        [f"benchmarks.peers.{module}", f"--port={port}", *options],
        {"PEER_SETUP": json.dumps(setup._replace(port=port)), "OPENBLAS_NUM_THREADS": "1"},
    )


@contextmanager
def _running(launch: Launch, route: str, encode: Callable[[bytes], tuple[dict[str, str], bytes]]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    (arguments, variables), origin = launch(port), f"http://127.0.0.1:{port}"
    Image.new("RGB", (256, 256)).save(photo := BytesIO(), "JPEG")
    headers, body = encode(photo.getvalue())
    with TemporaryFile("w+") as log, httpx.Client(timeout=5, trust_env=False) as http:

        def answers() -> bool:
            with suppress(httpx.TransportError):
                return http.post(origin + route, content=body, headers=headers).is_success
            return False

        start = time.monotonic()
        process = psutil.Popen([sys.executable, "-m", *arguments], stdout=log, stderr=log, env=os.environ | variables)
        try:
            while not answers():
                if process.poll() is not None or time.monotonic() - start > _SECONDS_TO_START:
                    log.seek(0)
                    raise DidNotStart(f"{arguments} did not start:\n{log.read()[-3000:]}")
                time.sleep(0.05)
            yield Server(origin, wrk.Wire(route, encode), process, time.monotonic() - start)
        finally:
            _stop(process)


def _stop(process: psutil.Process) -> None:
    """Stop the server and its child processes, since LitServe leaves its workers running."""
    with suppress(psutil.NoSuchProcess):
        children = process.children(recursive=True)
        process.terminate()
        psutil.wait_procs([process], timeout=10)
        for each in [process, *children]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
