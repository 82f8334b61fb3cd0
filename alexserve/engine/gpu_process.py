"""One process that owns the GPU, and runs the batches of all of a server's workers.

A CUDA context in each worker would take its own copy of every model, and the card would run only one at a time.
"""

import logging
import multiprocessing
import signal
import socket
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Final, NamedTuple
from weakref import WeakValueDictionary

from alexserve.engine.backends.channel import Channel
from alexserve.engine.backends.interface import Backend, ModelOutput, Passes, Prepared
from alexserve.engine.backends.remote import GpuLink, ModelSource
from alexserve.engine.backends.sessions import choose_device
from alexserve.engine.loading import load_backend
from alexserve.engine.scheduling.batcher import Batcher
from alexserve.errors import AlexserveError, DeviceUnavailable, UnusableModel, one_line
from alexserve.options import Precision

log = logging.getLogger(__name__)

_CONCURRENT_BATCHES: Final = 2  # one is put together while the other runs
_RESTART_SECONDS: Final = 1
_EXIT_SECONDS: Final = 2


@contextmanager
def gpu_process() -> Iterator[GpuLink]:
    """Start the process, and replace it whenever it dies. Raises `DeviceUnavailable`."""
    outside, inside = socket.socketpair()
    stopping = threading.Event()

    def keep_running(process: BaseProcess) -> None:
        while True:
            while process.is_alive() and not stopping.is_set():
                process.join(0.1)
            if stopping.wait(_RESTART_SECONDS):
                process.join(_EXIT_SECONDS)
                process.kill()
                return
            log.error("The GPU's process ended with status %s. Starting another", process.exitcode)
            with suppress(DeviceUnavailable):
                process, _ = _start(inside)

    with outside, inside:
        process, reason = _start(inside)
        keeper = threading.Thread(target=keep_running, args=[process], name="alexserve-gpu", daemon=True)
        keeper.start()
        try:
            yield GpuLink(outside, reason)
        finally:
            stopping.set()
            outside.close()
            keeper.join()


def _start(door: socket.socket) -> tuple[BaseProcess, str]:
    context = multiprocessing.get_context("spawn")
    verdict, their_verdict = context.Pipe(duplex=False)
    with verdict:
        with their_verdict:
            process = context.Process(target=_own_the_gpu, args=(door, their_verdict), daemon=True)
            process.start()
        try:
            reason = verdict.recv()
        except EOFError:
            reason = DeviceUnavailable("CUDA cannot run here: it crashed the process that tried it")
    if isinstance(reason, DeviceUnavailable):
        process.join()
        raise reason
    return process, reason


def _own_the_gpu(door: socket.socket, verdict: Connection) -> None:
    # A signal may go to the whole process group. This process must outlive the workers' last requests.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    try:
        verdict.send(choose_device("cuda")[1])
    except DeviceUnavailable as error:
        verdict.send(error)
    else:
        serve_workers(door)


def serve_workers(door: socket.socket) -> None:
    """Give each channel a thread, until no process is left that could open one."""
    models = _Models()
    for channel in Channel.arriving_at(door):
        threading.Thread(target=_serve_channel, args=(channel, models), daemon=True).start()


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
            lambda images: _run_batch(backend, images),
            lambda image: backend.batch_share(image.passes),
            _CONCURRENT_BATCHES,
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


def _run_batch(backend: Backend, images: list[_Image]) -> list[ModelOutput]:
    groups: dict[Passes, list[_Image]] = defaultdict(list)
    for image in images:
        groups[image.passes].append(image)
    outputs = {
        passes: iter(backend.run_batch([each.prepared for each in group], passes, [each.seed for each in group]))
        for passes, group in groups.items()
    }
    return [next(outputs[image.passes]) for image in images]
