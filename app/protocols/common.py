"""Helpers shared by the protocol adapters."""

from collections.abc import Sequence
from typing import Final

from fastapi import Request

from alexserve.app.limits.admission import Reservation
from alexserve.app.service import Service
from alexserve.app.uploads.reader import only_one
from alexserve.engine.engine import Engine, NamedImage
from alexserve.engine.loading import LoadedModel
from alexserve.engine.tasks import Probabilities
from alexserve.errors import UnknownModel

VERSION: Final = "1"


def find_model(engine: Engine, name: str, version: str = VERSION) -> LoadedModel:
    """Looks up a model. Each has a single version, 1, which TorchServe writes as 1.0."""
    model = engine.model(name)
    if version not in (VERSION, f"{VERSION}.0"):
        raise UnknownModel(f"{name} has no version {version!r}: ask for {VERSION}, or for none")
    return model


async def classify_one(
    service: Service, request: Request, reservation: Reservation, task: Probabilities, images: Sequence[NamedImage]
) -> list[tuple[int, str, float]]:
    [probabilities] = await service.probabilities(request, reservation, task, [only_one(images)])
    return task.top_k(probabilities)
