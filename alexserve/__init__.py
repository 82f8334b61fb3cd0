"""Train an AlexNet, export it to ONNX and serve it fast.

>>> alexserve.Classifier().predict("photo.jpg").label
'sunflowers'
"""

from importlib import import_module
from typing import TYPE_CHECKING

from alexserve.errors import AlexserveError

if TYPE_CHECKING:
    from alexserve.classifier import Classifier
    from alexserve.client import Client
    from alexserve.engine.results import EmbeddingResult, ExplainedResult, Failure, Result, UncertainResult
    from alexserve.evaluation.result import EvaluationResult
    from alexserve.workflows.evaluating import evaluate
    from alexserve.workflows.exporting import export_model
    from alexserve.workflows.training import train

__all__ = [
    "AlexserveError",
    "Classifier",
    "Client",
    "EmbeddingResult",
    "EvaluationResult",
    "ExplainedResult",
    "Failure",
    "Result",
    "UncertainResult",
    "evaluate",
    "export_model",
    "train",
]
_MODULES = {
    "Classifier": "classifier",
    "Client": "client",
    "EvaluationResult": "evaluation.result",
    "evaluate": "workflows.evaluating",
    "export_model": "workflows.exporting",
    "train": "workflows.training",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that `alexserve --help` and `Client` need not load ONNX Runtime."""
    if name not in __all__:
        raise AttributeError(f"module 'alexserve' has no attribute {name!r}")
    return getattr(import_module(f"alexserve.{_MODULES.get(name, 'engine.results')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
