"""AlexNet in int8 for CPUs: unsigned activations, and signed weights with a scale for each output channel."""

import math
from typing import Final

import numpy as np

from alexserve.engine.backends.alexnet.feature_maps import CentreCropMaps, FeatureMaps, Geometry, TenCropMaps
from alexserve.engine.backends.alexnet.graphs import Mask, end_convolutions
from alexserve.engine.backends.graph_builder import Graph, integers
from alexserve.engine.backends.interface import Floats
from alexserve.engine.backends.quantisation import TINY, Int8Weights, quantise_dense, quantise_kernels, regroup_kernels
from alexserve.images.preprocessing import IMAGE_SIZE, Preprocessing
from alexserve.manifest import Quantisation
from alexserve.model.architecture import (
    LRN_ALPHA,
    LRN_BETA,
    LRN_BIAS,
    LRN_SIZE,
    POOL_STRIDE,
    Architecture,
    Stage,
    Weights,
)

_ZERO: Final = np.uint8(0)


def convolutions(
    architecture: Architecture, preprocessing: Preprocessing, weights: Weights, quantisation: Quantisation, crops: int
) -> bytes:
    """Build the graph for one uint8 image. See `end_convolutions` for its outputs."""
    graph = Graph("images", np.uint8, [1, IMAGE_SIZE, IMAGE_SIZE, 3])
    maps = CentreCropMaps(graph) if crops == 1 else TenCropMaps(graph)
    layers, ranges = _Layers(graph, maps, quantisation.limit_pairs), quantisation.ranges
    for stage in architecture.stages:
        weight, bias = weights[f"{stage.name}.weight"], weights[f"{stage.name}.bias"]
        if stage is architecture.stages[0]:
            layers.convolve_pixels(stage, weight, bias, preprocessing, ranges[stage.name])
        else:
            layers.convolve(stage, weight, bias, ranges[stage.name])
        if stage.lrn:
            layers.normalise(ranges[stage.lrn_name])
        if stage.pool:
            layers.pool(architecture.pool_size)
    return end_convolutions(graph, maps.per_crop(), architecture, (1, crops), layers.to_float)


def dense(graph: Graph, x: str, layer: str, weights: Weights, mask: Mask | None, limit_pairs: bool) -> str:
    """Quantise each row by its own maximum, so that nothing is clipped and no row affects another's result."""
    weight, weight_scale = quantise_dense(weights[f"{layer}.weight"], limit_pairs)
    row_scale = graph("Div", graph("Max", graph("ReduceMax", x, integers(-1)), TINY), np.float32(255))
    x = graph("QuantizeLinear", graph("Div", x, row_scale), np.float32(1), _ZERO)
    if mask:  # masking comes second, so that quantising runs once for all passes
        x = graph("Mul", x, mask.keep)
        row_scale = graph("Mul", row_scale, mask.scale) if mask.scale else row_scale
    x = graph("com.microsoft.MatMulIntegerToFloat", x, weight.T, np.float32(1), weight_scale)
    return graph("Add", graph("Mul", x, row_scale), weights[f"{layer}.bias"])


class _Layers:
    def __init__(self, graph: Graph, maps: FeatureMaps, limit_pairs: bool) -> None:
        self._graph, self._maps, self._limit_pairs = graph, maps, limit_pairs
        self._scale = np.float32(1)

    def convolve_pixels(
        self, stage: Stage, weight: Floats, bias: Floats, preprocessing: Preprocessing, max_activation: float
    ) -> None:
        """The first convolution. It takes raw pixels, with the input normalisation folded into its weights."""
        mean, std = 255 * np.array([preprocessing.mean, preprocessing.std], np.float32)
        # Three channels leave vector units idle. Regrouped into 4 x 4 blocks, 11 x 11 x 3 becomes 3 x 3 x 48.
        block, blocks = stage.stride, math.ceil(stage.kernel / stage.stride)
        self._maps.regroup_pixels(block, stage.padding, np.rint(mean))
        weight = regroup_kernels(weight / std[:, None, None], block)
        regrouped = stage.model_copy(update={"kernel": blocks, "stride": 1, "padding": 0})
        self.convolve(regrouped, weight, bias, max_activation, subtract=np.tile(mean, block * block))

    def convolve(
        self, stage: Stage, weight: Floats, bias: Floats, max_activation: float, subtract: Floats | None = None
    ) -> None:
        """Convolution, with the uint8 output acting as ReLU. `subtract` is taken from each input channel first."""
        # A channel with tiny weights still needs a scale large enough for its bias to fit in int32.
        least_scale = (np.abs(bias) / self._scale / 2**30).astype(np.float32)
        weight = weight.reshape(stage.width, -1, 1, stage.kernel**2)
        kernels, weight_scale = quantise_kernels(weight, least_scale, self._limit_pairs)
        bias = bias / (self._scale * weight_scale)
        if subtract is not None:
            bias -= kernels.sum(axis=(2, 3)) @ subtract
        scale, zero_points = np.float32(max_activation / 255), np.zeros(stage.width, np.int8)

        def convolution(values: str, taps: Int8Weights, geometry: Geometry) -> str:
            return self._graph(
                "QLinearConv",
                *(values, self._scale, _ZERO),
                *(taps.reshape(stage.width, -1, *geometry["kernel_shape"]), weight_scale, zero_points),
                *(scale, _ZERO),
                np.rint(bias).astype(np.int32),
                group=stage.groups,
                **geometry,
            )

        self._maps.convolve(convolution, kernels, stage)
        self._maps.channels, self._scale = stage.width, scale

    def normalise(self, max_activation: float) -> None:
        """LRN from basic operators. ONNX Runtime's own takes three times as long as the rest of the network."""
        graph = self._graph
        x = graph("DequantizeLinear", graph("Unsqueeze", self._maps.rows(), integers(0, 1)), self._scale)
        window = {"kernel_shape": [1, LRN_SIZE], "pads": [0, LRN_SIZE // 2] * 2, "count_include_pad": 1}
        mean_square = graph("AveragePool", graph("Mul", x, x), **window)
        base = graph("Add", graph("Mul", mean_square, np.float32(LRN_ALPHA)), np.float32(LRN_BIAS))
        x = graph("Div", x, _power(graph, base, LRN_BETA))
        self._scale = np.float32(max_activation / 255)
        self._maps.replace_rows(graph("QuantizeLinear", x, self._scale, _ZERO))

    def pool(self, size: int) -> None:
        geometry = self._maps.windows(size, POOL_STRIDE, padding=0)
        self._maps.values = self._graph("MaxPool", self._maps.values, **geometry)

    def to_float(self, value: str) -> str:
        return self._graph("DequantizeLinear", value, self._scale)


def _power(graph: Graph, base: str, exponent: float) -> str:
    """`base ** exponent` for 0 < exponent < 1, as a product of square roots, which is much faster than Pow."""
    root, (bit, rest) = graph("Sqrt", base), divmod(2 * exponent, 1)
    if not rest:
        return root
    return graph("Mul", root, _power(graph, root, rest)) if bit else _power(graph, root, rest)
