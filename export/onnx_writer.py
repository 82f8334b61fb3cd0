"""The stored `model.onnx`: the whole network in standard operators, checked against PyTorch."""

from typing import Final

import numpy as np
import torch
from torch import Tensor

from alexserve.engine.backends.alexnet.graphs import Mask, class_count, conv_layers, dense_layers, named_parameters
from alexserve.engine.backends.graph_builder import Graph
from alexserve.engine.backends.sessions import Session
from alexserve.errors import UnusableModel
from alexserve.images.preprocessing import CROP_SIZE
from alexserve.model.architecture import Architecture, Weights
from alexserve.model.network import AlexNet

_LOGIT_TOLERANCE: Final = 1e-4  # relative to the largest logit


def stored_model(architecture: Architecture, weights: Weights) -> bytes:
    """Normalised crops [N, 3, 224, 224] -> logits [N, classes]."""
    graph = Graph("crops", np.float32, ["N", 3, CROP_SIZE, CROP_SIZE])
    features = graph("Flatten", conv_layers(graph, graph.input, architecture, weights))
    logits = dense_layers(graph, features, architecture, weights, _stored_dense, masks={})
    graph.add_output("logits", logits, ["N", class_count(weights)])
    return graph.serialise()


def _stored_dense(graph: Graph, x: str, layer: str, weights: Weights, _mask: Mask | None) -> str:
    return graph("Gemm", x, *named_parameters(graph, layer, weights), transB=1)


@torch.no_grad()
def require_parity(onnx_model: bytes, network: AlexNet, crops: Tensor) -> None:
    expected = network(crops).numpy()
    if not np.isfinite(expected).all():
        raise UnusableModel("the weights give NaN or infinite outputs: did their training diverge?")
    difference = np.abs(Session(onnx_model, "cpu")(crops.contiguous().numpy())[0] - expected).max()
    if not difference <= _LOGIT_TOLERANCE * max(1, np.abs(expected).max()):
        raise UnusableModel(f"the ONNX model's logits differ from PyTorch's by {difference:.2g}")
