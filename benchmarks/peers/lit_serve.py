"""LitServe, with batching and its fast queue: ONNX Runtime on a CPU, or PyTorch in fp16 on a GPU."""

import base64
import os
from collections.abc import Callable, Sequence

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import litserve
import numpy as np

from benchmarks.peers.common import Reply, Setup, Steps

SETUP = Setup.given()
Network = Callable[[Sequence[np.ndarray]], list[Reply]]


def in_onnx_runtime(steps: Steps) -> Network:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = SETUP.threads
    session = onnxruntime.InferenceSession(SETUP.onnx_file, options, ["CPUExecutionProvider"])
    mean, scale = steps.mean[:, None, None], 1 / steps.std[:, None, None]

    def run(crops: Sequence[np.ndarray]) -> list[Reply]:
        x = np.ascontiguousarray(np.concatenate(crops).transpose(0, 3, 1, 2), np.float32)
        x -= mean
        x *= scale
        return steps.replies(session.run(None, {"crops": x})[0])

    return run


class Classify(litserve.LitAPI):
    network: Network

    def setup(self, device: str) -> None:
        self.steps = Steps(SETUP)
        if SETUP.runtime == "PyTorch":
            from benchmarks.peers.pytorch import TorchNetwork

            self.network = TorchNetwork(SETUP, device)
        else:
            self.network = in_onnx_runtime(self.steps)

    def decode_request(self, request: dict[str, str]) -> np.ndarray:
        file = base64.b64decode(request["image"])
        return np.asarray(self.steps.square(file)) if SETUP.runtime == "PyTorch" else self.steps.crops(file)

    def batch(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return inputs

    def predict(self, inputs: list[np.ndarray] | np.ndarray) -> list[Reply] | Reply:
        return self.network(inputs) if isinstance(inputs, list) else self.network([inputs])[0]


if __name__ == "__main__":
    api = Classify(max_batch_size=SETUP.batch, batch_timeout=0.002 * (SETUP.batch > 1))
    accelerator = "auto" if SETUP.runtime == "PyTorch" else "cpu"
    server = litserve.LitServer(api, accelerator, 1, SETUP.workers, timeout=False, fast_queue=True)
    server.run("127.0.0.1", SETUP.port, log_level="error", generate_client_file=False)
