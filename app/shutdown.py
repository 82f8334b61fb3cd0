"""Graceful shutdown. The first signal lets accepted requests finish, up to a deadline. A second one exits at once."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import NoReturn

import uvicorn
from uvicorn.server import HANDLED_SIGNALS

from alexserve.app.limits.connections import Connections

log = logging.getLogger(__name__)


def _exit(number: int) -> NoReturn:
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    sys.exit(0)


def _exit_at_once(number: int, _frame: object) -> NoReturn:
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(128 + number)  # an orderly exit would wait for the engine's threads


def stop_on_signal(stop: Callable[[int], None] = _exit, *, is_worker: bool = False) -> None:
    """Workers ignore a second signal, because they may get the first one twice: directly and through the parent."""

    def first(number: int, _frame: object) -> None:
        for each in HANDLED_SIGNALS:
            signal.signal(each, (lambda *_: None) if is_worker else _exit_at_once)
        stop(number)

    for number in HANDLED_SIGNALS:
        signal.signal(number, first)


class DrainingServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, connections: Connections, listener: socket.socket) -> None:
        super().__init__(config)
        self._connections, self._listener = connections, listener
        self._seconds = connections.settings.drain_timeout
        self._signal: int = signal.SIGTERM

    def run_until_stopped(self) -> NoReturn:
        self.run([self._listener.dup()])
        _exit(self._signal)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    def stop(self, number: int) -> None:
        self._signal, self.should_exit = number, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = threading.Timer(self._seconds + 1, os._exit, [0])  # exit even if the engine's threads are stuck
        deadline.daemon = True
        deadline.start()
        await self._stop_listening(sockets or [])
        try:
            async with asyncio.timeout(self._seconds):
                await super().shutdown()
        except TimeoutError:
            left = list(self._connections.open)
            log.warning("Stopping after --drain-timeout %g. Connections still open: %d", self._seconds, len(left))
            for connection in left:
                connection.drop(f"the server is stopping, and waits at most {self._seconds:g} seconds: try again")
            await asyncio.sleep(0.1)
            os._exit(0)

    async def _stop_listening(self, sockets: list[socket.socket]) -> None:
        """Closing the listener would reset the connections in its backlog, so accept those first."""
        for server in self.servers:
            server.close()
        for each in sockets:
            each.close()
        waiting = []
        with self._listener, suppress(OSError):
            self._listener.setblocking(False)
            for _ in range(self.config.backlog):
                waiting.append(self._listener.accept()[0])  # noqa: PERF401
        connect = partial(self._connections, config=self.config, server_state=self.server_state, app_state={})
        accepting = (asyncio.get_running_loop().connect_accepted_socket(connect, each) for each in waiting)
        await asyncio.gather(asyncio.sleep(0), *accepting, return_exceptions=True)
