"""The failures that a user can act on. Each message is one line that names the cause."""

from pydantic import ValidationError


class AlexserveError(Exception):
    """Base of every error that alexserve raises on purpose. `code` is stable, for programs to test."""

    code = "error"


class UnreadableImage(AlexserveError):
    code = "unreadable_image"


class TooLarge(AlexserveError):
    code = "too_large"


class InvalidRequest(AlexserveError):
    code = "invalid_request"


class UnknownModel(AlexserveError):
    code = "unknown_model"


class UnusableModel(AlexserveError):
    code = "unusable_model"


class UnusableData(AlexserveError):
    code = "unusable_data"


class NoCache(AlexserveError):
    code = "no_cache"


class DeviceUnavailable(AlexserveError):
    code = "device_unavailable"


class InferenceFailed(AlexserveError):
    code = "inference_failed"


def first_fault(error: ValidationError) -> str:
    """Format pydantic's first validation error as one line."""
    fault = error.errors(include_input=False)[0]
    place = ".".join(map(str, fault["loc"]))
    return f"{place}: {fault['msg']}" if place else fault["msg"]


def one_line(error: Exception) -> str:
    """Collapse another library's error message to one line, for quoting in ours."""
    return " ".join(str(error).split())
