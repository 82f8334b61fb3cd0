"""Error bodies in the format that each protocol's clients expect."""

from typing import Final

from pydantic import BaseModel

from alexserve.engine.results import Problem


class ErrorMessage(BaseModel):
    error: str


class TorchServeError(BaseModel):
    code: int
    type: str
    message: str


_TORCHSERVE_TYPES: Final = {
    "unauthorized": "InvalidKeyException",
    "unknown_model": "ModelNotFoundException",
    "not_found": "ResourceNotFoundException",
    "method_not_allowed": "MethodNotAllowedException",
    "upload_timeout": "RequestTimeoutException",
    "overloaded": "ServiceUnavailableException",
}


def error_body(path: str, status: int, problem: Problem) -> BaseModel:
    """Chooses the format by path, not by route, so that a 404 is in the right format too."""
    match path.split("/"):
        case ["", "v2" | "hf", *_]:
            return ErrorMessage(error=problem.detail)
        case ["", "predictions" | "ping", *_]:
            otherwise = "BadRequestException" if status < 500 else "InternalServerException"
            kind = _TORCHSERVE_TYPES.get(problem.code, otherwise)
            return TorchServeError(code=status, type=kind, message=problem.detail)
    return problem
