"""Request and response schemas."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Annotated, Final

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json
from starlette.datastructures import QueryParams

from alexserve.app.uploads.json_bodies import Base64Text
from alexserve.engine.results import EmbeddingResult, ExplainedResult, Failure, Result, UncertainResult
from alexserve.errors import InvalidRequest
from alexserve.images.preprocessing import Preprocessing
from alexserve.options import (
    CropCount,
    Device,
    EmbedOptions,
    ExplainOptions,
    Precision,
    PredictOptions,
    UncertaintyOptions,
)

Version = Annotated[str, Field(description="It changes whenever the model's weights or calibration do.")]


class ModelQuery(BaseModel):
    model: str = Field("", description="One of `/v1/models`. By default, the first.")


class PredictQuery(PredictOptions, ModelQuery): ...


class UncertaintyQuery(UncertaintyOptions, ModelQuery): ...


class ExplainQuery(ExplainOptions, ModelQuery): ...


class EmbedQuery(EmbedOptions, ModelQuery): ...


OPTION_NAMES: Final = {name for query in ModelQuery.__subclasses__() for name in query.model_fields}


def require_known_options(query: QueryParams, known: Collection[str]) -> None:
    """Refuses unknown and conflicting options. FastAPI would ignore a mistyped name, and use the last of two values."""
    given: dict[str, str] = {}
    for name, value in query.multi_items():
        if name not in known:
            nearest = get_close_matches(name[:100].lower(), known, 1, cutoff=0)
            advice = f"the nearest is {nearest[0]!r}, of {', '.join(known)}" if nearest else "it takes none"
            raise InvalidRequest(f"this route has no option {name!r}: {advice}")
        if given.setdefault(name, value) != value:
            raise InvalidRequest(f"the option {name!r} is given twice, as {given[name]!r} and {value!r}: give it once")


class Base64Images(BaseModel):
    """Give either `image` or `images`, as base64 or as data URLs."""

    model_config = ConfigDict(extra="forbid")

    image: Base64Text | None = None
    images: list[Base64Text] | None = None


class Reply(BaseModel):
    model: str
    version: Version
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


class EmbedReply(Reply):
    results: list[EmbeddingResult | Failure]


class ModelDescription(BaseModel):
    name: str
    version: Version
    architecture: str
    labels: tuple[str, ...]
    device: Device
    precision: Precision
    calibrated: bool = Field(description="False if the probabilities are the network's raw softmax.")
    uncertainty: bool = Field(description="Whether `/v1/uncertainty` is available for this model.")
    explain: bool = Field(description="Whether `/v1/explain` is available for this model.")
    crops: CropCount = Field(description="The default for `/v1/predict`.")
    preprocessing: Preprocessing


class ModelList(BaseModel):
    models: list[ModelDescription]


class Status(BaseModel):
    status: str


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")
