"""Marks for the tests that need an NVIDIA GPU."""

import pytest

from alexserve.engine.backends.sessions import choose_device

_DEVICE, _REASON = choose_device("auto")
_MARKS = [pytest.mark.gpu, pytest.mark.skipif(_DEVICE != "cuda", reason=_REASON)]
DEVICES = ["cpu", pytest.param("cuda", marks=_MARKS)]


def on_a_gpu(test):
    return _MARKS[0](_MARKS[1](test))
