"""ONNX Runtime: choosing a device that really works, and running graphs on it."""

import contextlib
import ctypes
import io
import sys
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Final, TypeAlias

import numpy as np
import onnxruntime

from alexserve.engine.backends.graph_builder import Graph
from alexserve.engine.backends.interface import Floats
from alexserve.errors import DeviceUnavailable, InferenceFailed, one_line
from alexserve.options import Device, DeviceChoice

SessionInput: TypeAlias = np.ndarray | onnxruntime.OrtValue

_PROVIDERS: Final = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}
_NO_LIBRARIES: Final = 'its libraries did not load: pip install ".[cuda]"'
ONLY_FATAL_MESSAGES: Final = 4  # every error also arrives as an exception


class Session:
    """An ONNX Runtime session. Several threads may call it at once."""

    def __init__(
        self,
        onnx_model: bytes | Path,
        device: Device,
        guard_int8: bool = False,
        threads: int = 1,
        fp16: bool = False,
        cpu_fallback: bool = False,
        channels_last: bool = False,
    ) -> None:
        """`guard_int8` avoids the instructions that `int8_saturates` detects. That is slower on any x86 CPU.

        `threads` includes the calling thread. `fp16` means that all of the graph's multiplications are in fp16.
        `cpu_fallback` lets a GPU session run on the CPU any node that CUDA lacks. `channels_last` is the layout
        that it convolves in.
        """
        options = _options(guard_int8, threads)
        # Memory patterns allocate an extra block for each input shape, which wastes GPU memory.
        options.enable_mem_pattern = device == "cpu"
        if isinstance(onnx_model, Path):  # an arena would keep the memory in which the weights were packed again
            options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        options.add_session_config_entry(
            "session.disable_cpu_ep_fallback", str(int(device == "cuda" and not cpu_fallback))
        )
        provider = (_PROVIDERS[device], _cuda_options(fp16, channels_last) if device == "cuda" else {})
        self._device = device
        # Concurrent runs would each need GPU memory, and the warm-up reserves enough for only one.
        self.running = threading.RLock() if device == "cuda" else contextlib.nullcontext()
        self._session = onnxruntime.InferenceSession(onnx_model, options, [provider], enable_fallback=False)
        if _PROVIDERS[device] not in self._session.get_providers():
            raise DeviceUnavailable(_NO_LIBRARIES)
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A session cannot leave its process. So a backend that is pickled has None in its place."""
        return type(None), ()

    def __call__(self, *operands: SessionInput) -> list[Floats]:
        return self.fetching(len(self._outputs), *operands)

    def fetching(self, count: int, *operands: SessionInput) -> list[Floats]:
        """Run, and return only the first `count` outputs."""
        with self.running, _as_inference_failed():
            feed = dict(zip(self._inputs, operands, strict=True))
            outputs: list[Floats] = self._session.run(self._outputs[:count], feed)
        return outputs

    def keeping_first_output(self, *operands: SessionInput) -> tuple[SessionInput, list[Floats]]:
        """Run, leaving the first output on the device for another session. The rest are returned as arrays."""
        with self.running, _as_inference_failed():
            binding = self._session.io_binding()
            for name, operand in zip(self._inputs, operands, strict=True):
                bind = binding.bind_cpu_input if isinstance(operand, np.ndarray) else binding.bind_ortvalue_input
                bind(name, operand)
            for position, name in enumerate(self._outputs):
                binding.bind_output(name, "cpu" if position else self._device)
            self._session.run_with_iobinding(binding)
            kept, *fetched = binding.get_outputs()
            return kept, [each.numpy().copy() for each in fetched]


def save_for_sharing(source: Path, target: Path, guard_int8: bool) -> None:
    """Save a CPU graph with its weights beside it, both plain and packed for this CPU. Sessions map them into memory.

    A session packs the plain weights again, and takes the saved ones only if they hash the same. So a CPU that packs
    differently gets a copy of its own, and still the right answers. Raises `InferenceFailed`.
    """
    options = _options(guard_int8, threads=1)
    # The levels above this one rewrite the graph for the CPU at hand, so they are left to each session.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", f"{target.stem}.data")
    options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
    with _as_inference_failed():
        options.optimized_model_filepath = str(target)
        onnxruntime.InferenceSession(source, options, [_PROVIDERS["cpu"]], enable_fallback=False)


def _options(guard_int8: bool, threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = ONLY_FATAL_MESSAGES
    options.add_session_config_entry("session.x64quantprecision", str(int(guard_int8)))
    options.add_session_config_entry("session.force_spinning_stop", "1")  # free the cores between runs
    return options


def _cuda_options(fp16: bool, channels_last: bool) -> dict[str, str]:
    return {
        # TF32 would make "fp32" an unchecked reduced precision. It stays on for fp16, whose convolutions cannot use
        # tensor cores without it.
        "use_tf32": str(int(fp16)),
        "prefer_nhwc": str(int(channels_last)),
        # Each session has an arena, which would otherwise double as it grows.
        "arena_extend_strategy": "kSameAsRequested",
    }


@contextlib.contextmanager
def _as_inference_failed() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        raise InferenceFailed(f"ONNX Runtime failed: {one_line(error)}") from error


@cache
def int8_saturates(limit_pairs: bool = False) -> bool:
    """Whether uint8 x int8 products saturate on this CPU. Without VNNI, x86 sums pairs of them in 16 bits.

    `limit_pairs` asks about weights that were quantised with that option, which no known CPU saturates on.
    """
    size, pair = 64, [127, 1 if limit_pairs else 127]
    weights = np.tile(np.array(pair, np.int8)[:, None], (size // 2, size))
    graph = Graph("rows", np.uint8, [size, size])
    products = graph("MatMulInteger", graph.input, weights)
    graph.add_output("sums", products, [size, size], np.int32)
    [sums] = Session(graph.serialise(), "cpu")(np.full((size, size), 255, np.uint8))
    return bool((sums != size // 2 * sum(pair) * 255).any())


def choose_device(choice: DeviceChoice) -> tuple[Device, str]:
    """Return the device, and the reason for choosing it."""
    if choice == "cpu":
        return "cpu", "as asked"
    problem = _why_cuda_cannot_run()
    if problem is None:
        return "cuda", "a trial convolution ran on it"
    if choice == "cuda":
        raise DeviceUnavailable(f"CUDA cannot run here: {problem}")
    return "cpu", f"CUDA cannot run here: {problem}"


def nvidia_driver() -> ctypes.CDLL | None:
    """It is not initialised, so the process may still fork."""
    with contextlib.suppress(OSError):
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    return None


def _why_cuda_cannot_run() -> str | None:
    # The GPU build lists CUDA on any machine, and would quietly use the CPU instead. So run a test graph.
    if _PROVIDERS["cuda"] not in onnxruntime.get_available_providers():
        return "this build of ONNX Runtime has no CUDA support"
    if not (driver := nvidia_driver()):
        return "there is no NVIDIA driver"
    if status := driver.cuInit(0):
        return f"the NVIDIA driver found no usable GPU (error {status})"
    onnxruntime.set_default_logger_severity(ONLY_FATAL_MESSAGES)  # a missing library is logged at length
    ones = np.ones((1, 1, 3, 3), np.float32)
    graph = Graph("ones", np.float32, ones.shape)
    graph.add_output("sum", graph("Conv", graph.input, ones), [1, 1, 1, 1])
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it prints, and standard output is for results
            onnxruntime.preload_dlls()
        Session(graph.serialise(), "cuda")(ones)
    except Exception as error:
        # Without its libraries the CUDA provider is skipped, and the error is about the disabled CPU fallback.
        return _NO_LIBRARIES if "fallback to CPU EP" in str(error) else one_line(error)
    return None
