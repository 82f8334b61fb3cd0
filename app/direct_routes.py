"""Calls the routes that run a model directly, as FastAPI's parameter solving and routing are a noticeable cost."""

from collections.abc import Callable, Coroutine, Sequence
from functools import lru_cache
from typing import Any, Final, get_type_hints

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute, iter_route_contexts
from pydantic import BaseModel, ValidationError
from starlette.datastructures import QueryParams
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from alexserve.app.errors import EXPECTED_ERRORS, error_response
from alexserve.app.root_path import without_prefix
from alexserve.app.schemas import require_known_options

_QUERIES_KEPT: Final = 32  # for each route: a caller usually sends the same options every time


class DirectRoute(APIRoute):
    """FastAPI documents the endpoint as usual, but this class calls it.

    The endpoint is async and returns a `Response`. It takes the request, then any path parameters as text, and may take
    a query model named `options`, which it must not change. Dependencies take only the request. They must be on the
    route or its own router: those that are passed to `include_router` do not run.
    """

    refuses_unknown_options = False

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        query: type[BaseModel] | None = get_type_hints(self.endpoint).get("options")
        guards = [each.dependency for each in self.dependencies if each.dependency]

        @lru_cache(_QUERIES_KEPT)
        def parsed(query_string: bytes) -> dict[str, BaseModel]:
            given = QueryParams(query_string)
            try:
                options = {"options": query.model_validate(dict(given))} if query else {}
            except ValidationError as error:
                raise RequestValidationError(error.errors()) from None
            if self.refuses_unknown_options:
                require_known_options(given, tuple(query.model_fields) if query else ())
            return options

        async def handle(request: Request) -> Response:
            for guard in guards:
                await guard(request)
            options = parsed(request.scope["query_string"])
            response: Response = await self.endpoint(request, **request.path_params, **options)
            return response

        return handle


class StrictRoute(DirectRoute):
    refuses_unknown_options = True


class ShortcutMiddleware:
    """Finds the direct routes with fixed paths in a table. FastAPI routes all other requests."""

    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._table = {
            (method, each.path): (route, route.get_route_handler())
            for each in iter_route_contexts(routes)
            if isinstance(route := each.original_route, DirectRoute) and not each.param_convertors
            for method in each.methods or ()
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # With OpenTelemetry set up, FastAPI's router has to run, as it names the request's span.
        if scope["type"] != "http" or "fastapi.telemetry" in scope:
            return await self._app(scope, receive, send)
        if not (found := self._table.get((scope["method"], without_prefix(scope["path"], scope.get("root_path", ""))))):
            return await self._app(scope, receive, send)
        scope["route"], handle = found
        request = Request(scope, receive)
        try:
            response = await handle(request)
        except EXPECTED_ERRORS as error:
            response = await error_response(request, error)
        return await response(scope, receive, send)
