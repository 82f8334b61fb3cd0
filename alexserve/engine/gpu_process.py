"""One process that owns the GPU, and runs the batches of all of a server's workers.

A CUDA context in each worker would take its own copy of every model, and the card would run only one at a time.
"""

import logging
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Final, NamedTuple
from weakref import WeakValueDictionary

from alexserve.engine.backends.channel import Channel
from alexserve.engine.backends.interface import Backend, ModelOutput, Passes, Prepared
from alexserve.engine.backends.remote import ModelSource
from alexserve.engine.backends.sessions import choose_device
from alexserve.engine.loading import load_backend
from alexserve.engine.scheduling.batcher import CONCURRENT_GPU_BATCHES, Batcher
from alexserve.engine.scheduling.grouping import run_in_groups
from alexserve.errors import AlexserveError, DeviceUnavailable, UnusableModel, one_line
from alexserve.options import Precision

log = logging.getLogger(__name__)

_RESTART_SECONDS: Final = 5
_EXIT_SECONDS: Final = 2


class GpuProcess:
    def __init__(self) -> None:
        """Start it, and wait until it has tried CUDA. Raises `DeviceUnavailable`."""
        # We keep both sides of the door, so that channels can wait in it while the process is being replaced.
        self.door, self._inside = socket.socketpair()
        verdict, their_verdict = multiprocessing.Pipe(duplex=False)
        with their_verdict:
            self._start(their_verdict)
        with verdict:
            try:
                _require_cuda(verdict)
            except BaseException:  # also Ctrl-C and SIGTERM, which the process ignores
                self._process.kill()
                self.close()
                raise

    def restart_if_dead(self) -> None:
        if not self._process.is_alive() and time.monotonic() > self._started + _RESTART_SECONDS:
            log.error("The GPU's process ended with status %s. Starting another", self._process.exitcode)
            self._start(None)

    def close(self) -> None:
        """Call it once the workers have ended."""
        self.door.close()
        self._inside.close()
        self._process.join(_EXIT_SECONDS)
        self._process.kill()

    def _start(self, verdict: Connection | None) -> None:
        self._process = multiprocessing.get_context("spawn").Process(target=_own_the_gpu, args=(self._inside, verdict))
        with _signals_blocked():  # it inherits that, and so survives until it has imported enough to ignore them
            self._process.start()
        self._started = time.monotonic()


@contextmanager
def _signals_blocked() -> Iterator[None]:
    resource_tracker.ensure_running()  # the first spawn would do it, and that unblocks signals
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _ignored_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _ignored_signals() -> list[signal.Signals]:
    """They may go to the whole process group, and the GPU's process must outlive the workers' last requests."""
    return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


def _require_cuda(verdict: Connection) -> None:
    try:
        problem = verdict.recv()
    except EOFError:
        problem = "CUDA cannot run here: it crashed the process that tried it"
    if problem:
        raise DeviceUnavailable(problem)


def _own_the_gpu(door: socket.socket, verdict: Connection | None) -> None:
    for number in _ignored_signals():
        signal.signal(number, signal.SIG_IGN)
    problem = None
    try:
        choose_device("cuda")
    except DeviceUnavailable as error:
        problem = str(error)  # a replacement goes on, so that the workers get errors and do not wait
    if verdict:
        verdict.send(problem)
    models = _Models()
    for channel in Channel.arriving_at(door):
        threading.Thread(target=_serve_channel, args=(channel, models), daemon=True).start()
        del channel  # it closes when its thread drops it
    os._exit(0)  # ONNX Runtime aborts if Python shuts down while a thread is using it


class _Image(NamedTuple):
    prepared: Prepared
    passes: Passes
    seed: int


class _SharedModel:
    """Batches images across workers. It is freed with the last channel that uses it."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.batcher: Batcher[_Image, _Image, ModelOutput] = Batcher(
            lambda image: image,
            lambda images: run_in_groups(images, lambda image: image.passes, partial(_run_group, backend)),
            lambda image: backend.batch_share(image.passes),
            CONCURRENT_GPU_BATCHES,
        )

    def __del__(self) -> None:
        self.batcher.close()


class _Models:
    def __init__(self) -> None:
        self._loaded: WeakValueDictionary[tuple[str, Precision], _SharedModel] = WeakValueDictionary()
        self._loading = threading.Lock()

    def get(self, source: ModelSource) -> _SharedModel:
        key = source.manifest.version, source.precision
        if model := self._loaded.get(key):  # without waiting for another model to load
            return model
        with self._loading:
            if not (model := self._loaded.get(key)):
                model = self._loaded[key] = _SharedModel(load_backend(source, "cuda"))
            return model


def _serve_channel(channel: Channel, models: _Models) -> None:
    with suppress(OSError):  # the worker has closed it
        source: ModelSource = channel.receive()
        try:
            model = models.get(source)
        except Exception as error:  # ONNX Runtime's own cannot be pickled
            channel.send(error if isinstance(error, UnusableModel) else AlexserveError(one_line(error)))
            return
        channel.send(model.backend)
        while True:
            batch, passes, seeds = channel.receive()
            images = [_Image(each, passes, seeds[n] if seeds else 0) for n, each in enumerate(batch)]
            channel.send(model.batcher.submit(images, model.backend.estimated_seconds(passes) * len(images)).result())


def _run_group(backend: Backend, passes: Passes, images: list[_Image]) -> list[ModelOutput]:
    return backend.run_batch([each.prepared for each in images], passes, [each.seed for each in images])
