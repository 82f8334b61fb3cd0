"""Putting the application together, and running it."""

import logging
import signal
import socket
import sys
from collections.abc import Mapping
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Final

import uvicorn
from fastapi import FastAPI

from alexserve.app.demo import add_demo
from alexserve.app.errors import handle_errors
from alexserve.app.metrics import Metrics
from alexserve.app.middleware import Draining, Recording, with_cors
from alexserve.app.protocols.hugging_face import hugging_face_routes
from alexserve.app.protocols.open_inference import open_inference_routes
from alexserve.app.protocols.torchserve import torchserve_routes
from alexserve.app.routes import model_routes, operator_routes
from alexserve.app.service import Service
from alexserve.app.settings import Settings
from alexserve.engine.core import Engine
from alexserve.model.errors import AlexserveError

log = logging.getLogger(__name__)

_BACKLOG: Final = 2048


def create_app(engine: Engine, settings: Settings) -> FastAPI:
    service = Service(engine, settings)
    engine.observer = metrics = Metrics(service)
    app = FastAPI(
        title="alexserve", summary="Image classification with AlexNet", version=version("alexserve"), redoc_url=None
    )
    for routes in (model_routes, open_inference_routes, hugging_face_routes, torchserve_routes):
        app.include_router(routes(service))
    app.include_router(operator_routes(service, metrics))
    add_demo(app)
    handle_errors(app)
    app.add_middleware(Recording, metrics=metrics, access_log=settings.access_log)
    app.add_middleware(with_cors, settings.cors_origin)
    app.add_middleware(Draining)
    return app


def run(folders: Mapping[str, Path], settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish every accepted request."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has drained
    with (
        listen(settings.host, settings.port) as listener,
        closing(
            Engine(folders, settings.device, settings.precision, settings.threads, settings.max_megapixels)
        ) as engine,
    ):
        app = create_app(engine, settings)
        announce_engine(engine)
        host, port = listener.getsockname()[:2]
        announce_address(host, port, settings)
        config = uvicorn.Config(app, log_config=None, access_log=False, ws="none", backlog=_BACKLOG)
        uvicorn.Server(config).run([listener])


def listen(host: str, port: int) -> socket.socket:
    """Before the models load, so that a port in use is reported at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise AlexserveError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def announce_engine(engine: Engine) -> None:
    log.info("Running on %s (%s). Worker threads: %d", engine.device, engine.device_reason, engine.threads)
    for model in engine.models.values():
        log.info(
            "Model %s: %d classes, %s, from %s",
            model.name,
            len(model.manifest.labels),
            model.runner.precision,
            model.folder,
        )


def announce_address(host: str, port: int, settings: Settings) -> None:
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    key = ' -H "Authorization: Bearer KEY"' if settings.api_key else ""
    log.info("Ready at %s  Try: curl%s -F file=@photo.jpg %s/v1/predict", url, key, url)
