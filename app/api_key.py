"""The API key, which guards every route that runs or describes a model."""

import secrets
from typing import Annotated

from fastapi import params
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from alexserve.app.errors import Unauthorised
from alexserve.app.settings import Settings

_Bearer = Annotated[HTTPAuthorizationCredentials | None, params.Depends(HTTPBearer(auto_error=False))]


def key_checks(settings: Settings) -> list[params.Depends]:
    """A router's dependencies: none where there is no key."""
    if not settings.api_key:
        return []
    expected = settings.api_key.get_secret_value().encode()

    async def check(given: _Bearer) -> None:
        # Starlette reads headers as Latin-1, so this gives back the bytes that were sent.
        if not given or not secrets.compare_digest(given.credentials.encode("latin-1"), expected):
            raise Unauthorised("the API key is missing or wrong: send the header Authorization: Bearer KEY")

    return [params.Depends(check)]
