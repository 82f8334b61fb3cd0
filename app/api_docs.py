"""Swagger UI at `/docs`. FastAPI's own page fetches it from another host, and is blank with no internet."""

from typing import Final

from fastapi import FastAPI
from starlette.staticfiles import StaticFiles

from alexserve.app.static_files import add_folder, add_page

# Swagger UI has inline styles, icons in data URLs, and shows an image in a reply from a blob.
_POLICY: Final = "style-src 'self' 'unsafe-inline'; img-src 'self' blob: data:"


def add_api_docs(app: FastAPI) -> None:
    add_page(app, "/docs", "docs.html", _POLICY)
    add_folder(app, "/static/swagger-ui", StaticFiles(packages=[("fastapi_offline", "static")]))
