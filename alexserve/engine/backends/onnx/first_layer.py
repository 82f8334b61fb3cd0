"""Rewriting the first convolution to suit int8."""

import math
from typing import Final

import numpy as np
from onnx import ModelProto, numpy_helper

from alexserve.engine.backends.graph_builder import Graph, attributes_of, integers, subgraph
from alexserve.engine.backends.onnx.graphs import CROPS, fixed_batch_size
from alexserve.engine.backends.quantisation import regroup_kernels
from alexserve.images.preprocessing import Preprocessing

BLOCKS, BLOCKS_IN_UINT8 = "blocks", "blocks_in_uint8"
_PLAIN: Final = {"auto_pad": b"NOTSET", "dilations": [1, 1], "group": 1}


def on_pixel_blocks(body: ModelProto, preprocessing: Preprocessing) -> ModelProto:
    """Give a strided first convolution raw pixels, which are exact in uint8. Any other body is returned as it is.

    Three channels leave vector units idle, so each stride x stride block of pixels becomes one position.
    """
    graph, side = Graph.with_input_of(body, prefix="blocks/"), preprocessing.crop
    first, *others = (node for node in body.graph.node if CROPS in node.input)
    if others or first.op_type != "Conv" or not all(name in graph.source for name in first.input[1:]):
        return body
    weight, *biases = (numpy_helper.to_array(graph.source[name]) for name in first.input[1:])
    options = attributes_of(first)
    kernel, pads, block = weight.shape[2], options.get("pads", [0] * 4), options.get("strides", [1])[0]
    is_square = weight.shape[1:] == (3, kernel, kernel) and pads[::2] == pads[1::2]
    is_plain = all(options.get(name, value) == value for name, value in _PLAIN.items())
    if not (is_square and is_plain and block > 1 and options["strides"][1] == block):
        return body
    kernel_blocks = math.ceil(kernel / block)
    blocks = (side + pads[0] + pads[2] - kernel) // block + kernel_blocks
    before, after = pads[0], blocks * block - side - pads[0]
    if after < 0:
        return body

    mean, std = 255 * np.array([preprocessing.mean, preprocessing.std], np.float32)
    x, count = graph.input, fixed_batch_size(body) or 1
    for axis, length in [(2, side), (1, blocks * block)]:
        shapes = [(count, length, size, 3) if axis == 2 else (count, size, length, 3) for size in (before, after)]
        start, end = (np.full(shape, np.rint(mean), np.uint8) for shape in shapes)
        x = graph("Concat", start, x, end, axis=axis)
    x = graph("Transpose", graph("Reshape", x, integers(-1, block, blocks, 3 * block)), perm=[0, 2, 1, 3])
    x = graph("Transpose", graph("Reshape", x, integers(count, blocks, blocks, -1)), perm=[0, 3, 1, 2])
    x = graph.rename(graph.cast(graph.rename(x, BLOCKS_IN_UINT8), np.float32), BLOCKS)

    weight = weight / std[:, None, None]
    bias = sum(biases, -weight.sum(axis=(2, 3)) @ mean)
    graph.rename(graph("Conv", x, regroup_kernels(weight, block), bias), first.output[0])
    graph.copy(node for node in body.graph.node if node.output[0] != first.output[0])
    return subgraph(graph.model, [output.name for output in body.graph.output])
