"""ONNX Runtime: choosing a device that really works, and running graphs on it."""

import contextlib
import ctypes
import io
import sys
from collections.abc import Iterator
from functools import cache
from typing import Final, Literal, TypeAlias

import numpy as np
import onnxruntime

from alexserve.engine.graph import Floats, Graph
from alexserve.model.errors import DeviceUnavailable, InferenceFailed, one_line
from alexserve.model.options import DeviceChoice

Device = Literal["cuda", "cpu"]
Operand: TypeAlias = np.ndarray | onnxruntime.OrtValue

_PROVIDERS: Final = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}
_CUDA_OPTIONS: Final = {
    "use_tf32": "0",  # the default would make "fp32" a reduced precision that nothing has checked
    "arena_extend_strategy": "kSameAsRequested",  # each session has an arena, which would otherwise double as it grows
}
_NO_LIBRARIES: Final = 'its libraries did not load: pip install ".[cuda]"'
_ONLY_FATAL_MESSAGES: Final = 4  # every error also arrives as an exception


class Session:
    """A graph. Many threads may call it at once."""

    def __init__(self, onnx_model: bytes, device: Device, guard_int8: bool = False, threads: int = 1) -> None:
        """`guard_int8` avoids the instructions that `int8_saturates` detects. That is slower on any x86 CPU.

        `threads` counts the caller's own.
        """
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _ONLY_FATAL_MESSAGES
        options.add_session_config_entry("session.x64quantprecision", str(int(guard_int8)))
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, the cores are for others
        options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(device == "cuda")))
        provider = (_PROVIDERS[device], _CUDA_OPTIONS if device == "cuda" else {})
        self._device = device
        self._session = onnxruntime.InferenceSession(onnx_model, options, [provider], enable_fallback=False)
        if _PROVIDERS[device] not in self._session.get_providers():
            raise DeviceUnavailable(_NO_LIBRARIES)
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]

    def __call__(self, *operands: Operand) -> list[Floats]:
        with _as_inference_failed():
            outputs: list[Floats] = self._session.run(self._outputs, dict(zip(self._inputs, operands, strict=True)))
        return outputs

    def keeping_first_output(self, array: np.ndarray) -> tuple[Operand, Floats]:
        """For a graph with two outputs. The first stays on the device, for another session."""
        with _as_inference_failed():
            binding = self._session.io_binding()
            binding.bind_cpu_input(self._inputs[0], array)
            for name, device in zip(self._outputs, [self._device, "cpu"], strict=True):
                binding.bind_output(name, device)
            self._session.run_with_iobinding(binding)
            kept, fetched = binding.get_outputs()
            return kept, fetched.numpy().copy()


@contextlib.contextmanager
def _as_inference_failed() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        raise InferenceFailed(f"ONNX Runtime failed: {one_line(error)}") from error


@cache
def int8_saturates() -> bool:
    """Whether this CPU adds pairs of unsigned x signed products in 16 bits, as x86 does without VNNI."""
    size = 64
    graph = Graph("rows", np.uint8, [size, size])
    products = graph("MatMulInteger", graph.input, np.full((size, size), 127, np.int8))
    graph.add_output("sums", products, [size, size], np.int32)
    [sums] = Session(graph.finish(), "cpu")(np.full((size, size), 255, np.uint8))
    return bool((sums != size * 127 * 255).any())


def choose_device(choice: DeviceChoice) -> tuple[Device, str]:
    """The device, and why it was taken."""
    if choice == "cpu":
        return "cpu", "as asked"
    obstacle = _why_cuda_cannot_run()
    if obstacle is None:
        return "cuda", "a trial convolution ran on it"
    if choice == "cuda":
        raise DeviceUnavailable(f"CUDA cannot run here: {obstacle}")
    return "cpu", f"CUDA cannot run here: {obstacle}"


def _why_cuda_cannot_run() -> str | None:
    # The GPU build lists CUDA on any machine, and would quietly use the CPU instead. Only running tells.
    if _PROVIDERS["cuda"] not in onnxruntime.get_available_providers():
        return "this build of ONNX Runtime has no CUDA support"
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "there is no NVIDIA driver"
    if status := driver.cuInit(0):
        return f"the NVIDIA driver found no usable GPU (error {status})"
    onnxruntime.set_default_logger_severity(_ONLY_FATAL_MESSAGES)  # or it explains a missing library at length
    ones = np.ones((1, 1, 3, 3), np.float32)
    graph = Graph("ones", np.float32, ones.shape)
    graph.add_output("sum", graph("Conv", graph.input, ones), [1, 1, 1, 1])
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it prints, and standard output is for results
            onnxruntime.preload_dlls()
        Session(graph.finish(), "cuda")(ones)
    except Exception as error:
        # Without its libraries the provider is left out, and then the CPU is refused in its place.
        return _NO_LIBRARIES if "fallback to CPU EP" in str(error) else one_line(error)
    return None
