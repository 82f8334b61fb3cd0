"""Route classes for the routes that run a model, where FastAPI's general parameter solving is a noticeable cost."""

from collections.abc import Callable, Coroutine
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from alexserve.app.schemas import require_known_options


class DirectRoute(APIRoute):
    """FastAPI documents the endpoint as usual, but this class calls it.

    The endpoint is async and returns a `Response`. It takes the request, then any path parameters as text, and may take
    a query model named `options`. Dependencies take only the request. They must be on the route or its own router:
    those that are passed to `include_router` do not run.
    """

    refuses_unknown_options = False

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        query: type[BaseModel] | None = get_type_hints(self.endpoint).get("options")
        known = tuple(query.model_fields) if query else ()
        guards = [each.dependency for each in self.dependencies if each.dependency]

        async def handle(request: Request) -> Response:
            for guard in guards:
                await guard(request)
            try:
                options = {"options": query.model_validate(dict(request.query_params))} if query else {}
            except ValidationError as error:
                raise RequestValidationError(error.errors()) from None
            if self.refuses_unknown_options:
                require_known_options(request, known)
            response: Response = await self.endpoint(request, **request.path_params, **options)
            return response

        return handle


class StrictRoute(DirectRoute):
    refuses_unknown_options = True
