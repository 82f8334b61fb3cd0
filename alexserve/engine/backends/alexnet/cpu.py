"""The CPU backend. Each thread runs the convolutions of the image it decoded. The memory-bound head is batched."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Final, get_args

import numpy as np

from alexserve.engine.backends.alexnet import graphs, int8_graphs
from alexserve.engine.backends.alexnet.base import AlexNetBackend, AlexNetSpec
from alexserve.engine.backends.interface import ModelOutput, Passes, Prepared
from alexserve.engine.backends.sessions import Session, int8_saturates
from alexserve.images.preprocessing import Pixels
from alexserve.manifest import Quantisation
from alexserve.model.architecture import Weights
from alexserve.options import CropCount

_MAX_THREADS_FOR_ONE_IMAGE: Final = 8


def cpu_graphs(spec: AlexNetSpec, weights: Weights, int8: Quantisation | None) -> Iterator[bytes]:
    """The convolutions for each crop count, then the head: in fp32 if `int8` is None."""
    architecture, preprocessing = spec.architecture, spec.preprocessing
    for crops in get_args(CropCount):
        if int8:
            yield int8_graphs.convolutions(architecture, preprocessing, weights, int8, crops)
        else:
            yield graphs.convolutions(architecture, preprocessing, weights, crops)
    dense = partial(int8_graphs.dense, limit_pairs=int8.limit_pairs) if int8 else graphs.dense
    yield graphs.head(architecture, weights, dense)


def needs_guard(int8: Quantisation | None) -> bool:
    return int8 is not None and int8_saturates(int8.limit_pairs)


class CpuBackend(AlexNetBackend):
    max_head_rows = 256

    def __init__(
        self, spec: AlexNetSpec, int8: Quantisation | None, onnx_graphs: Iterable[bytes | Path], threads: int = 1
    ) -> None:
        super().__init__(spec, "cpu", "int8" if int8 else "fp32")
        guard, threads = needs_guard(int8), min(threads, _MAX_THREADS_FOR_ONE_IMAGE)

        def sessions(graph: bytes | Path) -> dict[bool, Session]:
            """Keyed by `all_cores`: a single-threaded session, and a multi-threaded one for a lone request."""
            single = Session(graph, "cpu", guard)
            return {False: single, True: Session(graph, "cpu", guard, threads) if threads > 1 else single}

        *convolutions, self._head = map(sessions, onnx_graphs)
        self._convolutions = dict(zip(get_args(CropCount), convolutions, strict=True))

    def prepare(self, image: Pixels, crops: CropCount, all_cores: bool = False) -> Prepared:
        return self._convolutions[crops][all_cores](image[None])

    def run_batch(
        self, batch: Sequence[Prepared], passes: Passes, seeds: Sequence[int] = (), all_cores: bool = False
    ) -> list[ModelOutput]:
        features, pooled_features = map(np.concatenate, zip(*batch, strict=True))
        return self._run_head(self._head[all_cores], features, pooled_features, passes, seeds)
