"""Middleware for request ids, the access log, CORS and refused uploads."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from fastapi import Request
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from alexserve.app.errors import error_response
from alexserve.app.monitoring.metrics import Metrics

log = logging.getLogger(__name__)

_ACCEPTABLE_ID: Final = re.compile(r"[\w.-]{1,64}", re.ASCII)
_MAX_DRAIN_SECONDS: Final = 10


def request_id_for(request: Request) -> str:
    offered = request.headers.get("x-request-id", "")
    return offered if _ACCEPTABLE_ID.fullmatch(offered) else random.randbytes(8).hex()


def with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    if not origins:
        return app
    exposed = ["Retry-After", "X-Request-ID", "Inference-Header-Content-Length", "X-Image-Width", "X-Image-Height"]
    return CORSMiddleware(app, origins, ["GET", "POST", "PUT"], allow_headers=["*"], expose_headers=exposed)


@dataclass
class AccessLogMiddleware:
    """Gives each request an id, logs it and counts it in the metrics. Headers, query and body are never logged."""

    app: ASGIApp
    metrics: Metrics
    patterns: Mapping[int, str]  # id(route) -> its full path pattern
    access_log: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request, start, status = Request(scope), time.perf_counter(), 0
        request_id = request_id_for(request)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["x-request-id"] = request_id
                record(time.perf_counter() - start)
            await send(message)

        def record(seconds: float) -> None:
            code = getattr(request.state, "error_code", None)
            # Label by route pattern. With raw paths, callers could create any number of series.
            self.metrics.request_ended(self.patterns.get(id(scope.get("route")), "other"), status, code, seconds)
            if self.access_log:
                outcome = f"{status} {code}" if code else status
                log.info("%s %s %.200r %s %.1f ms", request_id, request.method, scope["path"], outcome, 1000 * seconds)

        try:
            await self.app(scope, receive, send_with_id)
        except Exception as error:
            log.exception("%s failed", request_id)
            if not status:
                await (await error_response(request, error))(scope, receive, send_with_id)
        return None


@dataclass
class DrainUploadMiddleware:
    """After an early refusal, reads and discards the rest of the upload before closing the connection.

    Closing at once would reset it, and most clients, still sending, would report that instead of the refusal.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers = Headers(scope=scope)
        unread = headers.get("content-length", "0") != "0" or "transfer-encoding" in headers

        async def watched_receive() -> Message:
            nonlocal unread
            message = await receive()
            unread = message.get("more_body", False)
            return message

        async def draining_send(message: Message) -> None:
            if unread and message["type"] == "http.response.start":
                MutableHeaders(scope=message)["connection"] = "close"
            elif unread and not message.get("more_body"):
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(_MAX_DRAIN_SECONDS):
                        while unread:
                            await watched_receive()
                message = {"type": "http.response.body"}
            await send(message)

        return await self.app(scope, watched_receive, draining_send)
