"""ONNX Runtime: choosing a device that really works, and running graphs on it."""

import contextlib
import ctypes
import io
import sys
from functools import cache
from typing import Final, Literal

import numpy as np
import onnxruntime
from onnx import TensorProto

from alexserve.engine.graph import Floats, Graph
from alexserve.model.errors import DeviceUnavailable, InferenceFailed, one_line
from alexserve.model.options import DeviceChoice

Device = Literal["cuda", "cpu"]

_PROVIDERS: Final = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}
_ONLY_FATAL_MESSAGES: Final = 4  # every error also arrives as an exception


class Session:
    """A graph with one output. It runs on the calling thread, and many threads may call at once."""

    def __init__(self, onnx_model: bytes, device: Device, guard_int8: bool = False) -> None:
        """`guard_int8` avoids the instructions that `int8_saturates` detects. That is slower on any x86 CPU."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = _ONLY_FATAL_MESSAGES
        options.add_session_config_entry("session.x64quantprecision", str(int(guard_int8)))
        # TF32, CUDA's default, would make "fp32" a reduced precision that nothing has checked.
        provider = (_PROVIDERS[device], {"use_tf32": "0"} if device == "cuda" else {})
        self._session = onnxruntime.InferenceSession(onnx_model, options, [provider], enable_fallback=False)
        if _PROVIDERS[device] not in self._session.get_providers():
            raise DeviceUnavailable('its libraries did not load: pip install ".[cuda]"')
        self._inputs = [each.name for each in self._session.get_inputs()]

    def __call__(self, *arrays: np.ndarray) -> Floats:
        try:
            output: Floats = self._session.run(None, dict(zip(self._inputs, arrays, strict=True)))[0]
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise InferenceFailed(f"ONNX Runtime failed: {one_line(error)}") from error
        return output


@cache
def int8_saturates() -> bool:
    """Whether this CPU adds pairs of unsigned x signed products in 16 bits, as x86 does without VNNI."""
    size = 64
    graph = Graph("rows", np.uint8, [size, size])
    graph("Cast", graph("MatMulInteger", graph.input, np.full((size, size), 127, np.int8)), to=TensorProto.FLOAT)
    sums = Session(graph.finish("sums", [size, size]), "cpu")(np.full((size, size), 255, np.uint8))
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
    graph("Conv", graph.input, ones)
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it prints, and standard output is for results
            onnxruntime.preload_dlls()
        Session(graph.finish("sum", [1, 1, 1, 1]), "cuda")(ones)
    except Exception as error:
        return one_line(error)
    return None
