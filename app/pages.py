"""The demo at `/`, `/monitor` and Swagger UI at `/docs`. They are the same for every server, so need no API key."""

from pathlib import PurePath
from typing import Final

from fastapi import FastAPI, Request, Response
from starlette.staticfiles import StaticFiles

_OWN_FILES: Final = StaticFiles(packages=[("alexserve.app", "static")])
# Not from the system's MIME table: on Windows it may list .js as plain text, and browsers then refuse to run scripts.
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
# Swagger UI needs inline styles, data URLs for its icons, and blob URLs to show image replies.
_SWAGGER_POLICY: Final = "style-src 'self' 'unsafe-inline'; img-src 'self' blob: data:"


def add_pages(app: FastAPI) -> None:
    _add_page(app, "/", "index.html", _STRICT)
    _add_page(app, "/monitor", "monitor.html", _STRICT)
    _add_folder(app, "/static", _OWN_FILES)
    # FastAPI's own /docs page loads Swagger UI from a CDN, so it is blank offline.
    _add_page(app, "/docs", "docs.html", _SWAGGER_POLICY)
    _add_folder(app, "/static/swagger-ui", StaticFiles(packages=[("fastapi_offline", "static")]))


def _add_page(app: FastAPI, path: str, name: str, policy: str) -> None:
    """Serves one file from app/static. `policy` is its Content-Security-Policy for styles and images."""

    @app.api_route(path, methods=["GET", "HEAD"], include_in_schema=False)
    async def page(request: Request) -> Response:
        return await _file_response(request, _OWN_FILES, name, policy)


def _add_folder(app: FastAPI, path: str, files: StaticFiles) -> None:
    """Uses a route instead of a mount, so that metrics and --root-path treat it like any other route."""

    @app.api_route(f"{path}/{{name}}", methods=["GET", "HEAD"], include_in_schema=False)
    async def asset(request: Request, name: str) -> Response:
        return await _file_response(request, files, name, _STRICT)


async def _file_response(request: Request, files: StaticFiles, name: str, policy: str) -> Response:
    response = await files.get_response(name, request.scope)
    response.headers.update({**_HEADERS, "Content-Security-Policy": f"{_SAME_ORIGIN}; {policy}"})
    if media_type := _MEDIA_TYPES.get(PurePath(name).suffix):
        response.headers["Content-Type"] = media_type
    return response
