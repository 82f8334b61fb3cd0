"""The Open Inference Protocol v2 over REST, which Triton and KServe clients use."""

import asyncio
from functools import partial
from importlib.metadata import version
from typing import Annotated, Final

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel

from alexserve.app.errors import error_responses
from alexserve.app.limits.admission import Admission, CountedResponse
from alexserve.app.limits.api_key import require_key
from alexserve.app.openapi import BINARY_REPLY, EXAMPLE_IMAGE, request_body
from alexserve.app.protocols.common import VERSION, find_model
from alexserve.app.protocols.error_shapes import ErrorMessage
from alexserve.app.protocols.tensors import (
    JSON_LENGTH_HEADER,
    InferReply,
    InferRequest,
    ParsedRequest,
    read_request,
    write_reply,
)
from alexserve.app.service import Service
from alexserve.app.uploads.compression import accepted_encoding, compressed
from alexserve.engine.backends.interface import Floats
from alexserve.engine.loading import LoadedModel
from alexserve.engine.tasks import Probabilities
from alexserve.options import Crops, LabelOptions

_MAX_INLINE_VALUES: Final = 5000  # smaller replies are quicker to write than to hand to a thread
_PLATFORM: Final = "onnx_onnxv1"
_EXAMPLE: Final = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": [EXAMPLE_IMAGE]}]}


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class TensorConfig(BaseModel):
    name: str
    data_type: str
    dims: list[int]


class ModelConfig(BaseModel):
    name: str
    platform: str
    max_batch_size: int = 0
    """0 means that `dims` is the full shape. perf_analyzer cannot batch inputs whose `dims` is empty."""
    input: list[TensorConfig]
    output: list[TensorConfig]


class ModelReadiness(BaseModel):
    name: str
    ready: bool


def open_inference_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"], responses=error_responses(ErrorMessage))
    guards = require_key(service.settings)
    extensions = ["binary_tensor_data", "classification", "model_configuration"]
    about = ServerMetadata(name="alexserve", version=version("alexserve"), extensions=extensions)

    @router.get("", dependencies=guards)
    async def server_metadata() -> ServerMetadata:
        return about

    @router.get("/health/live")
    async def server_live() -> dict[str, bool]:
        return {"live": True}

    @router.get("/health/ready")
    def server_ready() -> dict[str, bool]:  # not async: it may run a model
        service.require_ready()
        return {"live": True, "ready": True}

    async def by_name(name: str) -> LoadedModel:
        return find_model(service.engine, name)

    async def by_version(name: str, version: str) -> LoadedModel:
        return find_model(service.engine, name, version)

    for path, find in (("/models/{name}", by_name), ("/models/{name}/versions/{version}", by_version)):
        router.include_router(_model_routes(service, path, Depends(find)), dependencies=guards)
    return router


def _model_routes(service: Service, path: str, from_path: object) -> APIRouter:
    router = APIRouter(prefix=path)
    body = request_body(InferRequest, _EXAMPLE, form=False)
    default_crops = service.settings.crops

    @router.post("/infer", response_model=InferReply, responses={200: BINARY_REPLY}, openapi_extra=body)
    async def infer(
        request: Request, model: Annotated[LoadedModel, from_path], crops: Annotated[Crops, Query()] = default_crops
    ) -> Response:
        """Every class's probability for each image, or only the likeliest classes if `classification` is set."""
        parse = partial(read_request, service.uploads, request.headers.get(JSON_LENGTH_HEADER))
        with service.admission.reserve() as reservation:
            parsed = await service.uploads.parsed(parse, request, reservation)
            task = Probabilities(model, LabelOptions(crops=parsed.crops or crops, top_k=parsed.classification or 1))
            rows = await service.probabilities(request, reservation, task, parsed.images)
            respond = partial(_response, service.admission, parsed, task, rows, accepted_encoding(request))
            is_small = len(rows) * len(rows[0]) <= _MAX_INLINE_VALUES
            return respond() if is_small else await asyncio.to_thread(respond)

    @router.get("")
    async def model_metadata(model: Annotated[LoadedModel, from_path]) -> ModelMetadata:
        return ModelMetadata(
            name=model.name,
            versions=[VERSION],
            platform=_PLATFORM,
            inputs=[TensorMetadata(name="image", datatype="BYTES", shape=[-1])],
            outputs=[TensorMetadata(name="probabilities", datatype="FP32", shape=[-1, len(model.labels)])],
        )

    @router.get("/config")
    async def model_config(model: Annotated[LoadedModel, from_path]) -> ModelConfig:
        """The metadata as a Triton model configuration, which perf_analyzer reads before it starts."""
        return ModelConfig(
            name=model.name,
            platform=_PLATFORM,
            input=[TensorConfig(name="image", data_type="TYPE_STRING", dims=[-1])],
            output=[TensorConfig(name="probabilities", data_type="TYPE_FP32", dims=[-1, len(model.labels)])],
        )

    @router.get("/ready")
    def model_ready(model: Annotated[LoadedModel, from_path]) -> ModelReadiness:
        service.require_ready()
        return ModelReadiness(name=model.name, ready=True)

    return router


def _response(
    admission: Admission, parsed: ParsedRequest, task: Probabilities, rows: list[Floats], encoding: str | None
) -> Response:
    json, binary = write_reply(parsed, task, rows)
    body, headers = json + binary, {JSON_LENGTH_HEADER: str(len(json))} if binary else {}
    if encoding:
        body, headers["Content-Encoding"] = compressed(body, encoding), encoding
    return CountedResponse(admission, body, "application/octet-stream" if binary else "application/json", headers)
