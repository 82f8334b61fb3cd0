"""Waiting for the engine's work while listening for the caller's disconnect."""

import asyncio
import threading
from concurrent.futures import Future

import pytest
from fastapi import Request

from alexserve.app.errors import CallerLeft
from alexserve.app.handoff import unless_caller_leaves


def outcome(act):
    """Calls `act` during the wait. Afterwards the task goes on, as it would to send a reply."""
    work = Future()

    async def scenario():
        messages = asyncio.Queue()

        async def answer():
            try:
                return await unless_caller_leaves(Request({"type": "http"}, messages.get), work)
            finally:
                await asyncio.sleep(0.01)

        task = asyncio.create_task(answer())
        await asyncio.sleep(0)
        act(work, lambda: messages.put_nowait({"type": "http.disconnect"}), task)
        [result] = await asyncio.gather(task, return_exceptions=True)
        return result, task.cancelling()

    return *asyncio.run(scenario()), work.cancelled()


def test_a_result_from_another_thread_leaves_the_task_uncancelled():
    assert outcome(lambda work, *_: threading.Thread(target=work.set_result, args=[7]).start()) == (7, 0, False)


def test_the_error_of_the_work_is_raised():
    error = ValueError()
    assert outcome(lambda work, *_: work.set_exception(error)) == (error, 0, False)


def test_a_disconnect_cancels_the_work():
    error, cancelling, work_cancelled = outcome(lambda _work, leave, _task: leave())
    assert (type(error), cancelling, work_cancelled) == (CallerLeft, 0, True)


@pytest.mark.parametrize("leaves_first", [False, True])
def test_a_disconnect_at_the_moment_of_the_result_does_not_cancel_the_task(leaves_first):
    def act(work, leave, _task):
        for step in [lambda: work.set_result(7), leave][:: -1 if leaves_first else 1]:
            step()

    result, cancelling, _ = outcome(act)
    assert result == 7 or isinstance(result, CallerLeft)
    assert not cancelling


@pytest.mark.parametrize("finished", [False, True])
def test_a_cancellation_of_the_task_is_never_swallowed(finished):
    def act(work, _leave, task):
        if finished:
            work.set_result(7)
        task.cancel()

    error, _, work_cancelled = outcome(act)
    assert (type(error), work_cancelled) == (asyncio.CancelledError, not finished)
