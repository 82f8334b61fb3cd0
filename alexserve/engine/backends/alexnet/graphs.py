"""AlexNet as two ONNX graphs: the convolutions and the head. `int8_graphs` has the int8 form of their layers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from alexserve.engine.backends.graph_builder import Graph, integers
from alexserve.images.preprocessing import CROP_SIZE, CROPS, IMAGE_SIZE, Preprocessing
from alexserve.model.architecture import (
    DENSE_LAYERS,
    FINAL_MAP_SIZE,
    LRN_ALPHA,
    LRN_BETA,
    LRN_BIAS,
    LRN_SIZE,
    POOL_STRIDE,
    Architecture,
    Weights,
)


class Mask(NamedTuple):
    keep: str
    """uint8: 1 for each input that is kept, 0 for each that is dropped."""
    scale: str | None
    """The factor for the kept inputs: 1 / (1 - p) under dropout."""


Dense = Callable[[Graph, str, str, Weights, Mask | None], str]
"""Appends the named dense layer, without its activation, and returns its output."""


def head(architecture: Architecture, weights: Weights, dense: Dense, dtype: DTypeLike = np.float32) -> bytes:
    """Features [images, 1, crops, F], and the inputs from `masks.masks` -> logits [images, passes, crops, classes].

    Masks are inputs, because ONNX Runtime deletes Dropout nodes. The passes come from broadcasting, so everything
    before the first mask runs only once.
    """
    graph = Graph("features", dtype, ["images", 1, "crops", architecture.feature_count])
    scale = graph.add_input("scale", np.float32, [1, None, 1, 1])
    masks = {
        layer: Mask(
            graph.add_input(f"{layer}.keep", np.uint8, [None, None, 1, None]),
            scale if layer in architecture.dropped_inputs else None,
        )
        for layer in masked_layers(architecture)
    }
    logits = graph.cast(dense_layers(graph, graph.input, architecture, weights, dense, masks), np.float32)
    graph.add_output("logits", logits, ["images", "passes", "crops", class_count(weights)])
    return graph.serialise()


def masked_layers(architecture: Architecture) -> list[str]:
    """The layers with dropout, and the first one, whose inputs are masked for heat maps."""
    return sorted({DENSE_LAYERS[0], *architecture.dropped_inputs})


def dense_layers(
    graph: Graph, x: str, architecture: Architecture, weights: Weights, dense: Dense, masks: dict[str, Mask]
) -> str:
    for layer in DENSE_LAYERS:
        x = dense(graph, x, layer, weights, masks.get(layer))
        if layer != DENSE_LAYERS[-1]:
            x = graph(architecture.activation.title(), x)
    return x


def class_count(weights: Weights) -> int:
    return len(weights[f"{DENSE_LAYERS[-1]}.bias"])


def convolutions(architecture: Architecture, preprocessing: Preprocessing, weights: Weights, crops: int) -> bytes:
    """Build the fp32 graph for one uint8 image. See `end_convolutions` for its outputs."""
    graph = Graph("images", np.uint8, [1, IMAGE_SIZE, IMAGE_SIZE, 3])
    maps = conv_layers(
        graph, cut_crops(graph, graph.normalise(graph.input, preprocessing), crops), architecture, weights
    )
    return end_convolutions(graph, maps, architecture, (1, crops), lambda value: value)


def cut_crops(graph: Graph, images: str, crops: int) -> str:
    """[images, 3, 256, 256] -> [images * crops, 3, 224, 224]"""
    windows = []
    for top, left, mirrored in CROPS[:crops]:
        window = graph("Slice", images, integers(top, left), integers(top, left) + CROP_SIZE, integers(2, 3))
        if mirrored:
            window = graph("Slice", window, integers(-1), integers(-1 - CROP_SIZE), integers(3), integers(-1))
        windows.append(window)
    return graph("Reshape", graph("Concat", *windows, axis=1), integers(-1, 3, CROP_SIZE, CROP_SIZE))


def end_convolutions(
    graph: Graph,
    maps: str,
    architecture: Architecture,
    counts: tuple[int, int],
    to_float: Callable[[str], str],
    dtype: DTypeLike = np.float32,
) -> bytes:
    """Add the outputs: features [images, 1, crops, F], and float32 max-pooled features [images, crops, channels]."""
    images, crops = counts
    shape = [images, 1, crops, architecture.feature_count]
    graph.add_output("features", to_float(graph("Reshape", maps, integers(*shape))), shape, dtype)
    shape = [images, crops, architecture.stages[-1].width]
    pooled_features = graph("Reshape", graph("MaxPool", maps, kernel_shape=[FINAL_MAP_SIZE] * 2), integers(*shape))
    graph.add_output("pooled_features", graph.cast(to_float(pooled_features), np.float32), shape)
    return graph.serialise()


def dense(graph: Graph, x: str, layer: str, weights: Weights, mask: Mask | None) -> str:
    weight, bias = weights[f"{layer}.weight"], weights[f"{layer}.bias"]
    if mask:
        x = graph("Mul", x, graph.cast(mask.keep, weight.dtype))
    x = graph("MatMul", x, weight.T)
    return graph("Add", graph("Mul", x, graph.cast(mask.scale, weight.dtype)) if mask and mask.scale else x, bias)


def conv_layers(graph: Graph, x: str, architecture: Architecture, weights: Weights, pool_first: bool = False) -> str:
    """`pool_first` pools before the bias and the activation. The result is the same, from a quarter of the values."""
    pool = partial(graph, "MaxPool", kernel_shape=[architecture.pool_size] * 2, strides=[POOL_STRIDE] * 2)
    for stage in architecture.stages:
        convolve = partial(graph, "Conv", strides=[stage.stride] * 2, pads=[stage.padding] * 4, group=stage.groups)
        activation = partial(graph, architecture.activation.title())
        if pool_first and not stage.lrn:
            x = convolve(x, weights[f"{stage.name}.weight"])
            x = activation(graph("Add", pool(x) if stage.pool else x, weights[f"{stage.name}.bias"][:, None, None]))
            continue
        x = activation(convolve(x, *named_parameters(graph, stage.name, weights)))
        if stage.lrn:
            x = graph("LRN", x, size=LRN_SIZE, alpha=LRN_ALPHA, beta=LRN_BETA, bias=LRN_BIAS)
        if stage.pool:
            x = pool(x)
    return x


def named_parameters(graph: Graph, layer: str, weights: Weights) -> list[str]:
    return [graph.constant(weights[name], name) for name in (f"{layer}.weight", f"{layer}.bias")]
