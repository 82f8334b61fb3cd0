"""Letting request bodies in: within a size limit, a time limit, and a memory budget that all requests share."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Final

from fastapi import Request

from alexserve.app.errors import CallerLeft, Overloaded, UploadStalled
from alexserve.app.settings import Settings
from alexserve.model.errors import TooLarge

_SLOWEST_BYTES_PER_SECOND: Final = 4000


class Admission:
    """Only the event loop touches it, so it needs no lock."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.held_bytes = 0

    @contextmanager
    def place(self) -> Iterator["Place"]:
        place = Place(self)
        try:
            yield place
        finally:
            self.held_bytes -= place.held_bytes


class Place:
    """One request's share of the budget."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._settings = admission.settings
        self.held_bytes = 0

    def hold(self, size: int) -> None:
        self._require_room(size)
        self.held_bytes += size
        self._admission.held_bytes += size

    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """The body's chunks. They count as they arrive, so that a mere promise of bytes takes nobody's place."""
        declared = int(request.headers.get("content-length", 0))
        self.require_within_limit(declared)
        self._require_room(declared)
        now, patience = asyncio.get_running_loop().time, self._settings.upload_timeout
        deadline, received, more = now() + patience, 0, True
        while more:
            try:
                async with asyncio.timeout_at(deadline):
                    message = await request.receive()
            except TimeoutError:
                raise UploadStalled(f"the upload stalled for {patience:g} seconds") from None
            if message["type"] == "http.disconnect":
                raise CallerLeft("the caller left during the upload")
            chunk, more = message.get("body", b""), message.get("more_body", False)
            received += len(chunk)
            self.require_within_limit(received)
            self.hold(len(chunk))
            # Each chunk earns time by its size, so a trickle cannot keep a place for ever.
            deadline = min(now() + patience, deadline + len(chunk) / _SLOWEST_BYTES_PER_SECOND)
            yield chunk

    def require_within_limit(self, size: int) -> None:
        if size > self._settings.max_request_mb * 1e6:
            raise TooLarge(f"the request is over the limit of {self._settings.max_request_mb:g} MB")

    def _require_room(self, size: int) -> None:
        alone = self._admission.held_bytes == self.held_bytes  # then no retry could fare better
        if not alone and self._admission.held_bytes + size > self._settings.max_queued_mb * 1e6:
            raise Overloaded("the server's queue is full: try again shortly")
