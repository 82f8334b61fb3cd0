"""The peer: mosec + OpenVINO on a model folder's `model.onnx`, with one single-threaded worker for each CPU.

It gets what its own docs offer: dynamic batching, OpenVINO's default precision for the CPU, and uint8 input with
the normalising done inside the graph.
"""

import json
import os
from io import BytesIO
from pathlib import Path

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import numpy as np
import openvino
from mosec import Server, Worker
from numpy.typing import NDArray
from openvino.preprocess import PrePostProcessor
from PIL import Image

FOLDER = Path(os.environ["PEER_MODEL"])
CROPS = int(os.environ["PEER_CROPS"])
PASSES = int(os.environ["PEER_PASSES"])  # stands in for dropout samples, and is spared drawing their masks
BATCH = int(os.environ["PEER_BATCH"])

Reply = dict[str, list[dict[str, str | float]]]


class Classify(Worker):
    def __init__(self) -> None:
        super().__init__()
        manifest = json.loads((FOLDER / "manifest.json").read_bytes())
        self.labels = manifest["labels"]
        mean, std = (255 * np.array(manifest["preprocessing"][key]) for key in ("mean", "std"))
        core = openvino.Core()
        steps = PrePostProcessor(core.read_model(FOLDER / "model.onnx"))
        steps.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
        steps.input().model().set_layout(openvino.Layout("NCHW"))
        steps.input().preprocess().convert_element_type(openvino.Type.f32).mean(mean.tolist()).scale(std.tolist())
        # Pinned, every worker would choose the same core.
        self.network = core.compile_model(
            steps.build(), "CPU", {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
        )

    def deserialize(self, data: bytes) -> NDArray[np.uint8]:
        image = Image.open(BytesIO(data)).convert("RGB")
        width, height = (256 * side // min(image.size) for side in image.size)
        left, top = round((width - 256) / 2), round((height - 256) / 2)
        square = image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + 256, top + 256))
        places = [(16, 16), (0, 0), (32, 0), (0, 32), (32, 32)][:CROPS]
        views = [square.crop((x, y, x + 224, y + 224)) for x, y in places]
        if CROPS == 10:
            views += [view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for view in views]
        return np.tile(np.array(views), (PASSES, 1, 1, 1))

    def forward(self, data: list[NDArray[np.uint8]] | NDArray[np.uint8]) -> list[Reply] | Reply:
        logits = self.network(np.concatenate(data) if BATCH > 1 else data, share_inputs=True)[0]
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        means = (powers / powers.sum(axis=1, keepdims=True)).reshape(-1, PASSES * CROPS, len(self.labels)).mean(axis=1)
        replies: list[Reply] = [
            {"predictions": [{"label": self.labels[i], "probability": float(row[i])} for i in np.argsort(-row)[:5]]}
            for row in means
        ]
        return replies if BATCH > 1 else replies[0]


if __name__ == "__main__":
    server = Server()
    server.append_worker(Classify, num=int(os.environ["PEER_WORKERS"]), max_batch_size=BATCH, max_wait_time=2)
    server.run()
