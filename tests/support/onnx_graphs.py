"""One small classifier, written in the many ways that exporters write it."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from alexserve.engine.backends.graph_builder import Graph, integers

SIDE, WIDTH, LABELS = 32, 16, ("ant", "bee", "cat")
_random = np.random.default_rng(0)


def _weights(*shape):
    return _random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype(np.float32)


STEM, FIRST, SECOND = _weights(WIDTH, 3, 5, 5), _weights(WIDTH, WIDTH, 3, 3), _weights(WIDTH, WIDTH // 2, 3, 3)
DENSE, BIAS = _weights(len(LABELS), WIDTH), _weights(len(LABELS), 1)[:, 0]


def feature_map(graph, x):
    """[N, WIDTH, 8, 8]. The residual block has most of the multiplications."""
    return residual_block(graph, graph("Relu", graph("Conv", x, STEM, strides=[4, 4], pads=[2] * 4)))


def residual_block(graph, x):
    y = graph("Relu", graph("Conv", x, FIRST, FIRST[:, 0, 0, 0], pads=[1] * 4))
    return graph("Relu", graph("Add", x, graph("Conv", y, SECOND, pads=[1] * 4, group=2)))


def pooled(graph, x):
    return graph("Flatten", graph("GlobalAveragePool", feature_map(graph, x)))


def logits(graph, x):
    return graph("Gemm", pooled(graph, x), DENSE, BIAS, transB=1)


def as_keras_writes(graph, x):
    channels_last = graph("Transpose", feature_map(graph, graph("Transpose", x, perm=[0, 3, 1, 2])), perm=[0, 2, 3, 1])
    features = graph("ReduceMean", channels_last, integers(1, 2), keepdims=0)
    return graph("Softmax", graph("Add", graph("MatMul", features, DENSE.T), BIAS))


def with_convolution_as_head(graph, x):
    features = graph("AveragePool", feature_map(graph, x), kernel_shape=[8, 8])
    return graph("Conv", features, DENSE[..., None, None], BIAS)


def with_softmax_spelt_out(graph, x):
    powers = graph("Exp", logits(graph, x))
    return graph("Div", powers, graph("ReduceSum", powers, integers(1)))


def with_dropout(graph, x):
    return graph("Gemm", graph("Dropout", pooled(graph, x), np.float32(0.25)), DENSE, BIAS, transB=1)


def model(build=logits, shape=("N", 3, SIDE, SIDE), dtype=np.float32):
    """`build` gives one output or a list. The names are those of the standard form, which must not confuse it."""
    graph = Graph("features", dtype, shape)
    outputs = build(graph, graph.input)
    return graph.fetch([graph.rename(outputs, "crops")] if isinstance(outputs, str) else outputs)


def as_old_exporters_write():
    """Opset 9, with the weights listed as inputs."""
    old = model()
    old.opset_import[0].version, old.ir_version = 9, 3
    for tensor in old.graph.initializer:
        old.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return old


def in_fp16():
    half = model(dtype=np.float16)
    for tensor in half.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
    return half


def save(onnx_model, folder, **options):
    """Returns the file and its labels file."""
    onnx.save(onnx_model, file := folder / "net.onnx", **options)
    (labels := folder / "labels.txt").write_text("\n".join(LABELS))
    return file, labels
