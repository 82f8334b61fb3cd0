"""A Ray Serve replica: one copy of the application in its own process."""

import asyncio
import socket
from collections.abc import Mapping
from pathlib import Path

import ray
from fastapi import FastAPI

from alexserve.app.server import announce_engine, create_app
from alexserve.app.settings import ClusterSettings
from alexserve.console import configure_logging
from alexserve.engine.engine import Engine
from alexserve.engine.loading import LoadedModel
from alexserve.errors import InferenceFailed, UnusableModel
from alexserve.manifest import is_model_folder
from alexserve.options import PrecisionChoice


class Replica:
    def __init__(self, folders: Mapping[str, Path], settings: ClusterSettings) -> None:
        configure_logging(serving=True)
        if problem := missing_folder(folders):  # a node may have joined since the start
            raise UnusableModel(problem)
        device = settings.device if settings.gpu_share else "cpu"  # without a share, any GPU belongs to other actors
        self._engine = Engine(folders, device, settings.precision, settings.threads, settings.max_megapixels)
        self._settings = settings
        announce_engine(self._engine)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._engine, self._settings)

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        if not await asyncio.to_thread(self._engine.is_working):
            raise InferenceFailed("a model keeps failing, or inference is stuck")


def trial_load(folders: Mapping[str, Path], precision: PrecisionChoice) -> list[str]:
    """Loads each model on this node's CPU, and returns their versions."""
    return [LoadedModel(name, folder, "cpu", precision).version for name, folder in folders.items()]


def missing_folder(folders: Mapping[str, Path]) -> str | None:
    """Returns an error message if this node lacks one of the model folders."""
    for folder in folders.values():
        if not is_model_folder(folder):
            node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"  # type: ignore[no-untyped-call]
            return f"the node {node} has no model in {folder}: copy or mount the folder there"
    return None
