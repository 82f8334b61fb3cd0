"""`alexserve serve` and `alexserve cluster`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from alexserve.app.ray.environment import prepare_for_ray
from alexserve.app.settings import ClusterSettings, ServerSettings
from alexserve.cli.settings_options import model_argument, settings_options
from alexserve.console import configure_logging
from alexserve.errors import AlexserveError

log = logging.getLogger(__name__)


def _find_served_models(models: Sequence[str]) -> dict[str, Path]:
    from alexserve.catalog import BUILT_IN_NOTICE, find_models
    from alexserve.manifest import BUILT_IN

    folders = find_models(models)
    if BUILT_IN in folders.values():
        log.info(BUILT_IN_NOTICE)
    return folders


@click.command()
@model_argument
@settings_options(ServerSettings)
def serve(models: Sequence[str], **options: Any) -> None:
    """Serve models over HTTP. The first MODEL is the default one."""
    configure_logging(serving=True)
    settings = ServerSettings.checked(options)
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
