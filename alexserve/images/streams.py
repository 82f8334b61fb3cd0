"""Reading a whole file or stream into memory, up to a limit."""

from io import BytesIO
from typing import Final, Protocol, runtime_checkable

from alexserve.errors import TooLarge

_MAX_BYTES: Final = 256_000_000
_CHUNK_BYTES: Final = 1 << 20


@runtime_checkable
class Stream(Protocol):
    def read(self, size: int = ..., /) -> bytes: ...


def read_stream(stream: Stream, subject: str = "file") -> bytes:
    content = BytesIO()
    while chunk := stream.read(_CHUNK_BYTES):  # an unbuffered stream may return less than it is asked for
        content.write(chunk)
        if content.tell() > _MAX_BYTES:
            raise TooLarge(f"the {subject} holds more than the limit of {_MAX_BYTES / 1e6:g} MB")
    return content.getvalue()
