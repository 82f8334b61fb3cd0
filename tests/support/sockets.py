"""HTTP by hand, for what no client library would send."""

import json
import socket
from http.client import parse_headers
from typing import NamedTuple

import httpx


class Reply(NamedTuple):
    status: int
    headers: object
    body: bytes

    def json(self):
        return json.loads(self.body)


class Caller:
    def __init__(self, server, first_bytes=b"", receive_buffer=None):
        self.socket = socket.socket()
        if receive_buffer:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.settimeout(30)
        self.file = self.socket.makefile("rb")
        self.send = self.socket.sendall
        try:
            self.socket.connect(("127.0.0.1", httpx.URL(server.url).port))
            self.send(first_bytes)
        except OSError:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def reply(self):
        status = int(self.file.readline().split()[1])
        headers = parse_headers(self.file)
        return Reply(status, headers, self.file.read(int(headers.get("content-length", 0))))

    def is_closed(self):
        return self.file.read(1) == b""


def head(target="GET /healthz", *headers):
    return "\r\n".join([f"{target} HTTP/1.1", "Host: x", *headers, "", ""]).encode()


def in_chunks(body, size):
    chunks = [body[start : start + size] for start in range(0, len(body), size)]
    return b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])
