"""Running an ONNX graph to see the values inside it."""

import math
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, NodeProto

from alexserve.engine.backends.graph_builder import Graph, needed_nodes, subgraph
from alexserve.engine.backends.sessions import ONLY_FATAL_MESSAGES, Session

Shapes = dict[str, tuple[int, ...]]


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
    """The shapes of these values and of the constants. Shape inference gives up on many real graphs, so run it."""
    graph = Graph.with_input_of(model, prefix="shapes/")
    graph.copy(needed_nodes(model, values))
    probe = graph.fetch([graph("Shape", name) for name in values])
    measured = Session(probe.SerializeToString(), "cpu")(example)
    constants = {name: tuple(tensor.dims) for name, tensor in graph.source.items()}
    return constants | {name: tuple(map(int, shape)) for name, shape in zip(values, measured, strict=True)}


def multiplications(model: ModelProto, example: np.ndarray) -> dict[str, int]:
    """For one image, by the output of each convolution and matrix product."""
    nodes = [node for node in model.graph.node if node.op_type in ("Conv", "MatMul", "Gemm")]
    if not nodes:
        return {}
    shapes = shapes_in(model, list({name for node in nodes for name in (*node.input[:2], node.output[0])}), example)

    def for_each_output(node: NodeProto) -> int:
        return math.prod(shapes[node.input[1]][1:]) if node.op_type == "Conv" else shapes[node.input[0]][-1]

    return {node.output[0]: math.prod(shapes[node.output[0]]) * for_each_output(node) // len(example) for node in nodes}
