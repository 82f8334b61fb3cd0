"""Train an AlexNet, export it to ONNX and serve it fast.

>>> alexserve.Classifier().predict("photo.jpg").label
'sunflowers'
"""

from importlib import import_module
from typing import TYPE_CHECKING

from alexserve.errors import AlexserveError

if TYPE_CHECKING:
    from alexserve.classifier import Classifier
    from alexserve.engine.results import ExplainedResult, Failure, Result, UncertainResult

__all__ = ["AlexserveError", "Classifier", "ExplainedResult", "Failure", "Result", "UncertainResult"]


def __getattr__(name: str) -> object:
    """Import on first use, so that `alexserve --help` need not load ONNX Runtime."""
    if name not in __all__:
        raise AttributeError(f"module 'alexserve' has no attribute {name!r}")
    return getattr(import_module("alexserve.classifier"), name)
