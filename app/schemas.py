"""The shapes of requests and replies."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from enum import IntEnum
from typing import Annotated, Final

from fastapi import Request, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_core import to_json

from alexserve.app.json_bodies import Base64Text
from alexserve.engine.results import ExplainedResult, Failure, Result, UncertainResult
from alexserve.engine.runtime import Device
from alexserve.model.errors import InvalidRequest
from alexserve.model.options import COVERAGE, SAMPLES, TOP_K, CropCount, Precision

_EMPTY_IS_NONE: Final = BeforeValidator(lambda value: None if value == "" else value)


class Crops(IntEnum):
    TEN = 10
    CENTRE = 1


TopK = Annotated[int, Field(ge=1, description="How many labels to give. More than there are gives them all.")]
CropChoice = Annotated[Crops, Field(description="10 averages the ten crops' probabilities. 1 uses the centre crop.")]


class Options(BaseModel):
    model: str = Field("", description="One of `/v1/models`. By default, the first.")
    top_k: TopK = TOP_K
    coverage: float = Field(COVERAGE, gt=0, lt=1, description="How often `prediction_set` must hold the true label.")


class PredictOptions(Options):
    crops: CropChoice = Crops.TEN


class UncertaintyOptions(Options):
    crops: CropChoice = Crops.CENTRE
    samples: int = Field(SAMPLES, ge=2, description="How many times to draw the dropout masks.")
    seed: Annotated[int | None, _EMPTY_IS_NONE] = Field(None, ge=0, lt=2**64, description="Repeats an answer exactly.")


class ExplainOptions(Options):
    crops: Crops = Field(Crops.CENTRE, description="Makes no difference: a heat map is always of the centre crop.")
    label: str = Field("", description="The label to explain. By default, the likeliest.")


OPTION_NAMES: Final = {name for kind in Options.__subclasses__() for name in kind.model_fields}


def require_known_options(request: Request, known: Collection[str] = ()) -> None:
    """FastAPI ignores a mistyped name and takes the last of two values, and either would answer another question."""
    given: dict[str, str] = {}
    for name, value in request.query_params.multi_items():
        if name not in known:
            nearest = get_close_matches(name[:100].lower(), known, 1, cutoff=0)
            advice = f"the nearest is {nearest[0]!r}, of {', '.join(known)}" if nearest else "it takes none"
            raise InvalidRequest(f"this route has no option {name!r}: {advice}")
        if given.setdefault(name, value) != value:
            raise InvalidRequest(f"the option {name!r} is given twice, as {given[name]!r} and {value!r}: give it once")


class Base64Images(BaseModel):
    """Give one of the two. A data URL is fine."""

    model_config = ConfigDict(extra="forbid")

    image: Base64Text | None = None
    images: list[Base64Text] | None = None


class Reply(BaseModel):
    model: str
    device: Device
    precision: Precision
    crops: CropCount


class PredictReply(Reply):
    results: list[Result | Failure]


class UncertaintyReply(Reply):
    samples: int
    seed: int
    results: list[UncertainResult | Failure]


class ExplainReply(Reply):
    results: list[ExplainedResult | Failure]


class ModelDescription(BaseModel):
    name: str
    architecture: str
    labels: tuple[str, ...]
    device: Device
    precision: Precision
    calibrated: bool = Field(description="False where the probabilities are the network's own.")
    uncertainty: bool = Field(description="Whether `/v1/uncertainty` works for it.")


class ModelList(BaseModel):
    models: list[ModelDescription]


class Status(BaseModel):
    status: str


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")
