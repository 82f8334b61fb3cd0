"""Running an ONNX graph to see the values inside it."""

import math
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto

from alexserve.engine.backends.graph_builder import Graph, needed_nodes, subgraph
from alexserve.engine.backends.sessions import ONLY_FATAL_MESSAGES, Session

Shapes = dict[str, tuple[int, ...]]

# The operand whose shape gives the length of each sum.
_CONVOLUTIONS: Final = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}
_PRODUCTS: Final = dict.fromkeys(["Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"], 0)


def session_for(model: ModelProto, values: Sequence[str]) -> Session:
    return Session(subgraph(model, values).SerializeToString(), "cpu")


def simplified(model: ModelProto) -> ModelProto:
    """Fold constants and batch norms, and cancel transposes. The basic level adds no operators of its own."""
    with TemporaryDirectory() as scratch:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(Path(scratch, "simplified.onnx"))
        options.log_severity_level, options.intra_op_num_threads = ONLY_FATAL_MESSAGES, 1
        onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=["EliminateDropout"]
        )
        return onnx.load(options.optimized_model_filepath)


def shapes_in(model: ModelProto, values: Sequence[str], example: np.ndarray) -> Shapes:
    """Shape inference gives up on many real graphs, so this runs the graph."""
    graph = Graph.with_input_of(model, prefix="shapes/")
    graph.copy(needed_nodes(model, values))
    probe = graph.fetch([graph("Shape", name) for name in values])
    measured = Session(probe.SerializeToString(), "cpu")(example)
    return {name: tuple(map(int, shape)) for name, shape in zip(values, measured, strict=True)}


def multiplications(model: ModelProto, example: np.ndarray) -> dict[str, int]:
    """For one image, by the output of each convolution and matrix product."""
    positions = _CONVOLUTIONS | _PRODUCTS
    operands = [(node, node.input[positions[node.op_type]]) for node in model.graph.node if node.op_type in positions]
    names = {name for node, operand in operands for name in (operand, node.output[0])}
    shapes, counts = shapes_in(model, list(names), example) if names else {}, {}
    for node, operand in operands:
        length = math.prod(shapes[operand][1:]) if node.op_type in _CONVOLUTIONS else shapes[operand][-1]
        counts[node.output[0]] = math.prod(shapes[node.output[0]]) * length // len(example)
    return counts
