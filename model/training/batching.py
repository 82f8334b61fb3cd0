"""Bringing batches of rows to the training device, from the disk or from a GPU's own memory."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Final

import numpy as np
import torch
from torch import Tensor

Array = np.ndarray | Tensor
"""A tensor is already on the device."""

_MAX_SHARE_OF_FREE_MEMORY: Final = 0.25


def kept_on_gpu(arrays: Sequence[np.ndarray], device: torch.device) -> Sequence[Array]:
    """Copy the arrays to a GPU that has room to spare. A fast one needs rows sooner than a host can send them."""
    if device.type != "cuda":
        return arrays
    free, _ = torch.cuda.mem_get_info(device)
    if sum(array.nbytes for array in arrays) > _MAX_SHARE_OF_FREE_MEMORY * free:
        return arrays
    return [torch.from_numpy(array).to(device) for array in arrays]


def batches(arrays: Sequence[Array], indices: Sequence[np.ndarray], device: torch.device) -> Iterator[list[Tensor]]:
    """Yield each batch's rows of every array."""
    if tensors := [array for array in arrays if isinstance(array, Tensor)]:
        all_rows = torch.from_numpy(np.concatenate(indices)).to(device)
        for rows in torch.split(all_rows, [len(each) for each in indices]):
            yield [tensor.index_select(0, rows) for tensor in tensors]
    else:
        yield from _prefetched(arrays, indices, device)


def _prefetched(arrays: Sequence[Array], indices: Sequence[np.ndarray], device: torch.device) -> Iterator[list[Tensor]]:
    on_gpu = device.type == "cuda"

    def read(rows: np.ndarray) -> list[Tensor]:
        tensors = [torch.from_numpy(array[rows]) for array in arrays]
        return [tensor.pin_memory() for tensor in tensors] if on_gpu else tensors

    with ThreadPoolExecutor(1, initializer=partial(torch.cuda.set_device, device) if on_gpu else None) as reader:
        upcoming = [reader.submit(read, rows) for rows in indices[:1]]
        for position in range(1, len(indices) + 1):
            upcoming += [reader.submit(read, rows) for rows in indices[position : position + 1]]
            yield [tensor.to(device, non_blocking=True) for tensor in upcoming.pop(0).result()]
