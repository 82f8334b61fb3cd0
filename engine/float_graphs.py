"""AlexNet in fp32 and standard operators: the stored `model.onnx`, and the same layers cut in two for serving."""

import numpy as np
from onnx import TensorProto

from alexserve.engine.graph import Graph, Weights, integers
from alexserve.engine.head import class_count, dense_layers
from alexserve.model.architecture import (
    LRN_ALPHA,
    LRN_BETA,
    LRN_BIAS,
    LRN_SIZE,
    POOL_STRIDE,
    Architecture,
)
from alexserve.model.geometry import CROP_SIZE, CROPS, PICTURE_SIZE
from alexserve.model.manifest import Preprocessing


def stored_model(architecture: Architecture, weights: Weights) -> bytes:
    """Normalised crops [N, 3, 224, 224] -> logits [N, classes]."""
    graph = Graph("crops", np.float32, ["N", 3, CROP_SIZE, CROP_SIZE])
    features = _convolutions(graph, graph.input, architecture, weights)
    dense_layers(graph, features, architecture, weights, _stored_dense, masks={})
    return graph.finish("logits", ["N", class_count(weights)])


def trunk(architecture: Architecture, preprocessing: Preprocessing, weights: Weights, crops: int) -> bytes:
    """One uint8 picture -> features [crops, F]."""
    graph = Graph("picture", np.uint8, [PICTURE_SIZE, PICTURE_SIZE, 3])
    mean, std = 255 * np.array([preprocessing.mean, preprocessing.std], np.float32).reshape(2, 1, 3, 1, 1)
    x = graph("Transpose", graph("Cast", graph.input, to=TensorProto.FLOAT), perm=[2, 0, 1])
    x = graph("Div", graph("Sub", x, mean), std)
    windows = []
    for top, left, mirrored in CROPS[:crops]:
        window = graph("Slice", x, integers(top, left), integers(top, left) + CROP_SIZE, integers(2, 3))
        if mirrored:
            window = graph("Slice", window, integers(-1), integers(-1 - CROP_SIZE), integers(3), integers(-1))
        windows.append(window)
    _convolutions(graph, graph("Concat", *windows, axis=0), architecture, weights)
    return graph.finish("features", [crops, architecture.feature_count])


def dense(graph: Graph, x: str, layer: str, weights: Weights) -> str:
    return graph("Add", graph("MatMul", x, weights[f"{layer}.weight"].T), weights[f"{layer}.bias"])


def _convolutions(graph: Graph, x: str, architecture: Architecture, weights: Weights) -> str:
    for stage in architecture.stages:
        parameters = _parameters(graph, stage.name, weights)
        x = graph("Conv", x, *parameters, strides=[stage.stride] * 2, pads=[stage.padding] * 4, group=stage.groups)
        x = graph(architecture.activation.title(), x)
        if stage.lrn:
            x = graph("LRN", x, size=LRN_SIZE, alpha=LRN_ALPHA, beta=LRN_BETA, bias=LRN_BIAS)
        if stage.pool:
            x = graph("MaxPool", x, kernel_shape=[architecture.pool_size] * 2, strides=[POOL_STRIDE] * 2)
    return graph("Flatten", x)


def _stored_dense(graph: Graph, x: str, layer: str, weights: Weights) -> str:
    return graph("Gemm", x, *_parameters(graph, layer, weights), transB=1)


def _parameters(graph: Graph, layer: str, weights: Weights) -> list[str]:
    return [graph.constant(weights[name], name) for name in (f"{layer}.weight", f"{layer}.bias")]
