"""Train an AlexNet, export it to ONNX and serve it fast.

>>> alexserve.Classifier().predict("photo.jpg").label
'sunflowers'
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from alexserve.classifier import Classifier
    from alexserve.engine.results import Failure, Prediction, Result
    from alexserve.model.errors import AlexserveError

__all__ = ["AlexserveError", "Classifier", "Failure", "Prediction", "Result"]

_HOMES = {
    "AlexserveError": "alexserve.model.errors",
    "Classifier": "alexserve.classifier",
    "Failure": "alexserve.engine.results",
    "Prediction": "alexserve.engine.results",
    "Result": "alexserve.engine.results",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that `alexserve --help` need not load ONNX Runtime."""
    if name not in _HOMES:
        raise AttributeError(f"module 'alexserve' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
