"""Finding the parts at the end of a classifier: a softmax, the last dense layer, its dropout and the pooling."""

from typing import Final, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from alexserve.engine.backends.graph_builder import attributes_of
from alexserve.engine.backends.interface import Floats
from alexserve.errors import UnusableModel
from alexserve.export.imported.probing import shapes_in

_PASS_THROUGH: Final = {"Cast", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_POOLING: Final = {"AveragePool", "GlobalAveragePool", "ReduceMean"}
_TAIL_OPERATORS: Final = _PASS_THROUGH | _POOLING | {"Add", "Conv", "Gemm", "LogSoftmax", "MatMul", "Softmax"}


class Tail(NamedTuple):
    features: str
    """The input of the last dense layer. Without one, the logits."""
    width: int
    dense: tuple[Floats, Floats] | None
    """The weights, [features, classes], and the bias."""
    dropout: float
    feature_map: str | None
    """The square grid that `features` is the mean of."""
    channels_last: bool
    had_softmax: bool


def vector_length(shape: tuple[int, ...], batch: int) -> int | None:
    """None unless the value has one vector for each image, such as [batch, 1000] or [batch, 1000, 1, 1]."""
    sizes = [size for size in shape if size != 1]
    if batch > 1 and sizes[:1] != [batch]:
        return None
    rest = sizes[batch > 1 :]
    return None if len(rest) > 1 else max(rest, default=1)


class TailFinder:
    """Walks back from an output. `example` is an input to measure the shapes with."""

    def __init__(self, model: ModelProto, output: str, example: Floats) -> None:
        self._producers = {node.output[0]: node for node in model.graph.node}
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        nodes = [node for node in model.graph.node if node.op_type in _TAIL_OPERATORS]
        values = {output, *(name for node in nodes for name in (node.input[0], node.output[0]))}
        self._shapes, self._output, self._batch = shapes_in(model, list(values), example), output, len(example)

    def find(self) -> Tail:
        logits, _ = self._origin(self._output)
        if self._producer(logits, "Sigmoid"):
            raise UnusableModel("it ends in a sigmoid, which scores each label separately, and a classifier picks one")
        if softmax := self._producer(logits, "Softmax", "LogSoftmax"):
            logits, _ = self._origin(softmax.input[0])
        features, dense = self._dense_layer(logits) or (logits, None)
        features, dropout = self._origin(features)
        width = self._length(features)
        assert width
        feature_map = self._feature_map(features, width)
        channels_last = bool(feature_map and self._shapes[feature_map][1] != width)
        return Tail(features, width, dense, dropout, feature_map, channels_last, softmax is not None)

    def _feature_map(self, features: str, width: int) -> str | None:
        pooling = self._producer(features, *_POOLING)
        if not pooling or len(grid := self._shapes[pooling.input[0]][1:]) != 3:
            return None
        side = grid[1]  # if it equals the width, the shape does not show which axis has the channels
        is_square = side not in (1, width) and grid in [(width, side, side), (side, side, width)]
        is_whole = attributes_of(pooling).get("kernel_shape", [side, side]) == [side, side]
        return pooling.input[0] if is_square and is_whole else None

    def _origin(self, value: str) -> tuple[str, float]:
        """Go back past the nodes that leave a vector as it is. Also returns the rate of any dropout among them."""
        dropout = 0.0
        while (node := self._producer(value, *_PASS_THROUGH)) and self._length(node.input[0]):
            if node.op_type == "Dropout":
                given = self._constant(node, 1)
                dropout = round(float(attributes_of(node).get("ratio", 0.5) if given is None else given), 6)
            value = node.input[0]
        return value, dropout

    def _dense_layer(self, output: str) -> tuple[str, tuple[Floats, Floats]] | None:
        bias = np.zeros(self._length(output) or 0, np.float32)
        if add := self._producer(output, "Add"):
            for position in (0, 1):
                if (constant := self._constant(add, position)) is not None:
                    bias, (output, _) = bias + constant.ravel(), self._origin(add.input[1 - position])
        node = self._producer(output, "Gemm", "MatMul", "Conv")
        if not node or (weight := self._constant(node, 1)) is None or not (width := self._length(node.input[0])):
            return None
        options, own_bias = attributes_of(node), self._constant(node, 2)
        if weight.size != width * len(bias) or (own_bias is None and any(node.input[2:])):
            return None
        if node.op_type == "Conv" or options.get("transB"):
            weight = weight.reshape(-1, width).T
        if own_bias is not None:
            bias = bias + options.get("beta", 1) * own_bias.ravel()
        return node.input[0], (options.get("alpha", 1) * weight.reshape(width, -1), bias)

    def _producer(self, value: str, *operators: str) -> NodeProto | None:
        node = self._producers.get(value)
        return node if node and node.op_type in operators else None

    def _constant(self, node: NodeProto, position: int) -> Floats | None:
        tensor = self._constants.get(node.input[position]) if position < len(node.input) else None
        return None if tensor is None else numpy_helper.to_array(tensor).astype(np.float32)

    def _length(self, value: str) -> int | None:
        return vector_length(self._shapes[value], self._batch) if value in self._shapes else None
