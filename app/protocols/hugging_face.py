"""Hugging Face's image classification task."""

from typing import Annotated, Final, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict

from alexserve.app.direct_routes import DirectRoute
from alexserve.app.errors import error_responses
from alexserve.app.limits.api_key import require_key
from alexserve.app.openapi import EXAMPLE_IMAGE, request_body
from alexserve.app.protocols.common import classify_one
from alexserve.app.protocols.error_shapes import ErrorMessage
from alexserve.app.service import Service
from alexserve.app.uploads.json_bodies import Base64Text, from_base64
from alexserve.engine.engine import NamedImage
from alexserve.engine.tasks import Probabilities
from alexserve.options import LabelOptions, TopK

_ADVICE: Final = 'Send the file\'s own bytes, or {"inputs": BASE64, "parameters": {"top_k": 5}}'


class TaskParameters(BaseModel):
    model_config = ConfigDict(extra="forbid")

    top_k: TopK | None = None
    function_to_apply: Literal["softmax"] | None = None


class TaskRequest(BaseModel):
    inputs: Base64Text
    parameters: TaskParameters | None = None


class LabelScore(BaseModel):
    label: str
    score: float


_BODY: Final = request_body(TaskRequest, {"inputs": EXAMPLE_IMAGE, "parameters": {"top_k": 3}})


def hugging_face_routes(service: Service) -> APIRouter:
    guards, errors = require_key(service.settings), error_responses(ErrorMessage)
    router = APIRouter(tags=["Hugging Face"], dependencies=guards, responses=errors, route_class=DirectRoute)

    def parse(body: bytes) -> tuple[list[NamedImage], int | None]:
        message = service.uploads.validated(TaskRequest, body, _ADVICE)
        top_k = message.parameters.top_k if message.parameters else None
        return [NamedImage(None, from_base64(message.inputs))], top_k

    @router.post("/hf/{name}", response_model=list[LabelScore], openapi_extra=_BODY)
    async def image_classification(request: Request, name: str, options: Annotated[LabelOptions, Query()]) -> Response:
        """The likeliest labels of one image. The client sends raw bytes, or JSON if it has parameters."""
        model, options = service.engine.model(name), service.with_default_crops(options)
        with service.admission.reserve() as reservation:
            read = await service.uploads.read_with(parse, request, reservation)
            images, top_k = read if isinstance(read, tuple) else (read, None)
            task = Probabilities(model, LabelOptions(crops=options.crops, top_k=top_k or options.top_k))
            likeliest = await classify_one(service, request, reservation, task, images)
        return service.json_reply([{"label": label, "score": probability} for _, label, probability in likeliest])

    return router
