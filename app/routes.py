"""The routes."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from alexserve.app.admission import CountedResponse
from alexserve.app.api_key import key_checks
from alexserve.app.errors import error_responses
from alexserve.app.metrics import Metrics
from alexserve.app.openapi import IMAGES_BODY, PREVIEW_REPLY
from alexserve.app.schemas import (
    ExplainOptions,
    ExplainReply,
    ModelDescription,
    ModelList,
    PredictOptions,
    PredictReply,
    Status,
    UncertaintyOptions,
    UncertaintyReply,
    require_known_options,
)
from alexserve.app.service import Service
from alexserve.engine.questions import Explain, Predict, Question, Uncertainty, seed_or_fresh
from alexserve.engine.results import Problem
from alexserve.model.errors import TooLarge


def model_routes(service: Service) -> APIRouter:
    """Every route that runs or describes a model. The API key guards them all."""
    engine, settings = service.engine, service.settings
    router = APIRouter(
        prefix="/v1", tags=["models"], dependencies=key_checks(settings), responses=error_responses(Problem)
    )

    @router.post("/predict", response_model=PredictReply, openapi_extra=IMAGES_BODY)
    async def predict(request: Request, options: Annotated[PredictOptions, Query()]) -> Response:
        """The likeliest labels of each image. A bad image among good ones gets `error` in place of them."""
        require_known_options(request, PredictOptions.model_fields)
        question = Predict(engine.model(options.model), options.crops.value, options.top_k, options.coverage)
        return service.json_reply(PredictReply(**_heading(question), results=await service.answer(request, question)))

    async def uncertainty(request: Request, options: Annotated[UncertaintyOptions, Query()]) -> Response:
        """Monte-Carlo dropout: the mean and spread of the answers of many thinned networks."""
        require_known_options(request, UncertaintyOptions.model_fields)
        if options.samples > settings.max_samples:
            raise TooLarge(f"samples is over the limit of {settings.max_samples}")
        model, seed = engine.model(options.model), seed_or_fresh(options.seed)
        question = Uncertainty(model, options.crops.value, options.top_k, options.coverage, options.samples, seed=seed)
        results = await service.answer(request, question)
        return service.json_reply(
            UncertaintyReply(**_heading(question), samples=options.samples, seed=seed, results=results)
        )

    if settings.uncertainty:
        router.post("/uncertainty", response_model=UncertaintyReply, openapi_extra=IMAGES_BODY)(uncertainty)

    @router.post("/explain", response_model=ExplainReply, openapi_extra=IMAGES_BODY)
    async def explain(request: Request, options: Annotated[ExplainOptions, Query()]) -> Response:
        """A heat map of the part of each image that a label rests on."""
        require_known_options(request, ExplainOptions.model_fields)
        question = Explain(engine.model(options.model), 1, options.top_k, options.coverage, options.label or None)
        return service.json_reply(ExplainReply(**_heading(question), results=await service.answer(request, question)))

    @router.post("/preview", response_class=Response, responses={200: PREVIEW_REPLY}, openapi_extra=IMAGES_BODY)
    async def preview(request: Request) -> Response:
        """One image as the server sees it: upright, in sRGB, and small enough to show."""
        require_known_options(request)
        jpeg, width, height = await service.preview(request)
        size = {"X-Image-Width": str(width), "X-Image-Height": str(height)}
        return CountedResponse(service.admission, jpeg, "image/jpeg", size)

    @router.get("/models", response_model=ModelList)
    async def models(request: Request) -> Response:
        """The models being served, the default one first."""
        require_known_options(request)
        described = [
            ModelDescription(
                name=model.name,
                architecture=model.manifest.architecture.preset,
                labels=model.manifest.labels,
                device=model.device,
                precision=model.runner.precision,
                calibrated=bool(model.trust),
                uncertainty=settings.uncertainty and model.manifest.architecture.dropout > 0,
            )
            for model in engine.models.values()
        ]
        return service.json_reply(ModelList(models=described))

    return router


def operator_routes(service: Service, metrics: Metrics) -> APIRouter:
    """Open to probes and scrapers, so they say nothing about any model."""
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
    async def prometheus() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


def _heading(question: Question[object]) -> dict[str, Any]:
    model = question.model
    return {"model": model.name, "device": model.device, "precision": model.runner.precision, "crops": question.crops}
