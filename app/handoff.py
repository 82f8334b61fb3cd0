"""Waits on the event loop for work that runs on the engine's threads."""

import asyncio
from concurrent.futures import Future
from typing import TypeVar

from fastapi import Request

from alexserve.app.errors import CallerLeft

T = TypeVar("T")


async def unless_caller_leaves(request: Request, work: Future[T]) -> T:
    """Returns the work's result. If the caller leaves first, cancels the work and raises `CallerLeft`.

    The request's own task listens for the disconnect, and the finished work interrupts it, as `asyncio.timeout` would.
    That is cheaper than `asyncio.wrap_future` and a second task.
    """
    task, listening, interrupted = asyncio.current_task(), True, False
    assert task

    def interrupt() -> None:
        nonlocal interrupted
        interrupted = listening and task.cancel()

    def wake(_: Future[T]) -> None:
        if listening:
            task.get_loop().call_soon_threadsafe(interrupt)

    work.add_done_callback(wake)
    try:
        await request.receive()  # after the body, the only message left is the disconnect
    except asyncio.CancelledError:
        if not interrupted or task.uncancel() or work.cancelled():
            raise
        return work.result()
    finally:
        listening = False
        work.cancel()
    raise CallerLeft("the caller left before the answer was ready")
