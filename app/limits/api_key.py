"""The API key, which guards every route that runs or describes a model."""

import secrets

from fastapi import params
from fastapi.requests import HTTPConnection
from fastapi.security import HTTPBearer

from alexserve.app.errors import Unauthorised
from alexserve.app.settings import Settings


def has_access(request: HTTPConnection, settings: Settings) -> bool:
    if not settings.api_key:
        return True
    # Compare the raw bytes. HTTPBearer decodes them as Latin-1, and would strip the last byte of "à" as a space.
    scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    expected = settings.api_key.get_secret_value().encode()
    return scheme.lower() == b"bearer" and secrets.compare_digest(given.strip(), expected)


class _KeyGuard(HTTPBearer):
    """The base class puts the key in the OpenAPI description."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(scheme_name="HTTPBearer")
        self._settings = settings

    async def __call__(self, request: HTTPConnection) -> None:
        if not has_access(request, self._settings):
            raise Unauthorised("the API key is missing or wrong: send the header Authorization: Bearer KEY")


def require_key(settings: Settings) -> list[params.Depends]:
    """The router dependencies that check the API key. Empty if no key is set."""
    return [params.Depends(_KeyGuard(settings))] if settings.api_key else []
