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
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NoReturn

import uvicorn
from starlette.types import ASGIApp
from uvicorn.server import HANDLED_SIGNALS

from alexserve.app.acceptor import Acceptor
from alexserve.app.limits.connections import Connections
from alexserve.ledger import Ledger

log = logging.getLogger(__name__)


def exit_for_signal(number: int) -> NoReturn:
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    sys.exit(0)


def _exit_at_once(number: int, _frame: object) -> NoReturn:
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(128 + number)  # an orderly exit would wait for the engine's threads


def stop_on_signal(stop: Callable[[int], None] = exit_for_signal, *, is_worker: bool = False) -> None:
    """Workers ignore a second signal, because they may get the first one twice: directly and through the parent."""

    def first(number: int, _frame: object) -> None:
        for each in HANDLED_SIGNALS:
            signal.signal(each, (lambda *_: None) if is_worker else _exit_at_once)
        stop(number)

    for number in HANDLED_SIGNALS:
        signal.signal(number, first)


class DrainingServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, connections: Connections, listener: socket.socket, ledger: Ledger) -> None:
        config = uvicorn.Config(
            app,
            http=connections,  # type: ignore[arg-type]
            ws="none",
            log_config=None,
            access_log=False,
            loop="asyncio:SelectorEventLoop" if sys.platform == "win32" else "auto",  # the acceptor needs add_reader
        )
        super().__init__(config)
        self._connections, self._listener, self._ledger = connections, listener, ledger
        self._seconds = connections.settings.drain_timeout
        self._signal: int = signal.SIGTERM

    def run_until_stopped(self) -> NoReturn:
        self.run(sockets=[])  # the acceptor listens, in uvicorn's place
        exit_for_signal(self._signal)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    def stop(self, number: int) -> None:
        self._signal, self.should_exit = number, True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        connect = partial(self._connections, config=self.config, server_state=self.server_state, app_state={})
        self._acceptor = Acceptor(self._listener, self._connections, connect, self._ledger)

    async def on_tick(self, counter: int) -> bool:
        self._acceptor.tick()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = threading.Timer(self._seconds + 1, os._exit, [0])  # exit even if the engine's threads are stuck
        deadline.daemon = True
        deadline.start()
        await self._acceptor.close()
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
