"""gzip and deflate, for request and response bodies."""

import asyncio
import re
import zlib
from collections.abc import AsyncIterator
from typing import Final

from fastapi import Request

from alexserve.app.limits.admission import Reservation, read_all
from alexserve.errors import InvalidRequest

_WINDOW_BITS: Final = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_PIECE_BYTES: Final = 256 * 1024
_DECLINED: Final = re.compile(r"q=0(\.0*)?")


def read_inflated(request: Request, reservation: Reservation) -> AsyncIterator[bytes]:
    """Yields the decompressed body in chunks. Each chunk counts against the size limit and the memory budget."""
    encoding = request.headers.get("content-encoding", "").lower().replace("x-gzip", "gzip")
    if encoding in ("", "identity"):
        return reservation.read(request)
    if encoding not in _WINDOW_BITS:
        raise InvalidRequest(f"Content-Encoding must be gzip or deflate, not {encoding!r}")
    return _inflated(reservation.read(request), encoding, reservation)


def accepted_encoding(request: Request) -> str | None:
    for offer in request.headers.get("accept-encoding", "").lower().replace(" ", "").split(","):
        encoding, _, weight = offer.partition(";")
        if encoding in _WINDOW_BITS and not _DECLINED.fullmatch(weight):
            return encoding
    return None


def compressed(body: bytes, encoding: str) -> bytes:
    return zlib.compress(body, zlib.Z_BEST_SPEED, _WINDOW_BITS[encoding])


async def _inflated(chunks: AsyncIterator[bytes], encoding: str, reservation: Reservation) -> AsyncIterator[bytes]:
    # Wait for the whole body before inflating, so that a stalled upload holds no more memory than it has sent.
    body, size = await read_all(chunks), 0
    inflater = zlib.decompressobj(_window_bits(encoding, body))
    try:
        for start in range(0, len(body), _PIECE_BYTES):
            rest = body[start : start + _PIECE_BYTES]
            while piece := inflater.decompress(rest, _PIECE_BYTES):
                size += len(piece)
                reservation.require_within_limit(size, "the request, once inflated,")
                reservation.hold(len(piece))
                yield piece
                if rest := inflater.unconsumed_tail:
                    await asyncio.sleep(0)  # a small input can take long to inflate, so let other requests run
            if inflater.unused_data:
                raise InvalidRequest(f"there are more bytes after the end of the {encoding} body")
            await asyncio.sleep(0)
    except zlib.error as error:
        raise InvalidRequest(f"the body is not {encoding}, as Content-Encoding says: {error}") from None
    if not inflater.eof:
        raise InvalidRequest(f"the {encoding} body is cut short")
    reservation.release(len(body))


def _window_bits(encoding: str, body: bytes) -> int:
    """HTTP's deflate should have a zlib header (RFC 1950), but .NET's DeflateStream and others leave it out."""
    has_header = int.from_bytes(body[:2]) % 31 == 0 and int.from_bytes(body[:1]) % 16 == zlib.DEFLATED
    return -zlib.MAX_WBITS if encoding == "deflate" and not has_header else _WINDOW_BITS[encoding]
