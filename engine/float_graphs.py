"""AlexNet in floats and standard operators: the stored `model.onnx`, and the same layers cut in two for serving."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from alexserve.engine.graph import Graph, Weights, integers
from alexserve.engine.head import Mask, class_count, dense_layers
from alexserve.model.architecture import (
    FINAL_MAP_SIZE,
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
    features = graph("Flatten", _convolutions(graph, graph.input, architecture, weights))
    logits = dense_layers(graph, features, architecture, weights, _stored_dense, masks={})
    graph.add_output("logits", logits, ["N", class_count(weights)])
    return graph.finish()


def trunk(
    architecture: Architecture, preprocessing: Preprocessing, weights: Weights, crops: int, pictures: int = 1
) -> bytes:
    """uint8 pictures -> what `end_trunk` says, computed in the type of the weights."""
    graph, dtype = Graph("pictures", np.uint8, [pictures, PICTURE_SIZE, PICTURE_SIZE, 3]), weights["conv1.bias"].dtype
    mean, std = 255 * np.array([preprocessing.mean, preprocessing.std], np.float32).reshape(2, 1, 3, 1, 1)
    x = graph("Transpose", graph.cast(graph.input, np.float32), perm=[0, 3, 1, 2])
    x = graph.cast(graph("Div", graph("Sub", x, mean), std), dtype)
    windows = []
    for top, left, mirrored in CROPS[:crops]:
        window = graph("Slice", x, integers(top, left), integers(top, left) + CROP_SIZE, integers(2, 3))
        if mirrored:
            window = graph("Slice", window, integers(-1), integers(-1 - CROP_SIZE), integers(3), integers(-1))
        windows.append(window)
    x = graph("Reshape", graph("Concat", *windows, axis=1), integers(-1, 3, CROP_SIZE, CROP_SIZE))
    maps = _convolutions(graph, x, architecture, weights)
    return end_trunk(graph, maps, architecture, (pictures, crops), lambda value: value, dtype)


def end_trunk(
    graph: Graph,
    maps: str,
    architecture: Architecture,
    counts: tuple[int, int],
    to_float: Callable[[str], str],
    dtype: DTypeLike = np.float32,
) -> bytes:
    """The last feature maps -> features [pictures, 1, crops, F], and float32 peaks [pictures, crops, channels]."""
    pictures, crops = counts
    shape = [pictures, 1, crops, architecture.feature_count]
    graph.add_output("features", to_float(graph("Reshape", maps, integers(*shape))), shape, dtype)
    shape = [pictures, crops, architecture.stages[-1].width]
    peaks = graph("Reshape", graph("MaxPool", maps, kernel_shape=[FINAL_MAP_SIZE] * 2), integers(*shape))
    graph.add_output("peaks", graph.cast(to_float(peaks), np.float32), shape)
    return graph.finish()


def dense(graph: Graph, x: str, layer: str, weights: Weights, mask: Mask | None) -> str:
    weight, bias = weights[f"{layer}.weight"], weights[f"{layer}.bias"]
    if mask:
        x = graph("Mul", x, graph.cast(mask.kept, weight.dtype))
    x = graph("MatMul", x, weight.T)
    return graph("Add", graph("Mul", x, graph.cast(mask.boost, weight.dtype)) if mask and mask.boost else x, bias)


def _convolutions(graph: Graph, x: str, architecture: Architecture, weights: Weights) -> str:
    for stage in architecture.stages:
        parameters = _parameters(graph, stage.name, weights)
        x = graph("Conv", x, *parameters, strides=[stage.stride] * 2, pads=[stage.padding] * 4, group=stage.groups)
        x = graph(architecture.activation.title(), x)
        if stage.lrn:
            x = graph("LRN", x, size=LRN_SIZE, alpha=LRN_ALPHA, beta=LRN_BETA, bias=LRN_BIAS)
        if stage.pool:
            x = graph("MaxPool", x, kernel_shape=[architecture.pool_size] * 2, strides=[POOL_STRIDE] * 2)
    return x


def _stored_dense(graph: Graph, x: str, layer: str, weights: Weights, _mask: Mask | None) -> str:
    return graph("Gemm", x, *_parameters(graph, layer, weights), transB=1)


def _parameters(graph: Graph, layer: str, weights: Weights) -> list[str]:
    return [graph.constant(weights[name], name) for name in (f"{layer}.weight", f"{layer}.bias")]
