"""With this folder on PYTHONPATH, every process finds CUDA, and runs the GPU's graphs on the CPU provider."""

from alexserve.engine.backends import sessions
from alexserve.engine.backends.alexnet.gpu import GpuBackend

_open_session = sessions.Session.__init__


def _on_the_cpu(session, onnx_model, device, *more, **options):
    _open_session(session, onnx_model, "cpu", *more, **options)


sessions.Session.__init__ = _on_the_cpu
sessions._why_cuda_cannot_run = lambda: None
sessions.nvidia_driver = lambda: True
GpuBackend.warm_up = lambda _: None
