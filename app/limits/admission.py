"""The memory budget that all uploads and replies share, and the limits on an upload's size and time."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from io import SEEK_END, BytesIO
from typing import Final

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from alexserve.app.errors import CallerLeft, Overloaded, UploadStalled
from alexserve.app.settings import Settings
from alexserve.errors import TooLarge
from alexserve.ledger import Tally

_MIN_BYTES_PER_SECOND: Final = 4000
_REPLY_PIECE_BYTES: Final = 64 * 1024


class Admission:
    """The budget's running total, over all workers."""

    def __init__(self, settings: Settings, held_bytes: Tally | None = None) -> None:
        self.settings = settings
        self.held_bytes = held_bytes or Tally()

    @contextmanager
    def reserve(self) -> Iterator["Reservation"]:
        reservation = Reservation(self)
        try:
            yield reservation
        finally:
            reservation.release(reservation.held_bytes)


class Reservation:
    """One request's share of the budget."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._settings = admission.settings
        self.held_bytes = 0

    def hold(self, size: int) -> None:
        self._require_room(size)
        self.count(size)

    def count(self, size: int) -> None:
        """Like `hold`, but never refuses. For memory that is already allocated."""
        self.held_bytes += size
        self._admission.held_bytes.add(size)

    def release(self, size: int) -> None:
        self.count(-size)

    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """Yields the body's chunks. Each is charged as it arrives, so Content-Length alone reserves nothing."""
        declared = int(request.headers.get("content-length", 0))
        self.require_within_limit(declared)
        self._require_room(declared)
        now, timeout = asyncio.get_running_loop().time, self._settings.upload_timeout
        deadline, received, more = now() + timeout, 0, True
        while more:
            try:
                async with asyncio.timeout_at(deadline):
                    message = await request.receive()
            except TimeoutError:
                pace = f"{_MIN_BYTES_PER_SECOND} bytes a second"
                raise UploadStalled(f"the upload stalled for {timeout:g} seconds, or fell behind {pace}") from None
            if message["type"] == "http.disconnect":
                raise CallerLeft("the caller left during the upload")
            chunk, more = message.get("body", b""), message.get("more_body", False)
            received += len(chunk)
            self.require_within_limit(received)
            self.hold(len(chunk))
            # Each chunk extends the deadline in proportion to its size, so a trickle eventually times out.
            deadline = min(now() + timeout, deadline + len(chunk) / _MIN_BYTES_PER_SECOND)
            yield chunk

    def require_within_limit(self, size: int, subject: str = "the request") -> None:
        if size > self._settings.max_request_mb * 1e6:
            raise TooLarge(f"{subject} is over the limit of {self._settings.max_request_mb:g} MB")

    def _require_room(self, size: int) -> None:
        total = self._admission.held_bytes.total
        alone = total == self.held_bytes  # never refuse the only request: a retry cannot help
        if not alone and total + size > self._settings.max_queued_mb * 1e6:
            limit = f"{self._settings.max_queued_mb:g} MB"
            raise Overloaded(f"the server's queue is full, at its limit of {limit}: try again shortly")


class CountedResponse(Response):
    """Counts against the budget until it has been written, however slowly the caller reads."""

    def __init__(
        self,
        admission: Admission,
        body: bytes,
        media_type: str = "application/json",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(body, 200, headers, media_type)
        self._admission = admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._admission.reserve() as reservation:
            reservation.count(len(self.body))
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            # `send` buffers all that it is given, and only waits for the caller on the next call. So send small pieces.
            for start in range(0, len(self.body), _REPLY_PIECE_BYTES):
                end = start + _REPLY_PIECE_BYTES
                more = end < len(self.body)
                await send({"type": "http.response.body", "body": self.body[start:end], "more_body": more})


async def read_all(chunks: AsyncIterator[bytes]) -> bytes:
    buffer = BytesIO(await anext(chunks, b""))  # it shares these bytes, so a body of one chunk is never copied
    buffer.seek(0, SEEK_END)
    async for chunk in chunks:
        buffer.write(chunk)
    return buffer.getvalue()
