"""Preparing weights for int8 graphs. Each output channel gets a scale of its own."""

import math
from typing import Final

import numpy as np
from numpy.typing import NDArray

from alexserve.engine.backends.interface import Floats

TINY: Final = np.float32(1e-20)  # keeps a row of zeros from being divided by zero

Int8Weights = NDArray[np.int8]


def quantise_dense(weight: Floats, limit_pairs: bool) -> tuple[Int8Weights, Floats]:
    scale = _scales(weight, limit_pairs)
    levels = np.empty(weight.shape, np.int8)
    for row, values in enumerate(weight):  # all at once would need a second copy in float
        levels[row] = np.rint(values / scale[row])
    return levels, scale


def quantise_kernels(weight: Floats, least_scale: Floats, limit_pairs: bool) -> tuple[Int8Weights, Floats]:
    """Quantise [out, in, 1, taps], preserving each kernel's sum: the taps with the largest remainders round up.

    Neighbouring inputs are similar, so rounding errors that cancel within a kernel mostly cancel in its output too.
    """
    scale = np.maximum(_scales(weight.transpose(0, 2, 3, 1).reshape(len(weight), -1), limit_pairs), least_scale)
    whole, remainder = np.divmod(weight / scale[:, None, None, None], 1)
    rank = np.argsort(np.argsort(-remainder, kind="stable"), kind="stable")
    kernels = whole + (rank < np.rint(remainder.sum(axis=-1, keepdims=True)))
    return np.clip(kernels, -127, 127).astype(np.int8), scale


def regroup_kernels(weight: Floats, block: int) -> Floats:
    """Kernels with a stride of `block` -> kernels with a stride of 1, for an input whose blocks became channels."""
    width, channels, kernel, _ = weight.shape
    blocks = math.ceil(kernel / block)
    padding = (0, block * blocks - kernel)
    padded = np.pad(weight, [(0, 0), (0, 0), padding, padding]).reshape(width, channels, blocks, block, blocks, block)
    return padded.transpose(0, 3, 5, 1, 2, 4).reshape(width, -1, blocks, blocks)


def _scales(rows: Floats, limit_pairs: bool) -> Floats:
    """A scale for each row of weights. They must be in the order in which they are multiplied: channels last.

    Without VNNI, x86 adds the products of weights 0 and 1, 2 and 3 and so on in 16 bits. That cannot saturate while
    each pair's sum is within 128, as 255 * 128 < 2 ** 15. `limit_pairs` scales the sums to 127, and rounding adds at
    most 1. For trained weights that costs about a third of a bit, where halving every weight would cost a whole one.
    """
    largest = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    if limit_pairs:
        largest = np.maximum(largest, [np.abs(row[:-1:2] + row[1::2]).max(initial=0) for row in rows])
    scales: Floats = np.maximum(largest / 127, TINY)
    return scales
