"""Hugging Face's image classification task."""

from typing import Annotated, Final, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict

from alexserve.app.api_key import key_checks
from alexserve.app.errors import error_responses
from alexserve.app.openapi import EXAMPLE_IMAGE, request_body
from alexserve.app.protocols.common import LabelOptions, labels_of_one
from alexserve.app.protocols.error_shapes import ErrorMessage
from alexserve.app.schemas import TopK, json_response
from alexserve.app.service import Service
from alexserve.app.uploads import from_base64, is_json
from alexserve.engine.core import NamedImage
from alexserve.engine.questions import Probabilities

_ADVICE: Final = 'Send the file\'s own bytes, or {"inputs": BASE64, "parameters": {"top_k": 5}}'


class TaskParameters(BaseModel):
    model_config = ConfigDict(extra="forbid")

    top_k: TopK | None = None
    function_to_apply: Literal["softmax"] | None = None


class Task(BaseModel):
    model_config = ConfigDict(cache_strings=False)

    inputs: str
    parameters: TaskParameters | None = None


class LabelScore(BaseModel):
    label: str
    score: float


_BODY: Final = request_body(Task, {"inputs": EXAMPLE_IMAGE, "parameters": {"top_k": 3}})


def hugging_face_routes(service: Service) -> APIRouter:
    router = APIRouter(
        tags=["Hugging Face"], dependencies=key_checks(service.settings), responses=error_responses(ErrorMessage)
    )

    def parse(body: bytes) -> tuple[list[NamedImage], int | None]:
        task = service.uploads.validated(Task, body, _ADVICE)
        return [NamedImage(None, from_base64(task.inputs))], task.parameters.top_k if task.parameters else None

    @router.post("/hf/{name}", response_model=list[LabelScore], openapi_extra=_BODY)
    async def image_classification(request: Request, name: str, options: Annotated[LabelOptions, Query()]) -> Response:
        """The likeliest labels of one picture. The client sends its bytes, or JSON once there are parameters."""
        model, content_type = service.engine.model(name), request.headers.get("content-type")
        with service.admission.place() as place:
            if is_json(content_type):
                images, top_k = await service.uploads.parsed(parse, place.read(request))
            else:
                images, top_k = await service.uploads.read(content_type, place.read(request)), None
            question = Probabilities(model, options.crops.value, top_k or options.top_k)
            likeliest = await labels_of_one(service, request, place, question, images)
        return json_response([{"label": label, "score": probability} for _, label, probability in likeliest])

    return router
