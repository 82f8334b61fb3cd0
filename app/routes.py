"""The routes."""

import secrets
from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import PlainTextResponse, RedirectResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import SecretStr

from alexserve.app.errors import NotReady, Unauthorised
from alexserve.app.metrics import Metrics
from alexserve.app.schemas import (
    PICTURES_BODY,
    ModelDescription,
    ModelList,
    PredictOptions,
    PredictReply,
    Status,
    json_response,
)
from alexserve.app.service import Service
from alexserve.engine.core import Engine, Question
from alexserve.engine.results import Problem


def model_routes(service: Service) -> APIRouter:
    """Every route that runs or describes a model. The API key guards them all."""
    key = service.settings.api_key
    router = APIRouter(
        prefix="/v1",
        tags=["models"],
        dependencies=[Depends(_key_check(key))] if key else [],
        responses={
            "4XX": {"model": Problem, "description": "The request's mistake. 413 is past a limit."},
            "5XX": {"model": Problem, "description": "503 is a full queue: retry after `Retry-After` seconds."},
        },
    )

    @router.post("/predict", response_model=PredictReply, openapi_extra=PICTURES_BODY)
    async def predict(request: Request, options: Annotated[PredictOptions, Query()]) -> Response:
        """The likeliest labels of each picture. A bad picture among good ones gets `error` in place of them."""
        model = service.engine.model(options.model)
        question = Question(model, options.crops.value, options.top_k)
        results = await service.answer(request, question)
        return json_response(
            PredictReply(
                model=model.name,
                device=model.device,
                precision=model.runner.precision,
                crops=question.crops,
                results=results,
            )
        )

    @router.get("/models")
    async def models() -> ModelList:
        """The models being served, the default one first."""
        return ModelList(
            models=[
                ModelDescription(
                    name=model.name,
                    architecture=model.manifest.architecture.preset,
                    labels=model.manifest.labels,
                    device=model.device,
                    precision=model.runner.precision,
                    calibrated=False,
                )
                for model in service.engine.models.values()
            ]
        )

    return router


def operator_routes(engine: Engine, metrics: Metrics) -> APIRouter:
    """Open to probes and scrapers, so they say nothing about any model."""
    router = APIRouter(tags=["operations"])

    @router.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")

    @router.get("/healthz")
    async def healthz() -> Status:
        """The process is alive."""
        return Status(status="alive")

    @router.get("/readyz", responses={503: {"model": Problem}})
    def readyz() -> Status:  # not async: it may run a model
        """Every model is loaded, warm and working."""
        if not engine.is_working():
            raise NotReady("a model keeps failing: the server's log has the cause")
        return Status(status="ready")

    @router.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


def _key_check(key: SecretStr) -> Callable[..., Awaitable[None]]:
    expected = key.get_secret_value().encode()

    async def check(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> None:
        # Starlette reads headers as Latin-1, so this gives back the bytes that were sent.
        if not given or not secrets.compare_digest(given.credentials.encode("latin-1"), expected):
            raise Unauthorised("the API key is missing or wrong: send the header Authorization: Bearer KEY")

    return check
