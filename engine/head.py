"""The dense layers, at either precision. Dropout masks are inputs, as ONNX Runtime deletes Dropout nodes."""

from collections.abc import Callable, Mapping

import numpy as np

from alexserve.engine.graph import Graph, Weights
from alexserve.model.architecture import DENSE_LAYERS, Architecture

Dense = Callable[[Graph, str, str, Weights], str]
"""Adds the named layer, without its activation, on top of a value."""


def head(architecture: Architecture, weights: Weights, dense: Dense) -> bytes:
    """[pictures, 1, rows, F] and two masks [pictures, samples, 1, width] -> [pictures, samples, rows, classes].

    Broadcasting makes the samples, so whatever comes before the first mask runs only once.
    """
    graph = Graph("features", np.float32, ["pictures", 1, "rows", architecture.feature_count])
    masks = {
        layer: graph.add_input(f"{layer}.mask", np.float32, ["pictures or 1", "samples", 1, width])
        for layer, width in architecture.dropped_inputs.items()
    }
    dense_layers(graph, graph.input, architecture, weights, dense, masks)
    return graph.finish("logits", ["pictures", "samples", "rows", class_count(weights)])


def dense_layers(
    graph: Graph, x: str, architecture: Architecture, weights: Weights, dense: Dense, masks: Mapping[str, str]
) -> None:
    for layer in DENSE_LAYERS:
        x = dense(graph, graph("Mul", x, masks[layer]) if layer in masks else x, layer, weights)
        if layer != DENSE_LAYERS[-1]:
            x = graph(architecture.activation.title(), x)


def class_count(weights: Weights) -> int:
    return len(weights[f"{DENSE_LAYERS[-1]}.bias"])
