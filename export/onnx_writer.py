"""The stored `model.onnx`: the whole network in standard operators, checked against PyTorch."""

from collections.abc import Sequence
from typing import Final

import numpy as np
import torch
from torch import Tensor, nn

from alexserve.engine.backends.alexnet.graphs import Mask, class_count, conv_layers, dense_layers, named_parameters
from alexserve.engine.backends.graph_builder import Graph
from alexserve.engine.backends.sessions import Session
from alexserve.errors import UnusableModel
from alexserve.images.preprocessing import CROP_SIZE, Pixels, Preprocessing
from alexserve.model.architecture import Architecture, Weights
from alexserve.model.network import normalise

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


def centre_crops(images: Sequence[Pixels], preprocessing: Preprocessing) -> Tensor:
    crops = torch.from_numpy(np.concatenate([preprocessing.cut(image, 1) for image in images]))
    return normalise(crops.permute(0, 3, 1, 2), preprocessing)


@torch.no_grad()
def require_parity(onnx_model: bytes, network: nn.Module, crops: Tensor, tolerance: float = _LOGIT_TOLERANCE) -> None:
    expected = network(crops).numpy()
    if not np.isfinite(expected).all():
        raise UnusableModel("the weights give NaN or infinite outputs: did their training diverge?")
    difference = np.abs(Session(onnx_model, "cpu")(crops.contiguous().numpy())[0] - expected).max()
    if not difference <= tolerance * max(1, np.abs(expected).max()):
        raise UnusableModel(f"the ONNX model's logits differ from PyTorch's by {difference:.2g}")
