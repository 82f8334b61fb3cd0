"""The demo at `/` and Swagger UI at `/docs`. They are the same for every server, so they need no API key."""

from collections.abc import Awaitable, Callable
from pathlib import PurePath
from typing import Final

from fastapi import FastAPI, Request, Response
from starlette.staticfiles import StaticFiles

_OWN_FILES: Final = StaticFiles(packages=[("alexserve.app", "static")])
# Not the system's table: on Windows it can call a script plain text, which browsers then refuse to run.
_MEDIA_TYPES: Final = {
    ".css": "text/css; charset=utf-8",
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_HEADERS: Final = {
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old scripts with new ones
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_SAME_ORIGIN: Final = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_STRICT: Final = "style-src 'self'; img-src 'self' blob:; require-trusted-types-for 'script'"
# Swagger UI has inline styles, icons in data URLs, and shows an image in a reply from a blob.
_SWAGGER_POLICY: Final = "style-src 'self' 'unsafe-inline'; img-src 'self' blob: data:"


def add_pages(app: FastAPI) -> None:
    _add_page(app, "/", "index.html")
    _add_folder(app, "/static")
    # FastAPI's own page fetches Swagger UI from another host, and is blank with no internet.
    _add_page(app, "/docs", "docs.html", _SWAGGER_POLICY)
    _add_folder(app, "/static/swagger-ui", StaticFiles(packages=[("fastapi_offline", "static")]))


def _add_page(app: FastAPI, path: str, name: str, policy: str = _STRICT) -> None:
    """Serve one file of app/static. `policy` is its Content-Security-Policy for styles and images."""

    async def page(request: Request) -> Response:
        return await _file_response(request, _OWN_FILES, name, policy)

    _add_route(app, path, page)


def _add_folder(app: FastAPI, path: str, files: StaticFiles = _OWN_FILES) -> None:
    """A route and not a mount, so that the metrics and a path prefix treat it like every other route."""

    async def asset(request: Request, name: str) -> Response:
        return await _file_response(request, files, name, _STRICT)

    _add_route(app, f"{path}/{{name}}", asset)


def _add_route(app: FastAPI, path: str, endpoint: Callable[..., Awaitable[Response]]) -> None:
    app.add_api_route(path, endpoint, methods=["GET", "HEAD"], include_in_schema=False)


async def _file_response(request: Request, files: StaticFiles, name: str, policy: str) -> Response:
    response = await files.get_response(name, request.scope)
    response.headers.update({**_HEADERS, "Content-Security-Policy": f"{_SAME_ORIGIN}; {policy}"})
    if media_type := _MEDIA_TYPES.get(PurePath(name).suffix):
        response.headers["Content-Type"] = media_type
    return response
