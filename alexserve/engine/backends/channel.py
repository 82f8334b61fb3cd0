"""Pickled messages between two of our own processes, on a Unix socket that has no address.

Unlike multiprocessing's pipes, it leaves the copying of arrays to the kernel, which does not hold the GIL.
"""

import pickle
import socket
import struct
import weakref
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, Final, Self

import numpy as np

_HEADER: Final = struct.Struct("QQ")
_BUFFER_BYTES: Final = 4 << 20  # the system may allow less


class Channel:
    """For one thread at a time. It closes when it is dropped. If the other end has closed, it raises `OSError`."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        weakref.finalize(self, end.close)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)

    @classmethod
    def through(cls, door: socket.socket) -> Self:
        """Open a channel to the process that holds the other side of `door`. Many processes can share this side."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(door, [b"."], [theirs.fileno()])
        return cls(ours)

    @classmethod
    def arriving_at(cls, door: socket.socket) -> Iterator[Self]:
        """Ends when every process has closed the other side."""
        while descriptors := socket.recv_fds(door, 1, 1)[1]:
            yield cls(socket.socket(fileno=descriptors[0]))

    def send(self, message: object) -> None:
        buffers: list[pickle.PickleBuffer] = []
        body = pickle.dumps(message, 5, buffer_callback=buffers.append)
        arrays = [buffer.raw() for buffer in buffers]
        outline = pickle.dumps((body, [len(array) for array in arrays]))
        # The arrays come before the outline, so that they arrive aligned.
        parts: list[bytes | memoryview] = [_HEADER.pack(len(outline), sum(map(len, arrays))), *arrays, outline]
        sent = self._socket.sendmsg(parts)
        if sent < sum(map(len, parts)):  # a signal interrupted it
            self._socket.sendall(b"".join(parts)[sent:])

    def receive(self) -> Any:
        outline_size, arrays_size = _HEADER.unpack(self._read(_HEADER.size))
        content = self._read(outline_size + arrays_size)
        body, sizes = pickle.loads(content[arrays_size:])
        edges = accumulate(sizes, initial=0)
        return pickle.loads(body, buffers=[content[start:end] for start, end in pairwise(edges)])

    def _read(self, size: int) -> memoryview:
        content = rest = np.empty(size, np.uint8).data
        while rest:
            if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError("the other process closed the connection")
            rest = rest[count:]
        return content
