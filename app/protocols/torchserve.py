"""TorchServe's inference API, with replies in the format of its image classifier."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from alexserve.app.direct_routes import DirectRoute
from alexserve.app.errors import error_responses
from alexserve.app.limits.api_key import require_key
from alexserve.app.openapi import IMAGES_BODY
from alexserve.app.protocols.common import VERSION, classify_one, find_model
from alexserve.app.protocols.error_shapes import TorchServeError
from alexserve.app.schemas import Status, json_response
from alexserve.app.service import Service
from alexserve.engine.tasks import Probabilities
from alexserve.options import LabelOptions


def torchserve_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["TorchServe"])

    @router.get("/ping", response_model=Status, responses={503: {"model": Status}})
    def ping() -> Response:  # not async: it may run a model
        """Every model is loaded, warm and working."""
        working = service.engine.is_working()
        return json_response(Status(status="Healthy" if working else "Unhealthy"), 200 if working else 503)

    async def predictions(request: Request, name: str, options: Annotated[LabelOptions, Query()]) -> Response:
        """The likeliest labels of one image, each with its probability."""
        return await predictions_of_version(request, name, VERSION, options)

    async def predictions_of_version(
        request: Request, name: str, version: str, options: Annotated[LabelOptions, Query()]
    ) -> Response:
        """The likeliest labels of one image. Every model's version is 1.0."""
        task = Probabilities(find_model(service.engine, name, version), service.with_default_crops(options))
        with service.admission.reserve() as reservation:
            images = await service.uploads.read(request, reservation)
            likeliest = await classify_one(service, request, reservation, task, images)
        by_label: dict[str, float] = {}
        for _, label, probability in likeliest:
            by_label.setdefault(label, probability)  # two classes may share a label
        return service.json_reply(by_label)

    for path, endpoint in (("/{name}", predictions), ("/{name}/{version}", predictions_of_version)):
        for method in ("POST", "PUT"):
            router.add_api_route(
                f"/predictions{path}",
                endpoint,
                methods=[method],
                dependencies=require_key(service.settings),
                response_model=dict[str, float],
                responses=error_responses(TorchServeError),
                openapi_extra=IMAGES_BODY,
                route_class_override=DirectRoute,
            )
    return router
