"""The page at `/`. It is the same for every server, and learns of the models from `/v1`, so it needs no API key."""

import hashlib
from pathlib import Path
from typing import Final, NamedTuple, Self

from fastapi import FastAPI, HTTPException, Request, Response

_FOLDER: Final = Path(__file__).with_name("static")
# Not the system's table: on Windows it can call a script plain text, which browsers then refuse to run.
_MEDIA_TYPES: Final = {
    ".css": "text/css",
    ".html": "text/html",
    ".jpg": "image/jpeg",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY: Final = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS: Final = {
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old scripts with new ones
    "Content-Security-Policy": _POLICY,
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class _Asset(NamedTuple):
    content: bytes
    media_type: str
    etag: str

    @classmethod
    def read(cls, path: Path) -> Self:
        content = path.read_bytes()
        return cls(content, _MEDIA_TYPES[path.suffix], f'"{hashlib.sha256(content).hexdigest()[:16]}"')

    def response_to(self, request: Request) -> Response:
        headers = {**_HEADERS, "ETag": self.etag}
        if self.etag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(self.content, media_type=self.media_type, headers=headers)


def add_demo(app: FastAPI) -> None:
    assets = {path.name: _Asset.read(path) for path in _FOLDER.iterdir() if path.suffix in _MEDIA_TYPES}
    page = assets.pop("index.html")

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def home(request: Request) -> Response:
        return page.response_to(request)

    @app.api_route("/static/{name}", methods=["GET", "HEAD"], include_in_schema=False)
    async def static(request: Request, name: str) -> Response:
        if name not in assets:
            raise HTTPException(404)
        return assets[name].response_to(request)
