"""Maps exceptions to HTTP error responses."""

import traceback
from http import HTTPStatus
from typing import Any, Final

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from alexserve.app.protocols.error_shapes import error_body
from alexserve.app.root_path import without_prefix
from alexserve.app.schemas import json_response
from alexserve.engine.results import Problem
from alexserve.errors import AlexserveError, InvalidRequest, TooLarge, UnknownModel, UnreadableImage


class Unauthorised(AlexserveError):
    code = "unauthorized"


class UploadStalled(AlexserveError):
    code = "upload_timeout"


class CallerLeft(AlexserveError):
    code = "caller_left"


class Overloaded(AlexserveError):
    code = "overloaded"


class NotReady(AlexserveError):
    code = "not_ready"


EXPECTED_ERRORS: Final = (AlexserveError, RequestValidationError, HTTPException)
"""Any other exception is a fault of the server, and is logged with its traceback."""

_STATUSES: Final[dict[type[AlexserveError], int]] = {
    InvalidRequest: 400,
    UnreadableImage: 400,
    Unauthorised: 401,
    UnknownModel: 404,
    UploadStalled: 408,
    TooLarge: 413,
    CallerLeft: 499,  # nginx's status for this; it appears only in logs and metrics
    Overloaded: 503,
    NotReady: 503,
}
_HEADERS: Final = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_MAX_DETAIL: Final = 1000


def error_responses(shape: type[BaseModel]) -> dict[int | str, dict[str, Any]]:
    """The error responses to list in the OpenAPI description."""
    return {
        "4XX": {"model": shape, "description": "The request is invalid. 413 means that it is over a limit."},
        "5XX": {"model": shape, "description": "On 503, the server is busy: retry after `Retry-After` seconds."},
    }


def handle_errors(app: FastAPI) -> None:
    for kind in EXPECTED_ERRORS:
        app.add_exception_handler(kind, error_response)


async def error_response(request: Request, error: Exception) -> Response:
    headers, root = None, request.scope.get("root_path", "")
    match error:
        case AlexserveError():
            status, problem = _STATUSES.get(type(error), 500), Problem.of(error)
        case RequestValidationError():
            fault = error.errors()[0]
            status, problem = 400, Problem.of(InvalidRequest(f"{fault['loc'][-1]}: {fault['msg']}"))
        case HTTPException():
            status, headers = error.status_code, error.headers
            detail = f"{error.detail}: {root}/docs lists the routes"
            problem = Problem(code=HTTPStatus(status).name.lower(), detail=detail)
        case _:
            status, problem = 500, Problem(code="internal_error", detail="the server's log has the cause")
    request.state.error_code, problem.detail = problem.code, _truncated(problem.detail)
    # The traceback's frames hold the upload and often the error itself. That cycle would outlive the request.
    traceback.clear_frames(error.__traceback__)
    error.__context__ = None
    content = error_body(without_prefix(request.scope["path"], root), status, problem)
    return json_response(content, status, headers or _HEADERS.get(status))


def _truncated(text: str) -> str:
    """Cuts the middle out of a long message. That is where the caller's input is quoted, between cause and advice."""
    half = _MAX_DETAIL // 2
    return text if len(text) <= _MAX_DETAIL else f"{text[:half]}...{text[-half:]}"
