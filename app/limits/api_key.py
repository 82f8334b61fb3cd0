"""The API key, which guards every route that runs or describes a model."""

import secrets
from typing import Annotated

from fastapi import Request, params
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from alexserve.app.errors import Unauthorised
from alexserve.app.settings import Settings

_Bearer = Annotated[HTTPAuthorizationCredentials | None, params.Depends(HTTPBearer(auto_error=False))]


def require_key(settings: Settings) -> list[params.Depends]:
    """The router dependencies that check the API key. Empty if no key is set."""
    if not settings.api_key:
        return []
    expected = settings.api_key.get_secret_value().encode()

    async def check(request: Request, bearer: _Bearer) -> None:
        # Compare the raw bytes. HTTPBearer decodes them as Latin-1, and would strip the last byte of "à" as a space.
        given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")[2].strip()
        if not bearer or not secrets.compare_digest(given, expected):
            raise Unauthorised("the API key is missing or wrong: send the header Authorization: Bearer KEY")

    return [params.Depends(check)]
