"""The /v1 routes, and the health and metrics routes."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from alexserve.app.direct_routes import StrictRoute
from alexserve.app.errors import error_responses
from alexserve.app.limits.admission import CountedResponse
from alexserve.app.limits.api_key import has_access, require_key
from alexserve.app.monitoring.metrics import Metrics
from alexserve.app.monitoring.window import WindowSummary
from alexserve.app.openapi import IMAGES_BODY, PREVIEW_REPLY
from alexserve.app.schemas import (
    EmbedQuery,
    EmbedReply,
    ExplainQuery,
    ExplainReply,
    ModelDescription,
    ModelList,
    ModelQuery,
    PredictQuery,
    PredictReply,
    Status,
    UncertaintyQuery,
    UncertaintyReply,
)
from alexserve.app.service import Service
from alexserve.engine.results import Problem
from alexserve.engine.tasks import Embed, Explain, Predict, Task, Uncertainty
from alexserve.errors import TooLarge


def model_routes(service: Service) -> APIRouter:
    """The /v1 routes. All of them require the API key, if one is set."""
    engine, settings = service.engine, service.settings
    router = _v1_router(service, "models")

    @router.post("/predict", response_model=PredictReply, openapi_extra=IMAGES_BODY)
    async def predict(request: Request, options: Annotated[PredictQuery, Query()]) -> Response:
        """The likeliest labels of each image. If only some images are bad, each of those gets an `error` entry."""
        task = Predict(engine.model(options.model), service.with_default_crops(options))
        return service.json_reply(PredictReply(**_reply_fields(task), results=await service.answer(request, task)))

    async def uncertainty(request: Request, options: Annotated[UncertaintyQuery, Query()]) -> Response:
        """Monte-Carlo dropout: the mean and spread of the probabilities over many dropout samples."""
        if options.samples > settings.max_samples:
            raise TooLarge(f"samples is over the limit of {settings.max_samples}")
        task = Uncertainty(engine.model(options.model), options)
        results = await service.answer(request, task)
        return service.json_reply(
            UncertaintyReply(**_reply_fields(task), samples=options.samples, seed=task.seed, results=results)
        )

    if settings.uncertainty:
        router.post("/uncertainty", response_model=UncertaintyReply, openapi_extra=IMAGES_BODY)(uncertainty)

    @router.post("/explain", response_model=ExplainReply, openapi_extra=IMAGES_BODY)
    async def explain(request: Request, options: Annotated[ExplainQuery, Query()]) -> Response:
        """A heat map of the parts of each image that support a label."""
        task = Explain(engine.model(options.model), options)
        return service.json_reply(ExplainReply(**_reply_fields(task), results=await service.answer(request, task)))

    @router.post("/embed", response_model=EmbedReply, openapi_extra=IMAGES_BODY)
    async def embed(request: Request, options: Annotated[EmbedQuery, Query()]) -> Response:
        """A vector of unit length for each image, for similarity search. Compare only vectors of the same `version`."""
        task = Embed(engine.model(options.model), options)
        return service.json_reply(EmbedReply(**_reply_fields(task), results=await service.answer(request, task)))

    @router.post("/preview", response_class=Response, responses={200: PREVIEW_REPLY}, openapi_extra=IMAGES_BODY)
    async def preview(request: Request) -> Response:
        """One image as the server sees it: upright, in sRGB, and small enough to show."""
        jpeg, width, height = await service.preview(request)
        size = {"X-Image-Width": str(width), "X-Image-Height": str(height)}
        return CountedResponse(service.admission, jpeg, "image/jpeg", size)

    @router.get("/models", response_model=ModelList)
    async def models(request: Request) -> Response:
        """The models being served, the default one first."""
        described = [
            ModelDescription(
                name=model.name,
                version=model.version,
                architecture=model.backend.architecture_name,
                labels=model.labels,
                device=model.device,
                precision=model.precision,
                calibrated=bool(model.calibrators),
                uncertainty=settings.uncertainty and model.backend.has_dropout,
                explain=model.backend.heatmap_span is not None,
                crops=settings.crops,
                preprocessing=model.backend.preprocessing,
            )
            for model in engine.models.values()
        ]
        return service.json_reply(ModelList(models=described))

    return router


def monitor_routes(service: Service, metrics: Metrics) -> APIRouter:
    router = _v1_router(service, "operations")

    @router.get("/monitor", response_model=WindowSummary)
    async def monitor(request: Request, options: Annotated[ModelQuery, Query()]) -> Response:
        """A model's latest predictions over all workers, and whether its images have drifted."""
        return service.json_reply(await metrics.summary(service.engine.model(options.model)))

    return router


def operator_routes(service: Service, metrics: Metrics) -> APIRouter:
    """These need no API key, and without one they reveal nothing about any model."""
    router = APIRouter(tags=["operations"])

    @router.get("/healthz")
    async def healthz() -> Status:
        """The process is alive."""
        return Status(status="alive")

    @router.get("/readyz", responses={503: {"model": Problem}})
    def readyz() -> Status:  # not async: it may run a model
        """Every model is loaded, warm and working."""
        service.require_ready()
        return Status(status="ready")

    @router.get("/metrics", response_class=PlainTextResponse)
    async def prometheus(request: Request) -> Response:
        """Prometheus metrics, summed over all workers. Those that name a model need the API key, if one is set."""
        return Response(
            await metrics.exposition(has_access(request, service.settings)), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    return router


def _v1_router(service: Service, tag: str) -> APIRouter:
    guards, errors = require_key(service.settings), error_responses(Problem)
    return APIRouter(prefix="/v1", tags=[tag], dependencies=guards, responses=errors, route_class=StrictRoute)


def _reply_fields(task: Task[object]) -> dict[str, Any]:
    model = task.model
    identity = {"model": model.name, "version": model.version}
    return {**identity, "device": model.device, "precision": model.precision, "crops": task.passes.crops}
