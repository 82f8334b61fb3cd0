"""Limits on the number of connections, and timeouts for idle or slow ones."""

import asyncio
import math
import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from alexserve.app.limits.http_protocol import BoundedProtocol
from alexserve.app.protocols.error_shapes import error_body
from alexserve.app.root_path import without_prefix
from alexserve.app.settings import Settings
from alexserve.engine.results import Problem
from alexserve.ledger import Ledger

_MAX_HEAD_SECONDS: Final = 10
_SHUTDOWN_GRACE_SECONDS: Final = 1
_MAX_PIPELINED_BYTES: Final = 16_000_000
_SPARE_DESCRIPTORS: Final = 128


def _connections_allowed(wanted: int) -> int:
    """Raises the open file limit to fit `wanted` connections if it can. Returns how many connections fit."""
    if sys.platform == "win32":
        return min(wanted, 500)  # select() takes 512 sockets there
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + _SPARE_DESCRIPTORS
    if soft != resource.RLIM_INFINITY and soft < needed:
        with suppress(ValueError, OSError):  # macOS may refuse a value below its reported hard limit
            soft = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return min(wanted, max(soft - _SPARE_DESCRIPTORS, soft // 2))
    return wanted


class Connections:
    """All of a process's connections. uvicorn calls this object as its protocol factory."""

    def __init__(
        self,
        settings: Settings,
        on_refusal: Callable[[int, str], None] = lambda status, code: None,
        ledger: Ledger | None = None,
    ) -> None:
        ledger = ledger or Ledger()
        self.settings, self.on_refusal = settings, on_refusal
        self.head_seconds = min(_MAX_HEAD_SECONDS, settings.upload_timeout)
        self.limit = _connections_allowed(settings.max_connections)
        self.open: OrderedDict[Connection, None] = OrderedDict()  # least recently active first
        self.pipelined_bytes = ledger.pipelined_bytes
        self._count = ledger.connections
        self._counted: set[Connection] = set()

    def __call__(self, **arguments: Any) -> "Connection":
        return Connection(self, **arguments)

    def expect(self, connection: "Connection") -> None:
        """Counts a connection from the moment that it is accepted."""
        self._counted.add(connection)
        self._count.own = len(self._counted)

    def add(self, connection: "Connection") -> None:
        self.expect(connection)
        self.open[connection] = None
        self.trim()

    def remove(self, connection: "Connection") -> None:
        self.open.pop(connection, None)
        self._counted.discard(connection)
        self._count.own = len(self._counted)

    def trim(self) -> None:
        """Over the limit, a worker with more than its share drops the idlest of those that wait for their callers."""
        while self._count.total > self.limit and len(self.open) * len(self._count.parts) > self.limit:
            if not (idlest := next((each for each in self.open if each.waits_for_caller), None)):
                return
            idlest.drop(f"the server is at its limit of {self.limit} connections: try again shortly")


class Connection(BoundedProtocol):
    _close_at = math.inf  # the idle deadline; infinite while a request is being answered
    _unsent_bytes = 0
    _last_sent_at = 0.0

    def __init__(self, connections: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._all = connections

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_at = self.loop.time() + self._all.head_seconds
        self._check_later()
        self._all.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self._timer.cancel()
        self._all.remove(self)
        self.hold(b"")

    def data_received(self, data: bytes) -> None:
        if not self.refused:
            self._all.open.move_to_end(self)
            if not self.is_answering:
                self._close_at = min(self._close_at, self.loop.time() + self._all.head_seconds)
            super().data_received(data)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._close_at = math.inf

    def resume_writing(self) -> None:
        super().resume_writing()
        self._last_sent_at = self.loop.time()

    def hold(self, data: bytes) -> None:
        pipelined = self._all.pipelined_bytes
        pipelined.own -= len(self.flow.unparsed)
        if data and not self.in_request and pipelined.total + len(data) > _MAX_PIPELINED_BYTES:
            # HTTP lets a server close after any reply. The caller then sends the rest again.
            self.cycle.keep_alive, data = False, data[:1]  # one byte is enough to stop the reading
        pipelined.own += len(data)
        super().hold(data)

    @property
    def waits_for_caller(self) -> bool:
        return self.refused or self.in_request or not self.is_answering or self.flow.write_paused

    def refuse(self, status: int, problem: Problem) -> None:
        """Keeps the connection open for a while, because a caller that is still sending would miss the reply."""
        has_reply = self.is_answering and self.cycle.response_started
        super().refuse(status, problem)
        self._close_at = self.loop.time() + self._all.head_seconds
        if not has_reply:
            self.transport.write(self._reply(status, problem))
            self._all.on_refusal(status, problem.code)
        self.transport.write_eof()

    def drop(self, reason: str) -> None:
        """Close at once, with a 503 unless the connection is between requests."""
        if (self.cycle is None or self.in_request or self.is_answering) and self._can_reply:
            self.refuse(503, Problem(code="overloaded", detail=reason))
        self.transport.close()
        self.refused = True
        self._all.remove(self)
        self.loop.call_later(0.001, self.transport.abort)  # uvloop only writes at the end of this loop iteration

    def shutdown(self) -> None:
        """uvicorn would close an idle connection at once. Wait briefly instead, as a request may be on its way."""
        self.retire(within=0)
        if self.is_answering and not self.refused:
            super().shutdown()
        elif self.refused or not self.in_request:
            self._close_at = min(self._close_at, self.loop.time() + _SHUTDOWN_GRACE_SECONDS)
            self._timer.cancel()
            self._check_later()

    @property
    def _can_reply(self) -> bool:
        return not self.refused and not self.transport.is_closing()

    def _check_later(self) -> None:
        self._timer = self.loop.call_later(min(1, self._all.head_seconds / 4) + 0.01, self._check)

    def _check(self) -> None:
        """Enforces the timeouts. One periodic timer per connection is cheaper than a timer per request."""
        self._check_later()
        now, unsent = self.loop.time(), self.transport.get_write_buffer_size()
        if unsent != self._unsent_bytes:
            self._unsent_bytes, self._last_sent_at = unsent, now
        if unsent:
            if now > self._last_sent_at + self._all.settings.upload_timeout:
                self.transport.abort()
        elif now > self._close_at:
            if self.in_request and self._can_reply:
                detail = f"the headers took longer than the limit of {self._all.head_seconds:g} seconds"
                self.refuse(408, Problem(code="upload_timeout", detail=detail))
            self.transport.close()

    def _reply(self, status: int, problem: Problem) -> bytes:
        path = getattr(self, "url", b"").partition(b"?")[0].decode("latin-1")
        content = error_body(without_prefix(path, self._all.settings.root_path), status, problem)
        body = content.model_dump_json().encode()
        retry = b"retry-after: 1\r\n" if status == 503 else b""
        headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n" % len(body)
        return STATUS_LINE[status] + headers + retry + b"\r\n" + body
