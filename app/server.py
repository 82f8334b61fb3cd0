"""Builds the FastAPI application and runs it under uvicorn."""

import gc
import logging
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Final

import uvicorn
from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from loky import cpu_count

from alexserve.app.errors import handle_errors
from alexserve.app.limits.connections import Connections
from alexserve.app.metrics import Metrics
from alexserve.app.middleware import AccessLogMiddleware, DrainUploadMiddleware, with_cors
from alexserve.app.pages import add_pages
from alexserve.app.protocols.hugging_face import hugging_face_routes
from alexserve.app.protocols.open_inference import open_inference_routes
from alexserve.app.protocols.torchserve import torchserve_routes
from alexserve.app.root_path import RootPathMiddleware
from alexserve.app.routes import model_routes, operator_routes
from alexserve.app.service import Service
from alexserve.app.settings import ServerSettings, Settings
from alexserve.app.shutdown import DrainingServer, stop_on_signal
from alexserve.app.workers import run_workers
from alexserve.console import configure_logging
from alexserve.engine.engine import Engine
from alexserve.errors import AlexserveError

log = logging.getLogger(__name__)

_BACKLOG: Final = 2048
_UNSENT_BYTES_IN_KERNEL: Final = 131_072
# Inference threads need the GIL only briefly. Waiting for it behind a busy event loop would leave their cores idle.
_GIL_SWITCH_SECONDS: Final = 5e-5


def create_app(engine: Engine, settings: Settings, worker: int | None = None) -> FastAPI:
    service = Service(engine, settings)
    engine.observer = metrics = Metrics(service, worker)
    app = FastAPI(
        title="alexserve",
        summary="Image classification with AlexNet",
        version=version("alexserve"),
        docs_url=None,  # add_pages serves /docs
        redoc_url=None,
    )
    for routes in (model_routes, open_inference_routes, hugging_face_routes, torchserve_routes):
        app.include_router(routes(service))
    app.include_router(operator_routes(service, metrics))
    add_pages(app)
    handle_errors(app)
    # `route.path` lacks the prefixes of enclosing routers, so collect the full patterns here.
    patterns = {id(each.original_route): each.path or "" for each in iter_route_contexts(app.routes)}
    app.add_middleware(AccessLogMiddleware, metrics=metrics, patterns=patterns, access_log=settings.access_log)
    app.add_middleware(with_cors, settings.cors_origin)
    app.add_middleware(DrainUploadMiddleware)
    if settings.root_path:
        app.add_middleware(RootPathMiddleware, settings.root_path, patterns.values())
    app.state.metrics = metrics
    return app


def run(folders: Mapping[str, Path], settings: ServerSettings) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the accepted requests."""
    stop_on_signal()
    with listen(settings.host, settings.port) as listener:
        host, port = listener.getsockname()[:2]
        serve = partial(_serve, folders, settings)
        announce = partial(announce_address, host, port, settings)
        if settings.workers == 1:
            serve(listener, None, announce)
        else:
            run_workers(serve, listener, settings, announce)


def _serve(
    folders: Mapping[str, Path],
    settings: ServerSettings,
    listener: socket.socket,
    worker: int | None,
    ready: Callable[[], None],
) -> None:
    configure_logging(serving=True)
    stop_on_signal(is_worker=worker is not None)
    threads = settings.threads or max(1, cpu_count() // settings.workers)
    with closing(Engine(folders, settings.device, settings.precision, threads, settings.max_megapixels)) as engine:
        app = create_app(engine, settings, worker)
        connections = Connections(settings, app.state.metrics.request_refused)
        config = uvicorn.Config(
            app,
            http=connections,  # type: ignore[arg-type]
            ws="none",
            log_config=None,
            access_log=False,
            backlog=_BACKLOG,
            workers=settings.workers,  # on Windows, uvicorn then picks the event loop that can share a socket
        )
        server = DrainingServer(config, connections, listener)
        if not worker:
            announce_engine(engine)
        sys.setswitchinterval(_GIL_SWITCH_SECONDS)
        gc.freeze()  # otherwise every full collection walks all modules, and pauses every thread
        stop_on_signal(server.stop, is_worker=worker is not None)
        ready()
        server.run_until_stopped()


def listen(host: str, port: int) -> socket.socket:
    """Call this before loading the models, so that a port in use is reported at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise AlexserveError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Otherwise the kernel buffers megabytes of a reply, and a slow reader looks the same as a stalled one.
    with suppress(AttributeError, OSError):  # not every system has it
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES_IN_KERNEL)
    return listener


def announce_engine(engine: Engine) -> None:
    log.info("Running on %s (%s). Threads per lane: %d", engine.device, engine.device_reason, engine.threads)
    for model in engine.models.values():
        log.info("Model %s: %d classes, %s, from %s", model.name, len(model.labels), model.precision, model.folder)


def announce_address(host: str, port: int, settings: Settings) -> None:
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    key = ' -H "Authorization: Bearer KEY"' if settings.api_key else ""
    log.info("Ready at %s  Try: curl%s -F file=@photo.jpg %s/v1/predict", url, key, url)
