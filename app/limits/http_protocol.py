"""uvicorn's httptools protocol, extended to limit URLs and headers, and to ignore `Upgrade`.

uvicorn's other parser, h11, does both already, but takes 0.3 ms more CPU time per request.
"""

import asyncio
import time
from typing import Final, NoReturn

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from alexserve.engine.results import Problem

MAX_URL_BYTES: Final = 16_384
MAX_HEADER_BYTES: Final = 65_536
MAX_HEADERS: Final = 256

_BLANK_LINE: Final = b"\r\n\r\n"
_PIECE_BYTES: Final = 4096
_TIME_SLICE_SECONDS: Final = 0.0005


class _Flow(FlowControl):
    unparsed = b""

    def resume_reading(self) -> None:
        if not self.unparsed:
            super().resume_reading()


class BoundedProtocol(HttpToolsProtocol):
    """Feeds the parser pieces that never span two requests, so that pipelined requests wait as unparsed bytes."""

    flow: _Flow
    refused = False
    in_request = False
    _in_body = False
    _declared_bytes = 0  # how much of the Content-Length is still to come
    _header_bytes = 0  # counted since the last body byte, so it includes chunk extensions and trailers

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport)

    @property
    def is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def refuse(self, status: int, problem: Problem) -> None:
        """End the request under way, and discard all further input. A subclass sends the reply."""
        self.refused = True
        self.hold(b"")
        self.flow.resume_reading()
        if self.is_answering:
            self.cycle.disconnected = True
            self.cycle.message_event.set()

    def hold(self, data: bytes) -> None:
        """Keep `data` to parse later, and pause reading until then."""
        self.flow.unparsed = data
        if data:
            self.flow.pause_reading()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        start, slice_ends = 0, time.perf_counter() + _TIME_SLICE_SECONDS
        while start < len(data) and not self.refused:
            if self.is_answering and not self.in_request:
                return self.hold(data[start:])
            if self._in_body and not self._declared_bytes and start and time.perf_counter() > slice_ends:
                self.loop.call_soon(self._parse_held)  # yield, so that a body in tiny chunks cannot hog the loop
                return self.hold(data[start:])
            end = self._end_of_piece(data, start)
            self._parse(memoryview(data)[start:end])
            start = end
        return None

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._parse_held()

    def _parse_held(self) -> None:
        if (data := self.flow.unparsed) and not self.transport.is_closing():
            self.hold(b"")
            self.data_received(data)
            self.flow.resume_reading()

    def _end_of_piece(self, data: bytes, start: int) -> int:
        """Where to split the input. Both the headers and a chunked body end with a blank line."""
        if self._in_body and self._declared_bytes:
            return start + self._declared_bytes
        if start < len(_BLANK_LINE) and data[start] in _BLANK_LINE:  # the blank line may span two reads
            return start + 1
        found = data.find(_BLANK_LINE, start, start + _PIECE_BYTES + len(_BLANK_LINE))
        return found + len(_BLANK_LINE) if found >= 0 else start + _PIECE_BYTES

    def _parse(self, piece: bytes | memoryview) -> None:
        if not (self._in_body and self._declared_bytes):
            self._header_bytes += len(piece)
        if self._header_bytes > MAX_HEADER_BYTES:
            what = "trailers or chunk extensions" if self._in_body else "headers"
            detail = f"the {what} are over the limit of {MAX_HEADER_BYTES:,} bytes"
            return self.refuse(431, Problem(code="headers_too_large", detail=detail))
        try:
            self.parser.feed_data(piece)
        except HttpParserUpgrade:
            self._parse_without_upgrade()
        except HttpParserError as error:
            if not self.refused:
                detail = f"the request is not valid HTTP/1.1: {error.__context__ or error}"
                self.refuse(400, Problem(code="invalid_request", detail=detail[:200]))
        return None

    def _parse_without_upgrade(self) -> None:
        """Reparses the headers without `Upgrade`. With it, httptools treats the body as another protocol's data."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            return self.refuse(400, Problem(code="invalid_request", detail="this server is not a proxy"))
        headers = b"".join(b"%s:%s\r\n" % header for header in self.headers if header[0] != b"upgrade")
        self.parser, self._header_bytes = HttpRequestParser(self), 0
        return self._parse(b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, version, headers))

    def _stop_parser(self, status: int, code: str, detail: str) -> NoReturn:
        self.refuse(status, Problem(code=code, detail=detail))
        raise HttpParserError(detail)

    # The parser's callbacks

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.in_request, self._declared_bytes = True, 0

    def on_url(self, url: bytes) -> None:
        super().on_url(url)
        if len(self.url) > MAX_URL_BYTES:
            self._stop_parser(414, "url_too_long", f"the URL is over the limit of {MAX_URL_BYTES:,} bytes")

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_body:  # ignore trailers, so that they cannot act as headers
            return
        super().on_header(name, value)
        if self.headers[-1][0] == b"content-length":
            self._declared_bytes = int(value)
        if len(self.headers) > MAX_HEADERS:
            self._stop_parser(431, "headers_too_large", f"the request is over the limit of {MAX_HEADERS} headers")

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._in_body, self._header_bytes = True, 0

    def on_body(self, body: bytes) -> None:
        if len(body) == self._declared_bytes and not self.cycle.body:
            self.cycle.body = b""  # type: ignore[assignment]  # unlike a bytearray, it takes the last piece uncopied
        super().on_body(body)
        self._declared_bytes, self._header_bytes = max(0, self._declared_bytes - len(body)), 0

    def on_message_complete(self) -> None:
        if self._in_body:
            super().on_message_complete()
            self.in_request, self._in_body, self._header_bytes = False, False, 0
