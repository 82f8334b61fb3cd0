"""A worker's side of the GPU's process. The test plays that process, so that it can die at a chosen moment."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from alexserve.engine.backends.channel import Channel
from alexserve.engine.backends.interface import Passes
from alexserve.engine.backends.remote import ModelSource, RemoteBackend
from alexserve.engine.loading import load_backend
from alexserve.errors import InferenceFailed
from alexserve.manifest import read_manifest
from tests.support.tiny_model import write_tiny_model


def test_a_batch_is_tried_twice_whether_or_not_a_channel_was_free(tmp_path):
    folder = write_tiny_model(tmp_path / "tiny", "ab")
    source = ModelSource(folder, read_manifest(folder), "fp32")
    local, (door, inside) = load_backend(source, "cpu"), socket.socketpair()
    inside.settimeout(5)
    arrivals = Channel.arriving_at(inside)

    def accept():
        (channel := next(arrivals)).receive()
        channel.send(local)
        return channel

    with ThreadPoolExecutor(2) as worker, door, inside, ExitStack() as crash:
        crash.callback((held := []).clear)  # a channel closes when it is dropped
        connecting = worker.submit(RemoteBackend, door, source)
        held.append(accept())
        backend = connecting.result()
        doomed = worker.submit(backend.run_batch, ["doomed"], Passes(1))
        held[0].receive()  # the only channel is now busy

        lucky = worker.submit(backend.run_batch, ["lucky"], Passes(1))
        accept().receive()
        held.append(accept())
        assert held[1].receive()[0] == ["lucky"]
        held[1].send(["answer"])
        assert lucky.result() == ["answer"]

        crash.close()
        assert accept().receive()[0] == ["doomed"]
        with pytest.raises(InferenceFailed, match="did not answer"):
            doomed.result()
