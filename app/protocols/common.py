"""What more than one protocol needs."""

from collections.abc import Sequence
from typing import Final

from fastapi import Request
from pydantic import BaseModel

from alexserve.app.admission import Place
from alexserve.app.schemas import CropChoice, Crops, TopK
from alexserve.app.service import Service
from alexserve.app.uploads import only_one
from alexserve.engine.core import Engine, NamedImage
from alexserve.engine.loading import LoadedModel
from alexserve.engine.questions import Probabilities
from alexserve.model.errors import UnknownModel
from alexserve.model.options import TOP_K

VERSION: Final = "1"


class LabelOptions(BaseModel):
    top_k: TopK = TOP_K
    crops: CropChoice = Crops.TEN


def model_at(engine: Engine, name: str, version: str = VERSION) -> LoadedModel:
    """A model has one version, which TorchServe spells 1.0."""
    model = engine.model(name)
    if version not in (VERSION, f"{VERSION}.0"):
        raise UnknownModel(f"{name} has no version {version!r}: ask for {VERSION}, or for none")
    return model


async def labels_of_one(
    service: Service, request: Request, place: Place, question: Probabilities, images: Sequence[NamedImage]
) -> list[tuple[int, str, float]]:
    [probabilities] = await service.probabilities(request, place, question, [only_one(images)])
    return question.likeliest(probabilities)
