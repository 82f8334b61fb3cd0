"""The dense layers, at any precision. Masks are inputs, as ONNX Runtime deletes Dropout nodes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from alexserve.engine.graph import Graph, Weights
from alexserve.model.architecture import DENSE_LAYERS, Architecture


class Mask(NamedTuple):
    kept: str
    """uint8: 1 for each input that takes part."""
    boost: str | None
    """What those are multiplied by."""


Dense = Callable[[Graph, str, str, Weights, Mask | None], str]
"""Adds the named layer, without its activation, on top of a value."""


def head(architecture: Architecture, weights: Weights, dense: Dense, dtype: DTypeLike = np.float32) -> bytes:
    """Features [pictures, 1, crops, F], and what `masks` makes -> logits [pictures, passes, crops, classes].

    Broadcasting makes the passes, so whatever comes before the first mask runs only once.
    """
    graph = Graph("features", dtype, ["pictures", 1, "crops", architecture.feature_count])
    boost = graph.add_input("boost", np.float32, [1, None, 1, 1])
    masks = {
        layer: Mask(
            graph.add_input(f"{layer}.kept", np.uint8, [None, None, 1, None]),
            boost if layer in architecture.dropped_inputs else None,
        )
        for layer in masked_layers(architecture)
    }
    logits = graph.cast(dense_layers(graph, graph.input, architecture, weights, dense, masks), np.float32)
    graph.add_output("logits", logits, ["pictures", "passes", "crops", class_count(weights)])
    return graph.finish()


def masked_layers(architecture: Architecture) -> list[str]:
    """Those with dropout, and the first, whose inputs a heat map blanks."""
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
