"""A forward and backward pass as one CUDA graph. Python launches kernels slower than a fast GPU runs them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor
    gradients: list[Tensor | None]


class ReplayedPass:
    """Runs a function that sets the parameters' gradients, which must be None before each call.

    It runs as usual on the first batch of each size, is recorded on the second, and is replayed from then on. Its
    output and the gradients are only valid until the next call.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters = list(parameters)
        self._recordings: dict[int, _Recording | None] = {}
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, backpropagate: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        size = len(inputs[0])
        if size not in self._recordings:
            self._recordings[size] = None
            return backpropagate(*inputs)
        recording = self._recordings[size] = self._recordings[size] or self._record(backpropagate, inputs)
        for recorded, given in zip(recording.inputs, inputs, strict=True):
            recorded.copy_(given)
        recording.graph.replay()
        for parameter, gradient in zip(self._parameters, recording.gradients, strict=True):
            parameter.grad = gradient
        return recording.output

    def _record(self, backpropagate: Callable[..., Tensor], examples: Iterable[Tensor]) -> _Recording:
        graph, inputs = torch.cuda.CUDAGraph(), [example.clone() for example in examples]
        # The thread that reads the next batch may be pinning memory, which the default mode would take for an error.
        with torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"):
            output = backpropagate(*inputs)
        return _Recording(graph, inputs, output, [parameter.grad for parameter in self._parameters])
