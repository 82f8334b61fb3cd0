"""The page at `/`. It is the same for every server, and learns of the models from `/v1`, so it needs no API key."""

from fastapi import FastAPI

from alexserve.app.api_docs import add_api_docs
from alexserve.app.static_files import add_folder, add_page


def add_demo(app: FastAPI) -> None:
    """Add the page, its files, and the `/docs` that it links to."""
    add_page(app, "/", "index.html")
    add_folder(app, "/static")
    add_api_docs(app)
