"""Runs the application on Ray Serve, which places and scales the replicas and balances requests across them."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final, TypeVar

import ray
from ray import serve
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from alexserve.app.ray.proxy_guard import proxy_environment
from alexserve.app.ray.replica import Replica, missing_folder, trial_load
from alexserve.app.rollout import Rollout, on_sighup
from alexserve.app.server import announce_address, listen
from alexserve.app.settings import ClusterSettings
from alexserve.app.shutdown import stop_on_signal
from alexserve.errors import AlexserveError, UnusableModel, one_line

log = logging.getLogger(__name__)

T = TypeVar("T")

_APPLICATION: Final = "alexserve"
_MAX_ONGOING_REQUESTS: Final = 256  # Ray's default of 5 would starve the batcher
_RAY_LOGGING: Final = {"log_level": "WARNING", "enable_access_log": False}


def run(folders: Mapping[str, Path], settings: ClusterSettings) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the accepted requests."""
    folders = {name: folder.absolute() for name, folder in folders.items()}
    rollout = Rollout(folders, settings.watch)
    on_sighup(rollout.reload)
    with listen(settings.host, settings.port) as probe:  # check the port: Ray would silently share it
        host, port = probe.getsockname()[:2]
    with _connected(settings):
        stop_on_signal()  # after Ray has set its own handler
        _check_nodes(folders, settings)
        with _proxies(host, port):
            _deploy(folders, settings)
            announce_address((host, port), settings)
            rollout.run(lambda _name, _folder: _update(folders, settings))


def _update(folders: Mapping[str, Path], settings: ClusterSettings) -> None:
    """Ray stops old replicas before it starts their replacements, so first make sure that those will load."""
    found = _on_each_node(_room_on_nodes(settings), trial_load, folders, settings.precision)
    if any(versions != found[0] for versions in found):
        raise UnusableModel("the nodes have different versions: finish copying, and send SIGHUP")
    _deploy(folders, settings)
    log.info("Every replica has been replaced")


@contextmanager
def _connected(settings: ClusterSettings) -> Iterator[None]:
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    try:
        ray.init(
            settings.ray_address or "local",
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": {"PYTHONWARNINGS": "ignore::DeprecationWarning", **proxy_environment(settings)}},
        )
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        address = settings.ray_address or "this machine"
        raise AlexserveError(f"cannot use Ray at {address}: {one_line(error)}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _check_nodes(folders: Mapping[str, Path], settings: ClusterSettings) -> None:
    """Checks capacity and model folders up front. Otherwise Ray would wait or retry forever, with no clear message."""
    room = _room_on_nodes(settings)
    if (fit := sum(room.values())) < settings.replicas:
        needs = f"--threads {settings.threads} and --gpu-share {settings.gpu_share:g}"
        shortage = f"with {needs}, the cluster has room for {fit} of the {settings.replicas} replicas"
        if not settings.ray_address:
            raise AlexserveError(shortage)
        log.warning("Waiting for more nodes: %s", shortage)
    if any(problems := _on_each_node(room, missing_folder, folders)):
        raise UnusableModel("; ".join(filter(None, problems)))


def _room_on_nodes(settings: ClusterSettings) -> dict[str, int]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: _replicas_that_fit(node["Resources"], settings) for node in nodes if node["Alive"]}


def _on_each_node(room: Mapping[str, int], function: Callable[..., T], *arguments: object) -> list[T]:
    """Calls the function on each node that could take a replica."""
    remote = ray.remote(num_cpus=0, max_calls=1)(function)
    strategies = [NodeAffinitySchedulingStrategy(node, soft=False) for node in room if room[node]]
    try:
        return ray.get([remote.options(scheduling_strategy=each).remote(*arguments) for each in strategies])
    except ray.exceptions.RayError as error:
        raise AlexserveError(f"a node cannot run the models: {_cause(error)}") from error


def _replicas_that_fit(resources: Mapping[str, float], settings: ClusterSettings) -> int:
    by_cpus = resources.get("CPU", 0) // settings.threads
    by_gpus = resources.get("GPU", 0) * int(1 / settings.gpu_share) if settings.gpu_share else by_cpus
    return int(min(by_cpus, by_gpus))


@contextmanager
def _proxies(host: str, port: int) -> Iterator[None]:
    if serve.status().proxies:  # existing proxies would keep their address, and lack our limits
        raise AlexserveError("Ray Serve is already running on this cluster: stop it, or run `serve shutdown`")
    try:
        serve.start(http_options={"host": host, "port": port}, logging_config=_RAY_LOGGING)
        yield
    except (RuntimeError, ray.exceptions.RayError) as error:
        raise AlexserveError(f"Ray Serve could not start: {_cause(error)}") from error
    finally:
        if _APPLICATION in serve.status().applications:
            serve.delete(_APPLICATION)  # before the proxies stop, so that they can relay the last replies
        serve.shutdown()  # type: ignore[no-untyped-call]


def _deploy(folders: Mapping[str, Path], settings: ClusterSettings) -> None:
    scaling: dict[str, Any] = {"num_replicas": settings.replicas}
    if settings.replica_limit > settings.replicas:
        bounds = {"min_replicas": settings.replicas, "max_replicas": settings.replica_limit}
        scaling = {"autoscaling_config": {**bounds, "target_ongoing_requests": settings.target_requests}}
    deployment = serve.deployment(
        ray_actor_options={"num_cpus": settings.threads, "num_gpus": settings.gpu_share},
        max_ongoing_requests=max(_MAX_ONGOING_REQUESTS, 2 * settings.target_requests),
        graceful_shutdown_timeout_s=settings.drain_timeout,
        max_constructor_retry_count=3,
        **scaling,
    )(serve.ingress()(Replica))
    # Pass the settings, which hold the API key, as arguments. Ray would display a runtime_env or a user_config.
    application = deployment.bind(folders, settings)
    try:
        serve.run(application, name=_APPLICATION, logging_config=_RAY_LOGGING)
    except RuntimeError as error:
        reports = [each.message for each in serve.status().applications[_APPLICATION].deployments.values()]
        raise AlexserveError(f"the replicas did not start: {_cause(''.join(reports) or error)}") from error


def _cause(report: Exception | str) -> str:
    """The last line of the traceback that Ray quotes."""
    return str(report).strip().rpartition("\n")[2]
