"""Running the real command, and real servers on loopback."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

ALEXSERVE = [sys.executable, "-P", "-m", "alexserve"]
ROOT = Path(__file__).parents[2]
FAULTY_SERVE = [sys.executable, "-P", ROOT / "tests/support/faulty_server.py", "serve"]


def run(*arguments, command=ALEXSERVE, **options):
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)


def error_line(done):
    """The one line that a failed command ends with."""
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    last = done.stderr.splitlines()[-1]
    assert last.startswith("alexserve: "), done.stderr
    return last


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Server:
    process: subprocess.Popen
    log_file: Path
    url: str
    http: httpx.Client

    @property
    def log(self):
        return self.log_file.read_text()

    def predict(self, content=None, headers=None, files=None, json=None, **params):
        return self.http.post("/v1/predict", content=content, headers=headers, files=files, json=json, params=params)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def start_upload(self, length, first_bytes=b"", content_type="image/jpeg"):
        """A socket on which a request has begun, for tests that stall or leave."""
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), timeout=30)
        head = (
            f"POST /v1/predict HTTP/1.1\r\nHost: x\r\nContent-Type: {content_type}\r\nContent-Length: {length}\r\n\r\n"
        )
        connection.sendall(head.encode() + first_bytes)
        return connection


@contextmanager
def serving(*arguments, command=(*ALEXSERVE, "serve"), env=None, cwd=None):
    with TemporaryDirectory() as scratch, (log_file := Path(scratch, "log")).open("w") as log:
        environment = {**os.environ, "ALEXSERVE_PORT": "0", "ALEXSERVE_WORKERS": "1", **(env or {})}
        process = subprocess.Popen([*command, *map(str, arguments)], stderr=log, env=environment, cwd=cwd)

        def address():
            assert process.poll() is None, log_file.read_text()
            return re.search(r"Ready at (\S+) ", log_file.read_text())

        try:
            url = eventually(address, seconds=300)[1]
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                http.get("/healthz").raise_for_status()
                yield Server(process, log_file, url, http)
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
