"""The API key, which guards every route that runs or describes a model."""

import secrets
from typing import Annotated

from fastapi import Request, params
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from alexserve.app.errors import Unauthorised
from alexserve.app.settings import Settings

_Bearer = Annotated[HTTPAuthorizationCredentials | None, params.Depends(HTTPBearer(auto_error=False))]


def has_access(request: Request, settings: Settings) -> bool:
    if not settings.api_key:
        return True
    # Compare the raw bytes. HTTPBearer decodes them as Latin-1, and would strip the last byte of "à" as a space.
    scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    expected = settings.api_key.get_secret_value().encode()
    return scheme.lower() == b"bearer" and secrets.compare_digest(given.strip(), expected)


def require_key(settings: Settings) -> list[params.Depends]:
    """The router dependencies that check the API key. Empty if no key is set."""
    if not settings.api_key:
        return []

    async def check(
        request: Request, _bearer: _Bearer
    ) -> None:  # the parameter puts the key in the OpenAPI description
        if not has_access(request, settings):
            raise Unauthorised("the API key is missing or wrong: send the header Authorization: Bearer KEY")

    return [params.Depends(check)]
