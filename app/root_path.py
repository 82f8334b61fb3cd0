"""Serving under a path prefix, whether or not the proxy in front strips it."""

from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send


def without_prefix(path: str, prefix: str) -> str:
    return path.removeprefix(prefix) if f"{path}/".startswith(f"{prefix}/") else path


def _first_segment(path: str) -> str:
    return "/".join(path.split("/", 2)[:2])


class RootPathMiddleware:
    """Makes each request's path include the prefix, as the ASGI specification requires."""

    def __init__(self, app: ASGIApp, prefix: str, routes: Iterable[str]) -> None:
        self._app, self._prefix = app, prefix
        self._first_segments = {_first_segment(route) for route in routes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_relative_location(message: Message) -> None:
            # Make redirects relative, since we do not know the proxy's scheme and host.
            if message.get("status") == 307:
                headers = MutableHeaders(scope=message)
                headers["location"] = urlsplit(headers["location"])._replace(scheme="", netloc="").geturl()
            await send(message)

        if scope["type"] == "http":
            scope["root_path"] = self._prefix
            if self._was_stripped(scope["path"]):
                scope["path"] = self._prefix + scope["path"]
                scope["raw_path"] = self._prefix.encode() + scope["raw_path"]
        await self._app(scope, receive, send_with_relative_location)

    def _was_stripped(self, path: str) -> bool:
        """Whether the proxy removed the prefix. With the prefix /v1, it did for /v1/predict, but not /v1/v1/predict."""
        rest = without_prefix(path, self._prefix)
        is_ours = _first_segment(path) in self._first_segments
        return rest == path or (is_ours and _first_segment(rest) not in self._first_segments)
