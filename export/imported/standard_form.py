"""Rewriting an ONNX classifier in the standard form that `engine.backends.onnx.graphs` describes."""

from contextlib import suppress
from typing import Final

import numpy as np
from onnx import ModelProto, TensorProto, compose, inliner, version_converter

from alexserve.engine.backends.graph_builder import Graph, integers, needed_nodes
from alexserve.engine.backends.interface import Floats
from alexserve.engine.backends.onnx.graphs import CROPS, FEATURE_MAP, FEATURES, HEAD, LOGITS
from alexserve.engine.backends.sessions import Session
from alexserve.engine.probabilities import mean_of_crops
from alexserve.errors import InferenceFailed, UnusableModel
from alexserve.export.imported.inputs import ImageInput
from alexserve.export.imported.probing import multiplications, session_for, simplified
from alexserve.export.imported.tails import Tail, TailFinder, vector_length
from alexserve.export.synthetic_images import synthetic_images
from alexserve.images.preprocessing import Preprocessing
from alexserve.manifest import OnnxNetwork
from alexserve.options import ChannelOrder

_OLDEST_OPSET: Final = 13  # the int8 graphs need it
_OLDEST_IR: Final = 7
_PREFIX: Final = "network/"
_DISTANCE_LIMIT: Final = 0.01  # total variation. It allows for a graph in fp16.
_TINY: Final = np.float32(1e-30)


class OnnxClassifier:
    """A graph as its exporter wrote it. Errors are worded to follow "FILE cannot be served: "."""

    def __init__(self, model: ModelProto, preprocessing: Preprocessing, channel_order: ChannelOrder = "rgb") -> None:
        image_input = ImageInput.of(model)
        self._model = simplified(_taking_crops(model, image_input, preprocessing.crop, channel_order))
        if any(tensor.data_type == TensorProto.FLOAT16 for tensor in self._model.graph.initializer):
            self._model = simplified(self._model)  # the first pass cast the weights to fp32, and this folds those casts
        self._example = _normalised_crops(preprocessing, image_input.batch or 1)
        names = [each.name for each in self._model.graph.output]
        self._scores = {
            name: values.astype(np.float32)
            for name, values in zip(names, session_for(self._model, names)(self._example), strict=True)
            if isinstance(values, np.ndarray) and values.dtype.kind == "f"
        }
        if not self._scores:
            raise UnusableModel("it has no output of floats, and a classifier gives a score for each class")
        lengths = {name: vector_length(values.shape, len(self._example)) or 0 for name, values in self._scores.items()}
        self.outputs = {name: length for name, length in lengths.items() if length > 1}
        """Those that could be the scores, with their lengths."""
        if not self.outputs:
            shapes = " and ".join(str(list(values.shape)) for values in self._scores.values())
            raise UnusableModel(f"its output is {shapes}, and a classifier gives each image a list of 2 or more scores")

    def in_standard_form(self, output: str, name: str) -> tuple[ModelProto, OnnxNetwork]:
        scores = self._scores[output].reshape(len(self._example), -1)
        if not np.isfinite(scores).all():
            raise UnusableModel("it gives NaN or infinite outputs")
        expected = scores if _are_probabilities(scores) else mean_of_crops(scores[:, None])
        tail = TailFinder(self._model, output, self._example).find()
        # A softmax that is spelt out in other operators cannot be removed, but it can be undone.
        model = self._rewritten(tail, self.outputs[output], not tail.had_softmax and _are_probabilities(scores))
        if not _agrees(model, self._example, expected):
            raise UnusableModel("its answers vary, or changed in conversion: was it exported in training mode?")
        batch = model.graph.input[0].type.tensor_type.shape.dim[0]
        if not batch.dim_value and not _agrees(model, self._example.repeat(3, axis=0), expected):
            batch.dim_value = 1  # exporters often leave the batch size open at the input, but fix it further on
        count = sum(multiplications(model, self._example).values())
        return model, OnnxNetwork(name=name, multiplications=count, dropout=tail.dropout)

    def _rewritten(self, tail: Tail, classes: int, take_log: bool) -> ModelProto:
        graph = Graph.with_input_of(self._model, prefix="tail/")
        graph.copy(needed_nodes(self._model, [last := tail.feature_map or tail.features]))
        x = graph.cast(last, np.float32)
        if tail.feature_map:
            x = graph("Transpose", x, perm=[0, 3, 1, 2]) if tail.channels_last else x
            x = graph("GlobalAveragePool", graph.rename(x, FEATURE_MAP))
        elif take_log and not tail.dense:
            x = graph("Log", graph("Max", x, _TINY))
        x = graph.rename(graph("Reshape", x, integers(-1, tail.width)), FEATURES)
        logits = graph("Gemm", x, *map(graph.constant, tail.dense, HEAD)) if tail.dense else graph("Identity", x)
        graph.add_output(LOGITS, logits, ["N", classes])
        return graph.model


def _taking_crops(model: ModelProto, image_input: ImageInput, side: int, channel_order: ChannelOrder) -> ModelProto:
    """The model with the standard input. Its own names get a prefix, in place, to keep them from the standard ones."""
    for opset in model.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    if any(not each.domain and each.version < _OLDEST_OPSET for each in model.opset_import):
        with suppress(RuntimeError):  # ONNX Runtime may still run it as it is, though not in int8
            model = version_converter.convert_version(model, _OLDEST_OPSET)
    model.ir_version = max(model.ir_version, _OLDEST_IR)
    model = inliner.inline_local_functions(model) if model.functions else model
    # onnx renames the branches of an If before the weights that they read, so it is told those names in advance.
    weight_names = {tensor.name: _PREFIX + tensor.name for tensor in model.graph.initializer}
    compose.add_prefix_graph(model.graph, _PREFIX, inplace=True, name_map=weight_names)
    graph = Graph(CROPS, np.float32, [image_input.batch or "N", 3, side, side], model, prefix="input/")
    [name] = (each.name for each in model.graph.input if each.name not in graph.source)
    graph.rename(image_input.from_crops(graph, graph.input, channel_order), name)
    graph.copy(model.graph.node)
    return graph.fetch(each.name for each in model.graph.output)


def _normalised_crops(preprocessing: Preprocessing, count: int) -> Floats:
    pixels = np.array(synthetic_images(count, 0, preprocessing.crop))
    crops: Floats = ((pixels / 255 - preprocessing.mean) / preprocessing.std).transpose(0, 3, 1, 2).astype(np.float32)
    return np.ascontiguousarray(crops)


def _are_probabilities(scores: Floats) -> bool:
    return bool(scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=0.02))


def _agrees(model: ModelProto, crops: Floats, expected: Floats) -> bool:
    try:
        session = Session(model.SerializeToString(), "cpu")
        [logits], [again] = session(crops), session(crops)
    except InferenceFailed:
        return False
    if len(logits) != len(crops) or not np.allclose(logits, again):
        return False
    return bool(np.abs(mean_of_crops(logits[:, None]) - expected).sum(axis=1).max() / 2 <= _DISTANCE_LIMIT)
