"""Accepts connections so that every worker has about as many.

Left to the kernel, whichever worker wakes first takes a whole burst, and keep-alive then holds those callers there.
"""

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Final

from alexserve.app.limits.connections import Connection, Connections
from alexserve.ledger import Ledger

BACKLOG: Final = 2048
_ACCEPTS_AT_ONCE: Final = 16
# Both compare a worker's connections with the fewest that any worker has.
_ACCEPT_UP_TO_RATIO: Final = 1.125  # some slack lets a burst in sooner
_SHED_ABOVE_RATIO: Final = 1.25
_PAUSE_SECONDS: Final = 0.001
_PATIENCE_NS: Final = 300_000_000  # after this long without a tick, the others stop waiting for a worker


class Acceptor:
    def __init__(
        self, listener: socket.socket, connections: Connections, connect: Callable[[], Connection], ledger: Ledger
    ) -> None:
        self._listener, self._connections, self._connect = listener, connections, connect
        self._counts, self._accepting_until = ledger.connections, ledger.accepting_until
        self._loop = asyncio.get_running_loop()
        self._arrivals: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        self._pause()

    def tick(self) -> None:
        """Call it ten times a second. A worker with too many connections ends some after their next reply."""
        self._accepting_until.own = time.monotonic_ns() + _PATIENCE_NS
        self._connections.trim()
        counts = self._accepting_counts()
        if self._counts.own > min(counts) * _SHED_ABOVE_RATIO + 1:
            excess = max(0, self._counts.own - sum(counts) // len(counts))
            for connection in islice(reversed(self._connections.open), excess):
                connection.retire(within=0)

    async def close(self) -> None:
        """Closing the listener would reset the connections in its backlog, so accept those first."""
        self._timer.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._accepting_until.own = 0
        with self._listener, suppress(OSError):
            for _ in range(BACKLOG):
                self._accept()
        await asyncio.gather(*self._arrivals)

    def _accepting_counts(self) -> list[int]:
        """The connections of this worker, and of each one that is not starting, stopping or stuck."""
        now, workers = time.monotonic_ns(), zip(self._counts.parts, self._accepting_until.parts, strict=True)
        return [count for count, until in workers if until > now] or [self._counts.own]

    def _pause(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._timer = self._loop.call_later(_PAUSE_SECONDS, self._resume)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept_our_share)

    def _accept_our_share(self) -> None:
        try:
            for _ in range(_ACCEPTS_AT_ONCE):
                if self._counts.own > min(self._accepting_counts()) * _ACCEPT_UP_TO_RATIO:
                    self._pause()
                    break
                self._accept()
        except BlockingIOError:  # nobody else is waiting
            pass
        except OSError:  # such as too many open files
            self._pause()

    def _accept(self) -> None:
        caller, _ = self._listener.accept()
        self._connections.expect(connection := self._connect())
        self._arrivals.add(arrival := self._loop.create_task(self._attach(connection, caller)))
        arrival.add_done_callback(self._arrivals.discard)

    async def _attach(self, connection: Connection, caller: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: connection, caller)
        except OSError:  # the caller has left already
            caller.close()
            self._connections.remove(connection)
