"""Two workers that share a ledger. Here they are threads; tests/app/test_workers.py has real processes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from alexserve.engine.scheduling.batcher import Batcher
from alexserve.images.pixel_budget import PixelBudget
from alexserve.ledger import Ledger
from tests.support.processes import eventually


@pytest.fixture
def ledgers():
    memory = memoryview(bytearray(Ledger.bytes_for(2)))
    return [Ledger.in_memory(memory, worker) for worker in range(2)]


def test_a_worker_takes_the_cores_that_the_other_leaves(ledgers):
    ours, theirs = (each.unfinished_images for each in ledgers)
    steps = threading.Semaphore(0)
    batcher = Batcher(lambda _: steps.acquire(timeout=30), list, lambda _: 1 / 16, 4, None, ours)
    theirs.add(1)
    future = batcher.submit(range(8))
    eventually(lambda: batcher.preparing == 2)
    with pytest.raises(TimeoutError):
        future.result(0.05)
    assert batcher.preparing == 2
    theirs.add(-1)
    steps.release()
    eventually(lambda: batcher.preparing == 4)
    steps.release(7)
    assert future.result(30) == [True] * 8
    assert theirs.total == 0
    batcher.close()


def test_large_images_take_turns_across_workers(ledgers):
    ours, theirs = (PixelBudget(100_000_000, ledger) for ledger in ledgers)
    order = []

    def decode(budget, megapixels):
        with budget.holding(megapixels * 1_000_000):
            order.append(megapixels)

    with ThreadPoolExecutor(2) as pool, theirs.holding(50_000_000):
        pool.submit(decode, ours, 100)
        eventually(lambda: ledgers[0].waiting_for_pixels_since.own)
        with pytest.raises(TimeoutError):
            pool.submit(decode, theirs, 10).result(0.05)  # it would fit, but came later
    assert order == [100, 10]
    assert ledgers[0].decoding_pixels.total == 0
