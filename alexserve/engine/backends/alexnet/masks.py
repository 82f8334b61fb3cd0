"""The head's mask inputs. Plain prediction, dropout sampling and heat maps use one graph, with different masks."""

import math
from collections.abc import Iterator, Sequence
from typing import Final

import numpy as np

from alexserve.engine.backends.alexnet.graphs import masked_layers
from alexserve.engine.backends.interface import Passes
from alexserve.model.architecture import FINAL_MAP_SIZE, Architecture

_CELLS: Final = FINAL_MAP_SIZE**2
_ALL_KEPT: Final = np.ones((1, 1, 1, 1), np.uint8)
_NO_SCALING: Final = np.ones((1, 1, 1, 1), np.float32)
_HEATMAP_CELLS: Final = np.vstack([np.ones(_CELLS), np.zeros(_CELLS), np.eye(_CELLS)]).astype(np.uint8)
"""One row per pass: all cells of the last feature map, then none, then each cell alone."""


def pass_count(passes: Passes) -> int:
    if passes.features_only:
        return 0
    return len(_HEATMAP_CELLS) if passes.heatmap else 1 + passes.samples


def masks(
    architecture: Architecture, passes: Passes, seeds: Sequence[int], max_passes: int
) -> Iterator[list[np.ndarray]]:
    """Yield the head's scale and mask inputs, for up to `max_passes` passes at a time. `seeds` has one per image."""
    layers = masked_layers(architecture)
    generators = [np.random.PCG64(seed) for seed in seeds] if passes.samples else []
    for first in range(0, pass_count(passes), max_passes):
        count, scale, kept = min(max_passes, pass_count(passes) - first), _NO_SCALING, {}
        if passes.heatmap:
            cells = np.tile(_HEATMAP_CELLS[first : first + count], architecture.stages[-1].width)
            kept = {layers[0]: cells[None, :, None]}
        elif passes.samples:
            kept = _dropout(architecture, generators, count)
            # Inverted dropout, as in PyTorch: kept inputs are scaled up, so that the expected value stays the same.
            scale = np.full((1, count, 1, 1), 1 / (1 - architecture.dropout), np.float32)
            if first == 0:
                scale[:, 0] = 1
                for mask in kept.values():
                    mask[:, 0] = 1
        yield [scale, *(kept.get(layer, _ALL_KEPT) for layer in layers)]


def _dropout(architecture: Architecture, generators: Sequence[np.random.PCG64], count: int) -> dict[str, np.ndarray]:
    """Draw `count` dropout masks per image. A sample is one thinned network, so all crops share its masks."""
    (first, first_width), (second, second_width) = architecture.dropped_inputs.items()
    width = first_width + second_width
    # Each sample takes whole 64-bit words, so its draws do not depend on how many are made at a time.
    words = np.array([generator.random_raw((count, 1, math.ceil(width / 4))) for generator in generators])
    draws, threshold = words.view(np.uint16), round((1 - architecture.dropout) * 2**16)
    return {
        first: (draws[..., :first_width] < threshold).view(np.uint8),
        second: (draws[..., first_width:width] < threshold).view(np.uint8),
    }
