"""Upgrades, pipelining, limits on headers, and callers who keep the server waiting."""

import resource
import select
import shutil
import subprocess
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support.images import photo
from tests.support.processes import ALEXSERVE, eventually, serving
from tests.support.sockets import Caller, head, in_chunks

PHOTO = photo()
PREDICT = "POST /v1/predict?crops=1"
LENGTH, CHUNKED = f"Content-Length: {len(PHOTO)}", "Transfer-Encoding: chunked"
H2C = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
WEBSOCKET = ("Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13")


@pytest.fixture(scope="module")
def server():
    with serving(
        "--no-access-log", command=["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *ALEXSERVE, "serve"]
    ) as it:
        yield it
        assert "Traceback" not in it.log


@pytest.fixture(scope="module")
def impatient():
    with serving("--upload-timeout=0.5", "--no-access-log", env={"ALEXSERVE_API_KEY": "key"}) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def expected(server):
    return server.predict(PHOTO, crops=1).json()


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def is_connected(server, caller):
    port = caller.socket.getsockname()[1]
    return any(each.raddr and each.raddr.port == port for each in psutil.Process(server.process.pid).net_connections())


@pytest.mark.parametrize("upgrade", [H2C, WEBSOCKET])
@pytest.mark.parametrize(
    ("framing", "body"), [(LENGTH, PHOTO), (CHUNKED, in_chunks(PHOTO, 999))], ids=["length", "chunks"]
)
def test_an_upgrade_is_ignored(server, expected, upgrade, framing, body):
    with Caller(server, 2 * (head(PREDICT, *upgrade, framing) + body) + head("GET /healthz", *upgrade)) as caller:
        assert caller.reply().json() == caller.reply().json() == expected
        assert caller.reply().status == 200
        caller.send(head(PREDICT, *upgrade, framing, "Expect: 100-continue"))
        assert caller.reply().status == 100
        caller.send(body)
        assert caller.reply().json() == expected


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_may_ask_for_http2(server):
    command = ["curl", "--http2", "--noproxy", "*", "-sS", "--data-binary", "@-", f"{server.url}/v1/predict"]
    assert subprocess.run(command, input=PHOTO, capture_output=True, check=True).stdout == server.predict(PHOTO).content


def test_requests_may_be_split_anywhere(server):
    unreadable = head(PREDICT, *H2C, CHUNKED) + in_chunks(b"\r\n\r\n?", 5)
    stream = unreadable + b"\r\n" + head(PREDICT, "Content-Length: 1") + b"?" + head()
    with Caller(server) as caller:
        for cut in range(1, len(stream)):
            caller.send(stream[:cut])
            time.sleep(0.001)
            caller.send(stream[cut:])
            assert [caller.reply().json().get("code") for _ in range(3)] == ["unreadable_image"] * 2 + [None]


def test_a_body_may_come_a_byte_at_a_time(server, expected):
    with Caller(server, head(PREDICT, CHUNKED) + in_chunks(PHOTO, 1) + head()) as caller:
        assert caller.reply().json() == expected
        assert caller.reply().status == 200


def test_pipelined_requests_are_answered_in_order(server):
    with Caller(server, b"".join(head("GET /healthz", f"X-Request-ID: {n}") for n in range(300))) as caller:
        assert [int(caller.reply().headers["x-request-id"]) for _ in range(300)] == list(range(300))


@pytest.mark.parametrize(
    ("request_bytes", "status", "cause"),
    [
        (head("GET /v1/models?" + "a" * 16_384), 414, "URL is over the limit of 16,384 bytes"),
        (b"GET /" + b"a" * 20_000_000, 414, "16,384 bytes"),
        (head("GET /", "Cookie: " + "a" * 65_536), 431, "headers are over the limit of 65,536 bytes"),
        (head("GET /", *["Cookie: " + "a" * 1_000_000] * 20), 431, "65,536 bytes"),
        (head("GET /", *["a:b"] * 256), 431, "limit of 256 headers"),
        (b"\r\n" * 40_000, 431, "65,536 bytes"),
        (head("GET /", "Content-Length: 1", CHUNKED), 400, "not valid HTTP"),
        (b"\x16\x03\x01\x02\x00", 400, "not valid HTTP"),
        (head("CONNECT x:1"), 400, "not a proxy"),
    ],
    ids=lambda value: None if isinstance(value, int | str) else "",
)
def test_a_bad_head_is_refused_before_the_key(impatient, request_bytes, status, cause):
    before = impatient.metric("alexserve_requests_total", status=str(status))
    with Caller(impatient, request_bytes) as caller:
        reply = caller.reply()
        assert caller.is_closed()
    assert reply.status == status
    assert cause in reply.json()["detail"]
    assert impatient.metric("alexserve_requests_total", status=str(status)) == before + 1


def test_a_head_at_the_limits_is_answered(server):
    target, headers = "GET /healthz?" + "a" * (16_384 - 9), ["a:b"] * 254
    padding = "a" * (65_536 - len(head(target, *headers, "b:")))
    with Caller(server, 2 * head(target, *headers, f"b:{padding}")) as caller:
        assert caller.reply().status == caller.reply().status == 200


def test_a_refusal_has_its_protocols_shape(server):
    reply = server.http.get("/v2/health/live", headers={"cookie": "a" * 70_000})
    assert reply.json() == {"error": "the headers are over the limit of 65,536 bytes"}


@pytest.mark.parametrize(
    "tail", [b"1;" + b"a" * 99_000, b"0\r\na:" + b"a" * 99_000, b"0\r\n" + b"a:b\r\n" * 20_000], ids=len
)
def test_chunk_extensions_and_trailers_have_the_limit_too(server, tail):
    with Caller(server, head(PREDICT, CHUNKED) + b"1\r\n?\r\n" + tail) as caller:
        reply = caller.reply()
        assert (reply.status, reply.json()["code"]) == (431, "headers_too_large")
        assert server.metric("alexserve_queued_bytes") == 0


def test_a_trailer_is_no_header(impatient):
    with Caller(impatient, head(PREDICT, CHUNKED) + b"0\r\nAuthorization: Bearer key\r\n\r\n") as caller:
        assert caller.reply().status == 401


def test_silent_and_trickling_callers_are_closed(impatient):
    with Caller(impatient) as silent, Caller(impatient, head()) as trickling:
        assert trickling.reply().status == 200
        trickling.send(b"GET /healthz HTTP/1.1\r\nCookie: ")
        eventually(lambda: select.select([trickling.socket], [], [], 0.05)[0] or trickling.send(b"a"), seconds=10)
        reply = trickling.reply()
        assert reply.status == 408
        assert "limit of 0.5 seconds" in reply.json()["detail"]
        assert silent.is_closed()


@pytest.mark.parametrize("last", ["keep-alive", "close"])
def test_a_caller_who_does_not_read_is_closed(impatient, last):
    size = len(impatient.http.get("/openapi.json").content)
    with ExitStack() as stack:
        # Some of these leave the server with a reply half written, and some with one that it has finished with.
        streams = [n * head("GET /openapi.json") + head("GET /", f"Connection: {last}") for n in range(600_000 // size)]
        callers = [stack.enter_context(Caller(impatient, stream, receive_buffer=4096)) for stream in streams]
        assert impatient.http.get("/healthz").status_code == 200
        for caller in callers if last == "close" else callers[-1:]:
            eventually(lambda caller=caller: not is_connected(impatient, caller), seconds=10)


def test_a_slow_reader_gets_everything(impatient):
    whole = impatient.http.get("/openapi.json").content
    count = 2_000_000 // len(whole)
    with Caller(impatient, count * head("GET /openapi.json"), receive_buffer=16_384) as caller:
        for _ in range(count):
            time.sleep(1.5 / count)
            assert caller.reply().body == whole


@pytest.mark.usefixtures("many_descriptors")
@pytest.mark.parametrize("first_bytes", [b"", b"GET /", head(PREDICT, LENGTH) + b"?"], ids=["idle", "head", "upload"])
def test_a_crowd_of_idle_connections_makes_way(server, expected, first_bytes):
    with ExitStack() as stack:
        crowd = [stack.enter_context(Caller(server, first_bytes)) for _ in range(1100)]
        with Caller(server, head(PREDICT, LENGTH) + PHOTO) as caller:
            assert caller.reply().json() == expected
        reply = crowd[0].reply()
        assert (reply.status, reply.headers["retry-after"]) == (503, "1")
        assert "limit of 896 connections" in reply.json()["detail"]


def test_pipelining_holds_little_memory(server):
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    with ExitStack() as stack:
        for _ in range(200):
            caller = stack.enter_context(Caller(server, receive_buffer=4096))
            caller.socket.setblocking(False)
            with suppress(BlockingIOError, ConnectionError):
                caller.send(head("GET /static/sample.jpg") * 25_000)
        assert server.http.get("/healthz").status_code == 200
        assert process.memory_info().rss - before < 60e6
