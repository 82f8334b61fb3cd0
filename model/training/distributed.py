"""The processes that train together: those that torchrun started, or this one alone."""

import ctypes
import importlib
import logging
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Final, TypeVar

import torch
from torch import distributed

from alexserve.errors import AlexserveError

T = TypeVar("T")

_M_TRIM_THRESHOLD: Final = -1
_M_MMAP_MAX: Final = -4


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        """Only the main process reads and writes the output folder, so machines need not share one."""
        return self.rank == 0

    @property
    def dtype(self) -> torch.dtype:
        """bfloat16 where the hardware has it. Emulated, it is far slower than float32."""
        if self.device.type == "cuda":
            fast = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            fast = torch.cpu.get_capabilities().get("avx512_bf16", False)
        return torch.bfloat16 if fast else torch.float32

    def mixed_precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def gather(self, value: T) -> list[T]:
        """Every process's value, in order of rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def from_main(self, work: Callable[[], T]) -> T:
        """Run `work` in the main process, and broadcast its result or its error to all."""
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = work()
            except (AlexserveError, OSError) as error:
                outcome[0] = error
        if self.world_size > 1:
            distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        result: T = outcome[0]
        return result


@contextmanager
def init_distributed() -> Iterator[DistributedContext]:
    _reuse_freed_memory()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True  # so that a resumed run matches an uninterrupted one
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield DistributedContext(device)
        return
    # PyTorch would import this later, and its default arguments would then keep the group and its threads for good.
    # A thread that frees a tensor while Python exits aborts the process.
    importlib.import_module("torch.distributed.nn")
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        context = DistributedContext(device, distributed.get_rank(), distributed.get_world_size())
        if not context.is_main:
            logging.getLogger("alexserve").setLevel(logging.WARNING)
        yield context
    finally:
        distributed.destroy_process_group()


def _reuse_freed_memory() -> None:
    """Stop glibc from unmapping freed tensors. Faulting their pages in again takes a quarter of each step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
