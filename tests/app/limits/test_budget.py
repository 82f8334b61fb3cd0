"""What counts against --max-queued-mb, on a real server with the default limits."""

import gzip
import http.client
import json
import re
import socket
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.app.uploads.test_requests import FORM, PHOTO, form, part
from tests.support.processes import eventually


def held(server):
    return server.metric("alexserve_queued_bytes")


def send(server, path, headers, body, missing=0):
    """A socket on which a request has been sent, except for its last `missing` bytes."""
    connection = socket.socket()
    connection.settimeout(30)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    connection.connect(("127.0.0.1", httpx.URL(server.url).port))
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\n{headers}\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body[: len(body) - missing])
    return connection


@pytest.fixture(scope="module")
def bomb():
    """About 100 kB that inflate to just over the limit."""
    return gzip.compress(bytes(100_100_000))


def test_stalled_gzip_uploads_hold_only_what_they_sent(server, bomb):
    with ExitStack() as stack:
        for path in ("/v1/predict", "/v2/models/small/infer", "/hf/small", "/predictions/small"):
            stack.enter_context(send(server, path, "Content-Encoding: gzip", bomb, missing=200))
        eventually(lambda: held(server) == 4 * (len(bomb) - 200), seconds=10)
        assert server.predict(PHOTO, crops=1).status_code == 200
    eventually(lambda: held(server) == 0)


def test_a_bomb_is_refused_at_the_limit(server, bomb):
    reply = server.predict(bomb, {"content-encoding": "gzip"})
    assert reply.status_code == 413
    assert "once inflated, is over the limit of 100 MB" in reply.json()["detail"]
    assert held(server) == 0


@pytest.mark.parametrize("reads_at_last", [True, False])
def test_an_unread_reply_counts_until_it_is_read_or_its_caller_leaves(server, reads_at_last):
    name = "\1" * 4100  # six times as long in JSON, so the reply is more than the sockets' buffers take
    body = form(part(PHOTO), *[part(b"?", f'name=f; filename="{name}"')] * 255)
    with (
        send(server, "/v1/predict?crops=1", f"Content-Type: {FORM}", body) as connection,
        http.client.HTTPResponse(connection) as reply,
    ):
        reply.begin()
        assert held(server) == int(reply.headers["content-length"]) > 6_000_000
        if reads_at_last:
            assert [result["filename"] for result in json.load(reply)["results"]] == [None] + [name] * 255
    eventually(lambda: held(server) == 0)


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
@pytest.mark.parametrize("template", ['{"%s": 1}', '{"id": "%s"}', '{"inputs": [{"name": "%s"}]}'])
def test_a_huge_string_is_not_copied_for_each_fault(server, template):
    def megabytes(name):
        return int(re.search(rf"{name}:\s*(\d+)", (process / "status").read_text())[1]) / 1000

    process = Path(f"/proc/{server.process.pid}")
    (process / "clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    assert server.http.post("/v2/models/small/infer", content=template % ("🌼" + "x" * 40_000_000)).status_code == 400
    assert megabytes("VmHWM") - before < 4 * 40
