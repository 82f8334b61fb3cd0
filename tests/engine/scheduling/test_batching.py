import threading
import time
from contextlib import contextmanager
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alexserve.engine.scheduling.batcher import Batcher
from alexserve.engine.scheduling.fair_queue import FairQueue
from tests.support.processes import eventually


@contextmanager
def running(batcher):
    try:
        yield batcher
    finally:
        batcher.close()
        batcher.join()
    assert batcher.unfinished == 0


class Gate:
    """A `prepare` that stops the only worker at its first item, so that a test can fill the queue behind it."""

    def __init__(self):
        self.reached, self.opened, self.seen = threading.Event(), threading.Event(), []

    def __call__(self, item):
        self.seen.append(item)
        self.reached.set()
        assert self.opened.wait(30)
        return item


@pytest.fixture
def gate(monkeypatch):
    monkeypatch.setattr("alexserve.engine.scheduling.batcher._MAX_HOLD_SECONDS", 60)
    return Gate()


@given(st.lists(st.lists(st.integers(0, 30), max_size=12), max_size=12), *[st.integers(1, 5)] * 3)
def test_every_item_gets_its_own_outcome(requests, workers, max_batch_size, at_once):
    sizes = []

    def prepare(number):
        if number % 7 == 0:
            raise KeyError(number)
        return number

    def run_batch(numbers):
        sizes.append(len(numbers))
        if any(number % 5 == 0 for number in numbers):
            raise ValueError(*numbers)
        return [-number for number in numbers]

    with running(Batcher(prepare, run_batch, lambda _: 1 / max_batch_size, workers, at_once)) as batcher:
        futures = [batcher.submit(numbers) for numbers in requests]
        for numbers, future in zip(requests, futures, strict=True):
            expected = [KeyError(n) if n % 7 == 0 else ValueError(n) if n % 5 == 0 else -n for n in numbers]
            assert repr(future.result(30)) == repr(expected)
    assert max(sizes, default=0) <= max_batch_size


def test_requests_that_wait_together_are_finished_together(gate):
    with running(Batcher(gate, lambda batch: [len(batch)] * len(batch), lambda _: 1 / 4, 1)) as batcher:
        futures = [batcher.submit([number]) for number in range(7)]
        gate.opened.set()
        assert [future.result(30)[0] for future in futures] == [4, 4, 4, 4, 3, 3, 3]


def test_an_item_that_fills_a_batch_goes_alone(gate):
    with running(Batcher(gate, lambda batch: [batch] * len(batch), lambda share: share, 1)) as batcher:
        future = batcher.submit([0.1, 0.2, 40, 0.3])
        gate.opened.set()
        assert future.result(30) == [[0.1, 0.2], [0.1, 0.2], [40], [0.3]]


def test_a_lone_item_waits_for_nothing(gate):
    gate.opened.set()
    with running(Batcher(gate, list, lambda _: 1 / 16, 2)) as batcher:
        assert batcher.submit(["alone"]).result(30) == ["alone"]


def test_slow_items_do_not_hold_back_one_that_is_ready(gate, monkeypatch):
    monkeypatch.setattr("alexserve.engine.scheduling.batcher._MAX_HOLD_SECONDS", -1)
    with running(Batcher(gate, lambda batch: [len(batch)] * len(batch), lambda _: 1 / 16, 1)) as batcher:
        future = batcher.submit(range(3))
        gate.opened.set()
        assert future.result(30) == [1, 1, 1]


def test_a_large_request_takes_turns_with_small_ones(gate):
    with running(Batcher(gate, list, lambda _: 1 / 4, 1)) as batcher:
        batcher.submit(["large"] * 200)
        gate.reached.wait(30)
        batcher.submit(["small"])
        gate.opened.set()
    assert gate.seen.index("small") <= 2


def test_turns_are_taken_by_cost(gate):
    with running(Batcher(gate, list, lambda _: 1 / 4, 1)) as batcher:
        batcher.submit(["costly"] * 10, cost=1000)
        gate.reached.wait(30)
        batcher.submit(["cheap"] * 250, cost=250)
        gate.opened.set()
    turns = [(kind, len(list(run))) for kind, run in groupby(gate.seen)]
    assert turns[:6] == [("costly", 2), ("cheap", 100), ("costly", 1), ("cheap", 100), ("costly", 1), ("cheap", 50)]


def test_an_endless_stream_of_newcomers_does_not_starve_a_costly_request():
    queue, served = FairQueue(), []
    queue.add("costly", range(5), item_cost=100)
    for _ in range(4):
        queue.add("cheap", [0], item_cost=1)
    while served.count("costly") < 5:
        served.append(queue.pop()[0])
        if served[-1] == "cheap":
            queue.add("cheap", [0], item_cost=1)
        assert len(served) < 4 * 5 * 100


@pytest.mark.parametrize("step", ["prepare", "run_batch"])
def test_a_panic_does_not_end_the_worker(step):
    def panics_at_zero(work):
        if work in (0, [0]):
            raise BaseException("a panic")
        return work

    steps = {"prepare": int, "run_batch": list, step: panics_at_zero}
    with running(Batcher(**steps, batch_share=lambda _: 1, threads=1)) as batcher:
        failed, fine = batcher.submit([0, 1]).result(30)
    assert (type(failed), "a panic" in str(failed), fine) == (RuntimeError, True, 1)


def test_cancelled_work_is_dropped(gate):
    with running(Batcher(gate, list, lambda _: 1 / 4, 1)) as batcher:
        abandoned = batcher.submit(["abandoned"] * 50)
        gate.reached.wait(30)
        kept = batcher.submit(["kept"])
        assert len(batcher.waiting) == 50
        assert abandoned.cancel()
        assert len(batcher.waiting) == 1
        gate.opened.set()
        assert kept.result(30) == ["kept"]
    assert gate.seen == ["abandoned", "kept"]


def test_cancelled_work_does_not_reach_a_batch(gate):
    finished = []

    def run_batch(batch):
        finished.extend(batch)
        return batch

    with running(
        Batcher(lambda item: item if item == "held" else gate(item), run_batch, lambda _: 1 / 4, 1)
    ) as batcher:
        abandoned = batcher.submit(["held", "being prepared", "waiting"])
        gate.reached.wait(30)
        abandoned.cancel()
        gate.opened.set()
    assert finished == []


def test_closing_finishes_accepted_work_and_takes_no_more():
    with running(Batcher(str, list, lambda _: 1 / 4, 2)) as batcher:
        future = batcher.submit(range(500))
    assert future.result(0) == [str(number) for number in range(500)]
    with pytest.raises(RuntimeError, match="closed"):
        batcher.submit([1])


def test_while_the_device_is_busy_a_batch_fills_and_no_more_is_prepared(gate):
    prepared = []
    with running(Batcher(lambda item: prepared.append(item) or item, gate, lambda _: 1 / 4, 2, 1)) as batcher:
        batcher.submit([0])
        gate.reached.wait(30)
        waiting = batcher.submit(range(1, 30))
        eventually(lambda: len(prepared) >= 5)
        time.sleep(0.05)
        held = len(prepared)
        gate.opened.set()
        assert waiting.result(30) == list(range(1, 30))
    assert (held, gate.seen[:2]) == (5, [[0], [1, 2, 3, 4]])


def test_it_knows_when_an_item_is_alone():
    with running(Batcher(lambda _: batcher.unfinished == 1, list, lambda _: 1 / 4, 1)) as batcher:
        assert batcher.submit(["one"]).result(30) == [True]
        assert batcher.submit(["one", "two"]).result(30) == [False, False]
