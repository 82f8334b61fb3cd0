"""mosec + OpenVINO: dynamic batching, OpenVINO's default precision, and uint8 input normalised inside the graph."""

import os

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import numpy as np
import openvino
from mosec import Server, Worker
from numpy.typing import NDArray
from openvino.preprocess import PrePostProcessor

from benchmarks.peers.common import Reply, Setup, Steps

SETUP = Setup.given()


class Classify(Worker):
    def __init__(self) -> None:
        super().__init__()
        self.steps, core = Steps(SETUP), openvino.Core()
        graph = PrePostProcessor(core.read_model(SETUP.onnx_file))
        graph.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
        graph.input().model().set_layout(openvino.Layout("NCHW"))
        pixels = graph.input().preprocess().convert_element_type(openvino.Type.f32)
        pixels.mean(self.steps.mean.tolist()).scale(self.steps.std.tolist())
        # With CPU pinning, every worker would choose the same core.
        options = {"INFERENCE_NUM_THREADS": SETUP.threads, "ENABLE_CPU_PINNING": False}
        self.network = core.compile_model(graph.build(), "CPU", options)

    def deserialize(self, data: bytes) -> NDArray[np.uint8]:
        return self.steps.crops(data)

    def forward(self, data: list[NDArray[np.uint8]] | NDArray[np.uint8]) -> list[Reply] | Reply:
        logits = self.network(np.concatenate(data) if SETUP.batch > 1 else data, share_inputs=True)[0]
        replies = self.steps.replies(logits)
        return replies if SETUP.batch > 1 else replies[0]


if __name__ == "__main__":
    server = Server()
    server.append_worker(Classify, num=SETUP.workers, max_batch_size=SETUP.batch, max_wait_time=2)
    server.run()
