"""An error as each protocol's clients expect it."""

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


def in_shape_for(path: str, status: int, problem: Problem) -> BaseModel:
    """By the path and not the route, so that a mistyped one gets the right shape too."""
    match path.split("/"):
        case ["", "v2" | "hf", *_]:
            return ErrorMessage(error=problem.detail)
        case ["", "predictions" | "ping", *_]:
            otherwise = "BadRequestException" if status < 500 else "InternalServerException"
            kind = _TORCHSERVE_TYPES.get(problem.code, otherwise)
            return TorchServeError(code=status, type=kind, message=problem.detail)
    return problem
