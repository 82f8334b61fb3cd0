"""A convolutional network in int8 for CPUs: uint8 activations, and int8 weights with a scale for each channel.

Plain min-max quantisation costs a ResNet-50 too much accuracy. Most of that loss is avoided in four ways:

- The rounding of each kernel preserves its sum, and the bias makes up for the mean error that remains.
- Channels with small activations are scaled up, and the next layer's weights down, so they use more of the 256 levels.
- No levels are spent on values so negative that a ReLU will remove them. `activations` leave those out.
- The pixels are exact, and the head stays in float.
"""

from collections import defaultdict
from typing import Final, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from alexserve.engine.backends.graph_builder import Graph, attributes_of, subgraph
from alexserve.engine.backends.interface import Floats
from alexserve.engine.backends.onnx.first_layer import BLOCKS, BLOCKS_IN_UINT8
from alexserve.engine.backends.quantisation import quantise_kernels
from alexserve.manifest import Quantisation

_MIN_CHANNELS: Final = 8  # with fewer inputs for each kernel, int8 gains little time and costs the most accuracy
# Early layers suffer most from rounded activations, and their large maps show each channel's range well. So their
# channels are fully equalised. Later, that moves too much error into the weights, so the export chooses a degree.
_EARLY_SHARE: Final = 0.25
_HEADROOM: Final = 1.1  # clipping a rare peak hurts far more than rounding
_MIN_SHARE: Final = 0.01
_MIN_RANGE: Final = 1e-6


class Layer(NamedTuple):
    """A node that can run in int8, with any ReLU after it."""

    node: NodeProto
    inputs: list[str]
    output: str
    relu: bool


def int8_layers(model: ModelProto) -> list[Layer]:
    """Convolutions that lead to a ReLU or a sum, and the sums and max pooling of their results."""
    readers = defaultdict(list)
    for node in model.graph.node:
        for name in node.input:
            readers[name].append(node)
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    layers: dict[str, Layer] = {}
    for node in model.graph.node:
        output, inputs = node.output[0], [name for name in node.input if name and name not in shapes]
        following = [each.op_type for each in readers[output]]
        if node.op_type == "Conv" and len(inputs) == 1 and len(shape := shapes.get(node.input[1], ())) == 4:
            suits = shape[1] >= _MIN_CHANNELS and (following == ["Relu"] or "Add" in following)
        else:
            suits = node.op_type in ("Add", "MaxPool") and inputs == node.input and not layers.keys().isdisjoint(inputs)
        if suits:
            relu = following == ["Relu"] and node.op_type != "MaxPool"
            output = readers[output][0].output[0] if relu else output
            layers[output] = Layer(node, inputs, output, relu)
    return list(layers.values())


class _Encoding(NamedTuple):
    """A value is (its uint8 - zero_point) * scale * its channel's factor."""

    scale: np.float32
    zero_point: np.uint8
    factors: Floats


def _encodings(layers: list[Layer], quantisation: Quantisation) -> dict[str, _Encoding]:
    activations = quantisation.activations
    # A sum or a pooling cannot rescale channels, so its inputs and output must have the same factors.
    groups = {name: {name} for name in activations}
    for layer in layers:
        if layer.node.op_type != "Conv":
            group = groups[layer.output].union(*(groups[name] for name in layer.inputs))
            groups |= dict.fromkeys(group, group)
    early = {layer.output for layer in layers[: int(_EARLY_SHARE * len(layers))]}
    encodings = {}
    for name, (lows, highs, _) in activations.items():
        equalisation = 1 if groups[name] & early else quantisation.equalisation
        factors = np.max([_shares(activations[each]) for each in groups[name]], axis=0) ** equalisation
        low, high = min(0, float((lows / factors).min())), max(_MIN_RANGE, float((highs / factors).max()))
        step = (high - low) / 255
        encodings[name] = _Encoding(np.float32(_HEADROOM * step), np.uint8(round(-low / step)), factors)
    if BLOCKS in activations:
        encodings[BLOCKS] = _Encoding(np.float32(1), np.uint8(0), np.ones_like(encodings[BLOCKS].factors))
    for layer in layers:
        if layer.node.op_type == "MaxPool":
            encodings[layer.output] = encodings[layer.inputs[0]]
    return encodings


