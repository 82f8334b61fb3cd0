"""Running any classifier's body on crops, and its head on their features."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Final

import numpy as np
from onnx import ModelProto

from alexserve.engine.backends.interface import Backend, Floats, ModelOutput, Passes, Prepared, require_finite
from alexserve.engine.backends.onnx import graphs
from alexserve.engine.backends.onnx.first_layer import on_pixel_blocks
from alexserve.engine.backends.onnx.int8_graphs import in_int8
from alexserve.engine.backends.sessions import Session, int8_saturates
from alexserve.images.preprocessing import Pixels, Preprocessing
from alexserve.manifest import OnnxNetwork, Quantisation
from alexserve.options import CropCount, Device, Precision

_GPU_BUCKETS: Final = (1, 10, 40)
"""Crops are padded to these counts, each with its own session, because cuDNN replans whenever a shape changes."""
_MAX_HEAD_ROWS: Final = 256

GraphCache = Callable[[bool, Callable[[], Iterable[bytes]]], list[Path] | None]
"""`cached_graphs`, for one model and precision."""


def body_graphs(
    stored: ModelProto,
    preprocessing: Preprocessing,
    precision: Precision,
    quantisation: Quantisation | None,
    sizes: Iterable[int],
) -> Iterator[bytes]:
    """The body in this precision, for each batch size."""
    body = graphs.body(stored, preprocessing)
    if precision == "int8":
        assert quantisation
        body = in_int8(on_pixel_blocks(body, preprocessing), quantisation)
    elif precision == "fp16":
        body = graphs.in_fp16(body)
    for size in sizes:
        body.graph.input[0].type.tensor_type.shape.dim[0].dim_value = size  # so shape arithmetic is folded away
        yield body.SerializeToString()


def _needs_guard(stored: ModelProto, int8: Quantisation | None) -> bool:
    """The stored graph may have quantised layers of its own, whatever the precision. Their pairs are not limited."""
    has_its_own = any("Quantize" in node.op_type for node in stored.graph.node)
    return int8_saturates(limit_pairs=int8 is not None and int8.limit_pairs and not has_its_own)


class OnnxBackend(Backend):
    """A CPU runs the body in `prepare`, a crop at a time, which keeps it in the cache. A GPU runs it on batches."""

    def __init__(
        self,
        stored: ModelProto,
        network: OnnxNetwork,
        labels: tuple[str, ...],
        preprocessing: Preprocessing,
        device: Device,
        precision: Precision,
        quantisation: Quantisation | None = None,
        threads: int = 1,
        cache: GraphCache | None = None,
    ) -> None:
        """int8 needs `quantisation`. With `cache`, processes share the body's weights."""
        span = preprocessing.crop / preprocessing.resize if graphs.has_feature_map(stored) else None
        super().__init__(network.name, labels, preprocessing, device, precision, network.dropout > 0, span)
        self._network, self._threads = network, threads
        self._head = Session(graphs.head(stored), "cpu")

        guard = device == "cpu" and _needs_guard(stored, quantisation if precision == "int8" else None)
        fixed = graphs.fixed_batch_size(stored)
        sizes = [fixed] if fixed else _GPU_BUCKETS if device == "cuda" else [1]
        build = partial(body_graphs, stored, preprocessing, precision, quantisation, sizes)
        bodies: Iterable[bytes | Path] = (cache and cache(guard, build)) or build()
        self._bodies: dict[int, Session] = {}
        for size, body in zip(sizes, bodies, strict=True):
            self._bodies[size] = Session(body, device, guard, fp16=precision == "fp16", cpu_fallback=True)
            if device == "cuda":
                self._run_body(preprocessing.cut(self.grey_image(), 1).repeat(size, axis=0))

    def prepare(self, image: Pixels, crops: CropCount, all_cores: bool = False) -> Prepared:
        pixels = self.preprocessing.cut(image, crops)
        if self.device == "cuda":
            return [pixels]
        if not all_cores or min(crops, self._threads) == 1:
            return self._run_body(pixels)
        with ThreadPoolExecutor(self._threads) as pool:  # a multi-threaded session would copy some of the weights
            return self._run_body(pixels, pool.map)

    def run_batch(
        self, batch: Sequence[Prepared], passes: Passes, seeds: Sequence[int] = (), all_cores: bool = False
    ) -> list[ModelOutput]:
        if self.device == "cuda":
            outputs = self._run_body(np.concatenate([pixels for [pixels] in batch]), with_map=passes.heatmap)
            batch = list(zip(*(np.split(each, len(batch)) for each in outputs), strict=True))
        inputs = [self._head_inputs(each, passes, seeds[n] if seeds else 0) for n, each in enumerate(batch)]
        [logits] = self._head(np.array(inputs, np.float32))
        return list(map(ModelOutput, require_finite(logits), (features for features, *_ in batch)))

    def batch_share(self, passes: Passes) -> float:
        body_share = passes.crops / _GPU_BUCKETS[-1] if self.device == "cuda" else 0
        return max(1 / self.max_batch_size, body_share, passes.crops * passes.samples / _MAX_HEAD_ROWS)

    def estimated_seconds(self, passes: Passes) -> float:
        return self._seconds_for(passes.crops * self._network.multiplications)

    def _run_body(
        self, crops: Pixels, mapper: Callable[..., Iterable[list[Floats]]] = map, with_map: bool = True
    ) -> list[Floats]:
        """A feature map can be larger than its crop, so a GPU sends it back only for a heat map."""

        def run(rows: Pixels) -> list[Floats]:
            size = min(size for size in self._bodies if size >= len(rows))
            padded = rows if size == len(rows) else np.resize(rows, (size, *rows.shape[1:]))
            return [output[: len(rows)] for output in self._bodies[size].fetching(1 + with_map, padded)]

        most = max(self._bodies)
        parts = mapper(run, [crops[start : start + most] for start in range(0, len(crops), most)])
        return [np.concatenate(output) for output in zip(*parts, strict=True)]

    def _head_inputs(self, prepared: Prepared, passes: Passes, seed: int) -> Floats:
        """[passes, crops, channels]"""
        features = prepared[0]
        inputs = [features[None]]
        if passes.samples:  # a sample is one thinned network, so all crops share its mask
            keep = 1 - self._network.dropout
            masks = np.random.default_rng(seed).random((passes.samples, 1, features.shape[1])) < keep
            inputs.append(features * masks / keep)
        if passes.heatmap:  # no cells, then each cell's own part of the mean
            cells = prepared[1].reshape(*features.shape, -1).transpose(2, 0, 1)
            inputs += [np.zeros_like(features[None]), cells / len(cells)]
        return np.concatenate(inputs)
