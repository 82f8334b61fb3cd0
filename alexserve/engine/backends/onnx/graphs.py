"""The graphs that are served, derived from a `model.onnx` in standard form.

In standard form, the network ends in these named values, so it can be cut into a body and a head:

    crops -> ... -> feature_map -> (mean of each channel) -> features -> (head.weight, head.bias) -> logits

Only a network that ends in average pooling has a feature map. If its last layer is not dense, its features are its
logits, and there is no head.
"""

from typing import Final

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from alexserve.engine.backends.graph_builder import Graph, Shape, needed_nodes
from alexserve.images.preprocessing import Preprocessing

CROPS, FEATURE_MAP, FEATURES, LOGITS = "crops", "feature_map", "features", "logits"
HEAD: Final = ("head.weight", "head.bias")


def body(stored: ModelProto, preprocessing: Preprocessing) -> ModelProto:
    """uint8 crops [N, side, side, 3] -> features [N, channels], and any feature map [N, channels, rows, columns]."""
    shape: Shape = [fixed_batch_size(stored) or "N", preprocessing.crop, preprocessing.crop, 3]
    graph = Graph("pixels", np.uint8, shape, stored, prefix="body/")
    graph.rename(graph.normalise(graph.input, preprocessing), CROPS)
    outputs = [FEATURES, FEATURE_MAP] if has_feature_map(stored) else [FEATURES]
    graph.copy(needed_nodes(stored, outputs))
    graph.model.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs)
    return graph.model


def head(stored: ModelProto) -> bytes:
    """Features [images, passes, crops, channels] -> logits [images, passes, crops, classes]."""
    parameters = {each.name: numpy_helper.to_array(each) for each in stored.graph.initializer if each.name in HEAD}
    graph = Graph(FEATURES, np.float32, [None] * 4)
    if parameters:
        weight, bias = (parameters[name] for name in HEAD)
        logits = graph("Add", graph("MatMul", graph.input, weight), bias)
    else:
        logits = graph("Identity", graph.input)
    graph.add_output(LOGITS, logits, [None] * 4)
    return graph.serialise()


def in_fp16(model: ModelProto) -> ModelProto:
    from onnxruntime.transformers.float16 import convert_float_to_float16  # only here, as it adds to sys.path

    converted: ModelProto = convert_float_to_float16(model, keep_io_types=True)
    return converted


def has_feature_map(model: ModelProto) -> bool:
    return any(FEATURE_MAP in node.output for node in model.graph.node)


def fixed_batch_size(model: ModelProto) -> int | None:
    return model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or None
