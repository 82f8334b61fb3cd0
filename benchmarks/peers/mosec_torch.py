"""mosec + PyTorch: a stage of processes that decode, before a stage that batches for the GPU."""

import json

import numpy as np
from mosec import Server, Worker

from benchmarks.peers.common import Reply, Setup, Steps

SETUP = Setup.given()


class Decode(Worker):
    def __init__(self) -> None:
        super().__init__()
        self.steps = Steps(SETUP)

    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: bytes) -> np.ndarray:
        return np.asarray(self.steps.square(data))


class Classify(Worker):
    def __init__(self) -> None:
        super().__init__()
        import torch  # here, so that the decoders do not load it

        from benchmarks.peers.pytorch import TorchNetwork

        self.network = TorchNetwork(SETUP, "cuda" if torch.cuda.is_available() else "cpu")

    def forward(self, data: list[np.ndarray] | np.ndarray) -> list[Reply] | Reply:
        return self.network(data) if isinstance(data, list) else self.network([data])[0]

    def serialize(self, data: Reply) -> bytes:
        return json.dumps(data).encode()  # mosec's default indents, which is slower


if __name__ == "__main__":
    server = Server()
    server.append_worker(Decode, num=SETUP.decoders)
    server.append_worker(Classify, num=SETUP.workers, max_batch_size=SETUP.batch, max_wait_time=5)
    server.run()
