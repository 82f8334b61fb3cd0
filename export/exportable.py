"""What the export needs from a network of any kind."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import JsonValue

from alexserve.datasets.seen import SeenImages
from alexserve.engine.backends.interface import Backend
from alexserve.images.preprocessing import Pixels, Preprocessing
from alexserve.labels import Labels
from alexserve.manifest import OnnxNetwork, Quantisation
from alexserve.model.architecture import Architecture
from alexserve.options import Precision


class Measurements(NamedTuple):
    largest_value: float
    """Among the weights and the activations."""
    quantisations: Sequence[Sequence[Quantisation]]
    """The ways to run it in int8, if any, in groups of equal speed. The fastest group comes first."""


@dataclass(eq=False)
class Exportable(ABC):
    onnx_model: bytes
    architecture: Architecture | OnnxNetwork
    labels: Labels
    preprocessing: Preprocessing
    provenance: dict[str, JsonValue]
    seen: SeenImages = field(default_factory=SeenImages)

    @abstractmethod
    def measure(self, synthetic: Sequence[Pixels], photos: Sequence[Pixels]) -> Measurements:
        """Observe the activations on these images' centre crops. There may be no photos."""

    @abstractmethod
    def backend(self, precision: Precision, quantisation: Quantisation | None = None) -> Backend:
        """The graphs that will serve the model in this precision, run on the CPU. int8 needs `quantisation`."""
