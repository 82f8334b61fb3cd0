"""The page at `/`."""

from fastapi import FastAPI, Response
from fastapi.responses import RedirectResponse


def add_demo(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")