def _shares(statistics: Floats) -> Floats:
    """How much of the whole value's range each channel uses."""
    low, high, _ = statistics
    shares: Floats = np.maximum(high / max(high.max(), _MIN_RANGE), low / min(low.min(), -_MIN_RANGE))
    return shares.clip(_MIN_SHARE)


def in_int8(model: ModelProto, quantisation: Quantisation) -> ModelProto:
    layers = int8_layers(model)
    writer = _Writer(model, _encodings(layers, quantisation), quantisation)
    layers = layers[quantisation.float_layers :]
    replacements = {layer.output: layer for layer in layers}
    fused = {layer.node.output[0] for layer in layers}
    for node in model.graph.node:
        if layer := replacements.get(node.output[0]):
            writer.add(layer)
        elif node.output[0] not in fused:
            writer.graph.copy([node])
    return subgraph(writer.graph.model, [output.name for output in model.graph.output])


class _Writer:
    """Gives every layer's result in both uint8 and float. Those that nothing reads are dropped afterwards."""

    def __init__(self, model: ModelProto, encodings: dict[str, _Encoding], quantisation: Quantisation) -> None:
        self.graph = Graph.with_input_of(model, prefix="int8/")
        self._encodings, self._activations = encodings, quantisation.activations
        self._limit_pairs = quantisation.limit_pairs
        self._quantised = {BLOCKS: BLOCKS_IN_UINT8}

    def add(self, layer: Layer) -> None:
        graph, node, (scale, zero_point, factors) = self.graph, layer.node, self._encodings[layer.output]
        operands = [each for name in layer.inputs for each in (self._uint8(name), *self._encodings[name][:2])]
        attributes = attributes_of(node)
        if node.op_type == "Conv":  # with a zero point of 0, the uint8 output acts as ReLU
            *weights, bias = self._kernels(layer)
            result = graph("QLinearConv", *operands, *weights, scale, zero_point, bias, **attributes)
        elif node.op_type == "Add":
            result = graph("com.microsoft.QLinearAdd", *operands, scale, zero_point)
        else:
            result = graph("MaxPool", operands[0], **attributes)
        self._quantised[layer.output] = result
        in_float = graph("Mul", graph("DequantizeLinear", result, scale, zero_point), factors[:, None, None])
        graph.rename(in_float, layer.output)

    def _uint8(self, name: str) -> str:
        if name not in self._quantised:
            scale, zero_point, factors = self._encodings[name]
            equalised = self.graph("Mul", name, 1 / factors[:, None, None])
            self._quantised[name] = self.graph("QuantizeLinear", equalised, scale, zero_point)
        return self._quantised[name]

    def _kernels(self, layer: Layer) -> list[np.ndarray]:
        """The weights, their scales and zero points, and the bias."""
        weight, *biases = (numpy_helper.to_array(self.graph.source[name]) for name in layer.node.input[1:] if name)
        before, after = self._encodings[layer.inputs[0]], self._encodings[layer.output]
        width, channels = weight.shape[:2]

        def by_kernel(values: Floats) -> Floats:
            """[input channels] -> [width, channels]. In a grouped convolution, a kernel reads only its own group."""
            groups = values.reshape(-1, channels)
            return groups.repeat(width // len(groups), axis=0)

        exact = (
            weight.reshape(width, channels, 1, -1)
            * (by_kernel(before.factors) / after.factors[:, None])[..., None, None]
        )
        bias = sum(biases, np.zeros(width, np.float32)) / after.factors
        # A channel with tiny weights still needs a scale large enough for its bias to fit in int32.
        kernels, scales = quantise_kernels(exact, np.abs(bias) / before.scale / 2**30, self._limit_pairs)
        errors = kernels.sum(axis=(2, 3)) * scales[:, None] - exact.sum(axis=(2, 3))
        bias -= (errors * by_kernel(self._activations[layer.inputs[0]][2] / before.factors)).sum(axis=1)
        whole_bias = np.rint(bias / (before.scale * scales)).astype(np.int32)
        return [kernels.reshape(weight.shape), scales, np.zeros(width, np.int8), whole_bias]
