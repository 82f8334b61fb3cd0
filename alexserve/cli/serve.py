"""`alexserve serve` and `alexserve cluster`."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

import click

from alexserve.app.ray.environment import prepare_for_ray
from alexserve.app.settings import ClusterSettings, ServerSettings
from alexserve.cli.settings_options import model_argument, settings_options
from alexserve.console import configure_logging
from alexserve.errors import AlexserveError, InvalidRequest
from alexserve.storage import require_room

log = logging.getLogger(__name__)

_NAMED_MODEL: Final = re.compile(r"(?P<name>\w[\w.-]*)=(?P<model>.+)")


def _find_served_models(models: Sequence[str]) -> dict[str, Path]:
    from alexserve.catalog import BUILT_IN_NOTICE, find_models
    from alexserve.manifest import BUILT_IN

    folders: dict[str, Path] = {}
    for choice in models or [os.fspath(BUILT_IN)]:
        # A folder such as lr=0.1 is a path, not a name and a path.
        named = None if os.path.isdir(choice) else _NAMED_MODEL.fullmatch(choice)  # noqa: PTH112 (it never raises)
        [(name, folder)] = find_models([named["model"] if named else choice]).items()
        name = named["name"] if named else name
        if folders.setdefault(name, folder) != folder:
            raise InvalidRequest(f"{folders[name]} and {folder} would both be called {name!r}: name one as NAME=MODEL")
    if BUILT_IN in folders.values():
        log.info(BUILT_IN_NOTICE)
    return folders


@click.command()
@model_argument
@settings_options(ServerSettings)
def serve(models: Sequence[str], **options: Any) -> None:
    """Serve models over HTTP. The first MODEL is the default one. SIGHUP rolls out those that have changed."""
    configure_logging(serving=True)
    settings = ServerSettings.checked(options)
    if settings.capture:
        require_room(settings.capture, ())
    from alexserve.app.server import run

    run(_find_served_models(models), settings)


@click.command()
@model_argument
@settings_options(ClusterSettings)
def cluster(models: Sequence[str], **options: Any) -> None:
    """Serve models as replicas on a Ray cluster. Every node needs each MODEL at the same path."""
    configure_logging(serving=True)
    settings = ClusterSettings.checked(options)
    if click.get_current_context().get_parameter_source("api_key") is click.core.ParameterSource.COMMANDLINE:
        raise click.UsageError("Ray records this command line and shows it: give the key as ALEXSERVE_API_KEY")
    prepare_for_ray(settings)
    try:
        from alexserve.app.ray.cluster import run
    except ModuleNotFoundError as error:
        raise AlexserveError(
            f'a cluster needs {error.name}: in the alexserve checkout, run pip install ".[ray]"'
        ) from None
    run(_find_served_models(models), settings)
