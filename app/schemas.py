"""The shapes of requests and replies."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, Final

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field

from alexserve.engine.results import Failure, Result
from alexserve.engine.runner import Precision
from alexserve.engine.runtime import Device
from alexserve.model.options import TOP_K, CropCount


class Crops(IntEnum):
    TEN = 10
    CENTRE = 1


class PredictOptions(BaseModel):
    model: str = Field("", description="One of `/v1/models`. By default, the first.")
    top_k: int = Field(TOP_K, ge=1, description="How many labels to give. More than there are gives them all.")
    crops: Crops = Field(Crops.TEN, description="10 averages the ten crops' probabilities. 1 uses the centre crop.")


class Base64Images(BaseModel):
    """Give one of the two. A data URL is fine."""

    # Caching would keep short uploads alive.
    model_config = ConfigDict(extra="forbid", cache_strings=False)

    image: str | None = None
    images: list[str] | None = None


class PredictReply(BaseModel):
    model: str
    device: Device
    precision: Precision
    crops: CropCount
    results: list[Result | Failure] = Field(description="One for each picture, in order.")


class ModelDescription(BaseModel):
    name: str
    architecture: str
    labels: tuple[str, ...]
    device: Device
    precision: Precision
    calibrated: bool = Field(description="False where the probabilities are the network's own.")


class ModelList(BaseModel):
    models: list[ModelDescription]


class Status(BaseModel):
    status: str


_FILE: Final = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}

# Routes read their own bodies, so FastAPI cannot derive this.
PICTURES_BODY: Final[dict[str, Any]] = {
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {
                "schema": {"type": "object", "properties": {"files": {"type": "array", "items": _FILE}}}
            },
            "application/json": {"schema": Base64Images.model_json_schema()},
            "application/octet-stream": {"schema": _FILE},
        },
    }
}


def json_response(content: BaseModel, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(content.model_dump_json(), status, headers, "application/json")
