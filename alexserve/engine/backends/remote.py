"""A backend that runs in the GPU's process, as a worker sees it."""

import socket
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, Final, NamedTuple

from alexserve.engine.backends.channel import Channel
from alexserve.engine.backends.interface import Backend, ModelOutput, Passes, Prepared
from alexserve.errors import InferenceFailed
from alexserve.images.preprocessing import Pixels
from alexserve.manifest import Manifest
from alexserve.options import CropCount, Precision

_IMAGES_PER_MESSAGE: Final = 8
"""The GPU's process joins messages into full batches. A worker that sent all its images at once would then be idle."""


class ModelSource(NamedTuple):
    folder: Path
    manifest: Manifest
    precision: Precision


class RemoteBackend(Backend):
    """Sends its batches away. The rest needs no GPU, so a copy of the real backend does it, without its sessions.

    The GPU's process keeps the model for as long as any channel to it is open.
    """

    def __init__(self, door: socket.socket, source: ModelSource) -> None:
        self._door, self._source = door, source
        self._idle: deque[Channel] = deque()
        channel, self._local = self._connect()
        self._idle.append(channel)
        super().__init__(*(getattr(self._local, field.name) for field in fields(Backend)))

    def prepare(self, image: Pixels, crops: CropCount, all_cores: bool = False) -> Prepared:
        return self._local.prepare(image, crops)

    def run_batch(
        self, batch: Sequence[Prepared], passes: Passes, seeds: Sequence[int] = (), all_cores: bool = False
    ) -> list[ModelOutput]:
        outputs: list[ModelOutput | Exception] = self._ask((batch, passes, seeds))
        return [_unless_failed(output) for output in outputs]

    def batch_share(self, passes: Passes) -> float:
        return max(1 / _IMAGES_PER_MESSAGE, self._local.batch_share(passes))

    def estimated_seconds(self, passes: Passes) -> float:
        return self._local.estimated_seconds(passes)

    def _ask(self, question: object) -> Any:
        """If the process has died, ask its replacement, once."""
        try:
            with suppress(OSError):
                return self._exchange(self._free_channel(), question)
            return self._exchange(self._connect()[0], question)
        except Exception as error:
            raise InferenceFailed(f"the GPU's process did not answer: {error}") from error

    def _free_channel(self) -> Channel:
        with suppress(IndexError):
            return self._idle.pop()
        return self._connect()[0]

    def _exchange(self, channel: Channel, question: object) -> Any:
        channel.send(question)
        answer = channel.receive()
        self._idle.append(channel)
        return answer

    def _connect(self) -> tuple[Channel, Backend]:
        channel = Channel.through(self._door)
        channel.send(self._source)
        return channel, _unless_failed(channel.receive())


def _unless_failed(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
