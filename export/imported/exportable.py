"""A classifier in standard form, ready to be checked, calibrated and written."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Final, Self

import numpy as np
import onnx
from onnx import ModelProto, numpy_helper
from pydantic import JsonValue
from tqdm import tqdm

from alexserve.engine.backends.interface import Backend, Floats
from alexserve.engine.backends.onnx import graphs
from alexserve.engine.backends.onnx.backend import OnnxBackend
from alexserve.engine.backends.onnx.first_layer import on_pixel_blocks
from alexserve.engine.backends.onnx.int8_graphs import Layer, int8_layers
from alexserve.errors import InferenceFailed, one_line
from alexserve.export.exportable import Exportable, Measurements
from alexserve.export.imported.probing import multiplications, session_for
from alexserve.images.preprocessing import Pixels, Preprocessing
from alexserve.labels import Labels
from alexserve.manifest import Activations, Manifest, OnnxNetwork, Quantisation, read_onnx
from alexserve.options import Precision

_EQUALISATIONS: Final = (0.3, 0.7)
_IMAGES_FOR_OVERFLOW: Final = 4
_MAY_OVERFLOW: Final = {"Add", "Conv", "Gemm", "MatMul", "Mul", "Pow", "ReduceSum"}
_MIN_INT8_SHARE: Final = 0.75
"""Of the multiplications. With less, converting to int8 and back costs about as much time as it saves."""


class ExportableOnnx(Exportable):
    def __init__(
        self,
        model: ModelProto,
        network: OnnxNetwork,
        labels: Labels,
        preprocessing: Preprocessing,
        provenance: dict[str, JsonValue],
    ) -> None:
        super().__init__(model.SerializeToString(), network, labels, preprocessing, provenance)
        self._model, self._network = model, network

    @classmethod
    def in_folder(cls, folder: Path, manifest: Manifest) -> Self:
        assert isinstance(manifest.architecture, OnnxNetwork)
        model, labels = (
            onnx.load_from_string(read_onnx(folder, manifest)),
            Labels(manifest.labels, manifest.wordnet_ids),
        )
        return cls(model, manifest.architecture, labels, manifest.preprocessing, manifest.provenance)

    def measure(self, synthetic: Sequence[Pixels], photos: Sequence[Pixels]) -> Measurements:
        body = graphs.body(self._model, self.preprocessing)
        largest = self._largest_value(body, [*photos, *synthetic][:_IMAGES_FOR_OVERFLOW])
        body = on_pixel_blocks(body, self.preprocessing)
        layers, costs = int8_layers(body), multiplications(body, self._batch(synthetic[0]))
        if sum(costs.get(layer.node.output[0], 0) for layer in layers) <= _MIN_INT8_SHARE * sum(costs.values()):
            return Measurements(largest, [])
        activations = self._activations(body, layers, synthetic, photos)
        # The first layers cause most of the error, so the fallbacks leave one or three residual blocks in float.
        block_ends = [position for position, layer in enumerate(layers[:-1], 1) if layer.node.op_type == "Add"]
        fallbacks = (block_ends or range(2, len(layers), 2))[:3:2] if photos else []
        quantisations = [
            [Quantisation(activations=activations, equalisation=each, float_layers=count) for each in _EQUALISATIONS]
            for count in [0, *fallbacks]
        ]
        return Measurements(largest, quantisations)

    def backend(self, precision: Precision, quantisation: Quantisation | None = None) -> Backend:
        try:
            return OnnxBackend(
                self._model, self._network, self.labels.names, self.preprocessing, "cpu", precision, quantisation
            )
        except Exception as error:  # a graph may have anything in it, and ONNX's exceptions share no base class
            raise InferenceFailed(f"the network does not run in {precision}: {one_line(error)}") from error

    def _batch(self, image: Pixels) -> Pixels:
        return self.preprocessing.cut(image, 1).repeat(graphs.fixed_batch_size(self._model) or 1, axis=0)

    def _activations(
        self, body: ModelProto, layers: list[Layer], synthetic: Sequence[Pixels], photos: Sequence[Pixels]
    ) -> Activations:
        names = list(dict.fromkeys(name for layer in layers for name in (*layer.inputs, layer.output)))
        uses = Counter(name for node in body.graph.node for name in node.input)
        # In ReLU(a + b), all values of a below -b give the same result.
        sums = [layer.inputs for layer in layers if layer.node.op_type == "Add" and layer.relu]
        partners = {name: other for pair in sums for name, other in (pair, pair[::-1]) if uses[name] == 1}
        session, observed = session_for(body, names), defaultdict(list)
        for image in tqdm([*photos, *synthetic], "Measuring activations", leave=False, disable=None):
            values = dict(zip(names, session(self._batch(image)), strict=True))
            for name, value in values.items():
                observed[name].append(_channel_statistics(value[0], values.get(partners.get(name, ""))))
        return {
            name: np.array([lows.min(axis=0), highs.max(axis=0), means[: len(photos) or None].mean(axis=0)])
            for name, (lows, highs, means) in ((name, np.stack(each, axis=1)) for name, each in observed.items())
        }

    def _largest_value(self, body: ModelProto, images: Sequence[Pixels]) -> float:
        session = session_for(
            body, [graphs.FEATURES, *(n.output[0] for n in body.graph.node if n.op_type in _MAY_OVERFLOW)]
        )
        values = chain(
            map(numpy_helper.to_array, body.graph.initializer), *(session(self._batch(each)) for each in images)
        )
        return max(float(np.abs(value).max(initial=0)) for value in values if value.dtype.kind == "f")


def _channel_statistics(value: Floats, partner: Floats | None) -> Floats:
    needed = value if partner is None else np.maximum(value, -partner[0])
    return np.array([needed.min(axis=(1, 2)), value.max(axis=(1, 2)), value.mean(axis=(1, 2))])
