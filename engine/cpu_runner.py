"""On a CPU, each worker runs the convolutions of the picture that it decoded. The head, bound by memory, is batched."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Final, get_args

import numpy as np

from alexserve.engine import float_graphs, int8_graphs
from alexserve.engine.graph import Weights
from alexserve.engine.head import head
from alexserve.engine.masks import Passes
from alexserve.engine.runner import Output, Prepared, Runner
from alexserve.engine.runtime import Session, int8_saturates
from alexserve.model.architecture import Architecture
from alexserve.model.geometry import Picture
from alexserve.model.manifest import Preprocessing
from alexserve.model.options import CropCount, Precision

Graphs = Iterator[bytes]
"""The trunk for each crop count, and then the head."""

_MOST_THREADS_FOR_ONE_PICTURE: Final = 8


def cpu_graphs(
    architecture: Architecture, preprocessing: Preprocessing, weights: Weights, ranges: Mapping[str, float] | None
) -> Graphs:
    """In int8 if given ranges."""
    for crops in get_args(CropCount):
        if ranges:
            yield int8_graphs.trunk(architecture, preprocessing, weights, ranges, crops)
        else:
            yield float_graphs.trunk(architecture, preprocessing, weights, crops)
    yield head(architecture, weights, int8_graphs.dense if ranges else float_graphs.dense)


class CpuRunner(Runner):
    largest_batch = 16
    rows_at_once = 256

    def __init__(self, architecture: Architecture, precision: Precision, graphs: Graphs, threads: int = 1) -> None:
        super().__init__(architecture, precision)
        guard = precision == "int8" and int8_saturates()
        # A session has its own copy of the weights, which in fp32 is too much to pay for latency.
        threads = min(threads, _MOST_THREADS_FOR_ONE_PICTURE) if precision == "int8" else 1

        def sessions(graph: bytes) -> dict[bool, Session]:
            """By `alone`."""
            narrow = Session(graph, "cpu", guard)
            return {False: narrow, True: Session(graph, "cpu", guard, threads) if threads > 1 else narrow}

        *trunks, self._head = map(sessions, graphs)
        self._trunks = dict(zip(get_args(CropCount), trunks, strict=True))

    def prepare(self, picture: Picture, crops: CropCount, alone: bool = False) -> Prepared:
        return self._trunks[crops][alone](picture[None])

    def finish(
        self, batch: Sequence[Prepared], passes: Passes, seeds: Sequence[int] = (), alone: bool = False
    ) -> list[Output]:
        features, peaks = map(np.concatenate, zip(*batch, strict=True))
        return self._through(self._head[alone], features, peaks, passes, seeds)
