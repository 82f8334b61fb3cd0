"""Enforces our limits inside Ray's proxy, which would otherwise buffer any amount of uploaded data."""

import os
from dataclasses import dataclass
from typing import Final

import uvicorn.protocols.http.auto
from fastapi import Request
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from alexserve.app.errors import Overloaded, error_response
from alexserve.app.limits.admission import Admission, Reservation
from alexserve.app.limits.connections import Connections
from alexserve.app.middleware import DrainUploadMiddleware, request_id_for, with_cors
from alexserve.app.ray.environment import THROUGH_THE_PROXY
from alexserve.app.root_path import without_prefix
from alexserve.app.settings import ClusterSettings, Settings
from alexserve.errors import AlexserveError

_SETTINGS_VARIABLE: Final = "ALEXSERVE_PROXY_SETTINGS"
_BYTES_PER_REQUEST: Final = 64_000  # so that even empty requests cannot queue without limit
# Ray acts on these headers, so callers could use them to change its routing and timeouts, or to write to its log.
_HEADERS_FOR_RAY: Final = (b"x-request-", b"x-serve-", b"x-session-id", b"serve-")


def proxy_environment(settings: ClusterSettings) -> dict[str, str]:
    """The variables that make each proxy call `middlewares`. They omit the API key, as Ray's dashboard shows them."""
    scaled = settings.model_copy(update={"max_queued_mb": settings.max_queued_mb * settings.replica_limit})
    limits = scaled.model_dump_json(include=set(Settings.model_fields) - {"api_key"})
    callback = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.middlewares"}
    return {**THROUGH_THE_PROXY, **callback, _SETTINGS_VARIABLE: limits}


def middlewares() -> list[Middleware]:
    settings = Settings.model_validate_json(os.environ[_SETTINGS_VARIABLE])
    # Ray has no option for uvicorn's protocol, but starts uvicorn with the default one just after this call.
    uvicorn.protocols.http.auto.AutoHTTPProtocol = Connections(settings)  # type: ignore[assignment]
    return [Middleware(ProxyGuard, Admission(settings))]


@dataclass
class ProxyGuard:
    app: ASGIApp
    admission: Admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        request_id = request_id_for(Request(scope))
        kept = [each for each in scope["headers"] if not each[0].replace(b"_", b"-").startswith(_HEADERS_FOR_RAY)]
        scope["headers"] = [*kept, (b"x-request-id", request_id.encode())]
        request = Request(scope, receive)
        with self.admission.reserve() as reservation:
            relay = _Relay(request, reservation, send, request_id)
            try:
                reservation.hold(_BYTES_PER_REQUEST)
            except Overloaded as error:
                relay.refusal = error
            else:
                await self.app(scope, relay.receive, relay.send)
        if not relay.answered:
            scope["path"] = without_prefix(scope["path"], self.admission.settings.root_path)  # picks the error format
            refusal = await error_response(request, relay.refusal or Overloaded("a replica was lost: try again"))
            reply = DrainUploadMiddleware(with_cors(refusal, self.admission.settings.cors_origin))
            await reply(scope, receive, relay.send)
        return None


class _Relay:
    """Relays one request's ASGI messages between the caller and Ray."""

    def __init__(self, request: Request, reservation: Reservation, send: Send, request_id: str) -> None:
        self._request, self._send, self._request_id = request, send, request_id
        self._chunks = reservation.read(request)
        self._uploading = True
        self.answered = False
        self.refusal: AlexserveError | None = None

    async def receive(self) -> Message:
        if self.answered or not self._uploading:
            return {**await self._request.receive(), "body": b""}  # discard the rest of a refused upload
        try:
            chunk = await anext(self._chunks, None)
        except AlexserveError as error:
            self.refusal = error
            return {"type": "http.disconnect"}  # Ray then drops the request, and sends nothing
        self._uploading = chunk is not None
        return {"type": "http.request", "body": chunk or b"", "more_body": self._uploading}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.answered = True
            MutableHeaders(scope=message)["x-request-id"] = self._request_id  # Ray and the replica both add it
        await self._send(message)
