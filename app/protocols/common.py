"""What more than one protocol needs."""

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


def model_at(engine: Engine, name: str, version: str = VERSION) -> LoadedModel:
    """A model has one version, which TorchServe spells 1.0."""
    model = engine.model(name)
    if version not in (VERSION, f"{VERSION}.0"):
        raise UnknownModel(f"{name} has no version {version!r}: ask for {VERSION}, or for none")
    return model


async def labels_of_one(
    service: Service, request: Request, reservation: Reservation, task: Probabilities, images: Sequence[NamedImage]
) -> list[tuple[int, str, float]]:
    [probabilities] = await service.probabilities(request, reservation, task, [only_one(images)])
    return task.top_k(probabilities)
