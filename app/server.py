"""Builds the FastAPI application and runs it under uvicorn."""

import logging
import socket
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Final

from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from loky import cpu_count

from alexserve.app.acceptor import BACKLOG
from alexserve.app.direct_routes import ShortcutMiddleware
from alexserve.app.errors import handle_errors
from alexserve.app.limits.connections import Connections
from alexserve.app.middleware import AccessLogMiddleware, DrainUploadMiddleware, with_cors
from alexserve.app.monitoring.metrics import Metrics
from alexserve.app.pages import add_pages
from alexserve.app.protocols.hugging_face import hugging_face_routes
from alexserve.app.protocols.open_inference import open_inference_routes
from alexserve.app.protocols.torchserve import torchserve_routes
from alexserve.app.rollout import Rollout, on_sighup
from alexserve.app.root_path import RootPathMiddleware
from alexserve.app.routes import model_routes, monitor_routes, operator_routes
from alexserve.app.service import Service
from alexserve.app.settings import ServerSettings, Settings
from alexserve.app.shutdown import DrainingServer, stop_on_signal
from alexserve.app.sizing import Sizing, choose_sizing
from alexserve.app.tuning import return_free_memory, tune_for_serving
from alexserve.app.workers import Supervisor, SupervisorLink
from alexserve.console import configure_logging
from alexserve.engine.backends.sessions import nvidia_driver
from alexserve.engine.engine import Engine
from alexserve.engine.gpu_process import GpuProcess
from alexserve.engine.loading import LoadedModel
from alexserve.errors import AlexserveError, DeviceUnavailable
from alexserve.ledger import Ledger, Tally

log = logging.getLogger(__name__)

_FREEING_SECONDS: Final = 2
_HEALTH_CHECK_SECONDS: Final = 2
_UNSENT_BYTES_IN_KERNEL: Final = 131_072


def create_app(engine: Engine, settings: Settings, rollout: Rollout | None = None) -> FastAPI:
    service = Service(engine, settings)
    engine.observer = metrics = Metrics(service, rollout)
    app = FastAPI(
        title="alexserve",
        summary="Image classification with AlexNet",
        version=version("alexserve"),
        docs_url=None,  # add_pages serves /docs
        redoc_url=None,
    )
    for routes in (model_routes, open_inference_routes, hugging_face_routes, torchserve_routes):
        app.include_router(routes(service))
    app.include_router(monitor_routes(service, metrics))
    app.include_router(operator_routes(service, metrics))
    add_pages(app)
    handle_errors(app)
    # `route.path` lacks the prefixes of enclosing routers, so collect the full patterns here.
    patterns = {id(each.original_route): each.path or "" for each in iter_route_contexts(app.routes)}
    app.add_middleware(ShortcutMiddleware, app.routes)
    app.add_middleware(AccessLogMiddleware, metrics=metrics, patterns=patterns, access_log=settings.access_log)
    app.add_middleware(with_cors, settings.cors_origin)
    app.add_middleware(DrainUploadMiddleware)
    if settings.root_path:
        app.add_middleware(RootPathMiddleware, settings.root_path, patterns.values())
    app.state.metrics = metrics
    return app


def run(paths: Mapping[str, Path], settings: ServerSettings) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the accepted requests."""
    stop_on_signal()
    on_sighup(lambda: None)  # there is nothing to reload yet
    gpu_sizing = choose_sizing([], settings)  # the workers would hold no models
    with listen(settings.host, settings.port) as listener, _shared_gpu(settings, gpu_sizing.workers) as gpu:
        sizing = gpu_sizing if gpu else choose_sizing(paths.values(), settings)
        log.info("Workers: %d (%s)", sizing.workers, sizing.reason)
        serve = partial(_serve, paths, settings, sizing, gpu.door if gpu else None)
        if sizing.workers == 1:
            serve(listener, None)
        else:
            announce = partial(announce_address, listener.getsockname(), settings)
            Supervisor(serve, listener, sizing, settings.drain_timeout, gpu).run(announce)


def _shared_gpu(settings: ServerSettings, workers: int) -> AbstractContextManager[GpuProcess | None]:
    """If CUDA does not run, each worker finds that out again, and reports it or falls back to the CPU."""
    if workers > 1 and settings.device != "cpu" and sys.platform == "linux" and nvidia_driver():
        with suppress(DeviceUnavailable):
            return closing(GpuProcess())
    return nullcontext()


def _serve(
    paths: Mapping[str, Path],
    settings: ServerSettings,
    sizing: Sizing,
    gpu_door: socket.socket | None,
    listener: socket.socket,
    supervisor: SupervisorLink | None,
) -> None:
    configure_logging(serving=True)
    stop_on_signal(is_worker=bool(supervisor))
    others_folders = supervisor.folders if supervisor else None
    rollout = Rollout(paths, settings.watch, others_folders)
    on_sighup(rollout.reload)
    if supervisor:
        supervisor.obey(rollout)
    ledger = supervisor.ledger if supervisor else Ledger()
    if settings.threads:  # they are this worker's own, however busy the others are
        ledger = replace(ledger, unfinished_images=Tally())
    engine = Engine(
        rollout.folders, settings.device, settings.precision, sizing.threads, settings.max_megapixels, ledger, gpu_door
    )
    with closing(engine):
        app = create_app(engine, settings, rollout)
        metrics: Metrics = app.state.metrics
        connections = Connections(settings, metrics.request_refused, ledger)
        server = DrainingServer(app, connections, listener, ledger)
        if not others_folders:
            announce_engine(engine)
        tune_for_serving(has_one_core=sizing.workers >= cpu_count())
        stop_on_signal(server.stop, is_worker=bool(supervisor))
        if supervisor:
            metrics.total = supervisor.total
            threading.Thread(target=_share_health, args=[engine], name="alexserve-health", daemon=True).start()
            supervisor.ready(metrics.snapshot)
        else:
            announce_address(listener.getsockname(), settings)
        with rollout.in_background(partial(_replace_model, engine)):
            server.run_until_stopped()


def _share_health(engine: Engine) -> None:
    """A probe reaches only one worker, which must answer for all."""
    while True:
        time.sleep(_HEALTH_CHECK_SECONDS)
        engine.ledger.failing.own = not engine.is_working()


def _replace_model(engine: Engine, name: str, folder: Path) -> None:
    old = weakref.ref(engine.model(name))
    _announce_model(engine.load(name, folder))
    deadline = time.monotonic() + _FREEING_SECONDS
    while old() and time.monotonic() < deadline:  # its last requests are finishing
        time.sleep(0.05)
    return_free_memory()


def listen(host: str, port: int) -> socket.socket:
    """Call this before loading the models, so that a port in use is reported at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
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
        _announce_model(model)


def _announce_model(model: LoadedModel) -> None:
    facts = f"{len(model.labels)} classes, {model.precision}, version {model.version}"
    log.info("Model %s: %s, from %s", model.name, facts, model.folder)


def announce_address(address: tuple[str, int], settings: Settings) -> None:
    host, port = address[:2]  # IPv6 adds two more
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    key = ' -H "Authorization: Bearer KEY"' if settings.api_key else ""
    log.info("Ready at %s  Try: curl%s -F file=@photo.jpg %s/v1/predict", url, key, url)
