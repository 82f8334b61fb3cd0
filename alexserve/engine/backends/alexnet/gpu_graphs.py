"""AlexNet's convolutions, in the form that suits tensor cores. `benchmarks.gpu_forms` compares it with others."""

import numpy as np
from numpy.typing import DTypeLike

from alexserve.engine.backends.alexnet.graphs import conv_layers, end_convolutions
from alexserve.engine.backends.graph_builder import Graph, Shape, integers
from alexserve.engine.backends.quantisation import regroup_kernels
from alexserve.images.preprocessing import CROPS, IMAGE_SIZE, Preprocessing
from alexserve.model.architecture import Architecture, Stage, Weights


def convolutions(
    architecture: Architecture, preprocessing: Preprocessing, weights: Weights, crops: int, images: int
) -> bytes:
    """Build the graph for uint8 images, in the dtype of the weights. See `end_convolutions` for its outputs."""
    graph, dtype = Graph("images", np.uint8, [images, IMAGE_SIZE, IMAGE_SIZE, 3]), weights["conv1.bias"].dtype
    blocks = crops_in_blocks(graph, architecture.stages[0], preprocessing, (images, crops), dtype)
    maps = conv_layers(graph, blocks, *regrouped(architecture, weights), pool_first=True)
    return end_convolutions(graph, maps, architecture, (images, crops), lambda value: value, dtype)


def crops_in_blocks(
    graph: Graph, first: Stage, preprocessing: Preprocessing, counts: tuple[int, int], dtype: DTypeLike
) -> str:
    """Normalise the input. Then one Gather crops, mirrors and pads it, and makes each 4 x 4 block one position."""
    images, crops = counts
    pixels = graph.cast(graph.normalise(graph.input, preprocessing, channels_last=True), dtype)
    pixels = graph("Concat", graph("Reshape", pixels, integers(images, -1, 3)), np.zeros((images, 1, 3), dtype), axis=1)

    positions = np.arange(IMAGE_SIZE**2, dtype=np.int32).reshape(IMAGE_SIZE, IMAGE_SIZE)
    padded = np.array([np.pad(crop.of(positions), first.padding, constant_values=-1) for crop in CROPS[:crops]])
    block, side = first.stride, padded.shape[1] // first.stride
    blocks = graph("Gather", pixels, padded.reshape(crops, side, block, side, block).swapaxes(2, 3), axis=1)
    return graph("Transpose", graph("Reshape", blocks, integers(images * crops, side, side, -1)), perm=[0, 3, 1, 2])


def regrouped(architecture: Architecture, weights: Weights) -> tuple[Architecture, Weights]:
    """The same network for `crops_in_blocks`. Three channels leave tensor cores idle, and 48 do not."""
    first, *rest = architecture.stages
    kernels = regroup_kernels(weights["conv1.weight"], first.stride)
    first = first.model_copy(update={"kernel": kernels.shape[-1], "stride": 1, "padding": 0})
    return architecture.model_copy(update={"stages": (first, *rest)}), {**weights, "conv1.weight": kernels}


def unpadding(architecture: Architecture, dtype: DTypeLike) -> bytes:
    """Select images' features by index, to drop a batch's padding without leaving the device."""
    shape: Shape = [1, "crops", architecture.feature_count]
    graph = Graph("features", dtype, ["padded", *shape])
    selected = graph("Gather", graph.input, graph.add_input("indices", np.int64, ["images"]))
    graph.add_output("selected", selected, ["images", *shape], dtype)
    return graph.serialise()
