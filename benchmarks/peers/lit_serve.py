"""LitServe, with batching and its fast queue: ONNX Runtime on a CPU, or PyTorch in fp16 on a GPU."""

import base64
import os
from collections.abc import Callable
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import litserve
import numpy as np

from benchmarks.peers.common import Reply, Setup, Steps

SETUP = Setup.given()
Network = Callable[[np.ndarray], np.ndarray]


def in_onnx_runtime(steps: Steps, _device: str) -> Network:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = SETUP.threads
    session = onnxruntime.InferenceSession(SETUP.onnx_file, options, ["CPUExecutionProvider"])
    mean, scale = steps.mean[:, None, None], 1 / steps.std[:, None, None]

    def run(crops: np.ndarray) -> np.ndarray:
        x = np.ascontiguousarray(crops.transpose(0, 3, 1, 2), np.float32)
        x -= mean
        x *= scale
        return session.run(None, {"crops": x})[0]

    return run


def in_pytorch(steps: Steps, device: str) -> Network:
    """For torchvision's architecture."""
    import torch
    import torchvision

    from alexserve.manifest import weights_in

    weights = [torch.tensor(weight) for weight in weights_in(Path(SETUP.onnx_file).read_bytes()).values()]
    network = torchvision.models.alexnet(num_classes=len(weights[-1])).eval()
    network.load_state_dict(dict(zip(network.state_dict(), weights, strict=True)))
    dtype = torch.float32 if device == "cpu" else torch.float16
    network.to(device, dtype, memory_format=torch.channels_last)
    mean, std = (torch.tensor(values, dtype=dtype, device=device) for values in (steps.mean, steps.std))
    torch.set_num_threads(SETUP.threads)

    @torch.inference_mode()
    def run(crops: np.ndarray) -> np.ndarray:
        x = (torch.from_numpy(crops).to(device).to(dtype) - mean) / std
        return network(x.permute(0, 3, 1, 2)).float().cpu().numpy()

    return run


class Classify(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.steps = Steps(SETUP)
        self.network = (in_pytorch if SETUP.runtime == "PyTorch" else in_onnx_runtime)(self.steps, device)

    def decode_request(self, request: dict[str, str]) -> np.ndarray:
        return self.steps.crops(base64.b64decode(request["image"]))

    def batch(self, inputs: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(inputs)

    def predict(self, crops: np.ndarray) -> list[Reply] | Reply:
        replies = self.steps.replies(self.network(crops))
        return replies if SETUP.batch > 1 else replies[0]


if __name__ == "__main__":
    api = Classify(max_batch_size=SETUP.batch, batch_timeout=0.002 * (SETUP.batch > 1))
    accelerator = "auto" if SETUP.runtime == "PyTorch" else "cpu"
    server = litserve.LitServer(api, accelerator, 1, SETUP.workers, timeout=False, fast_queue=True)
    server.run("127.0.0.1", SETUP.port, log_level="error", generate_client_file=False)
