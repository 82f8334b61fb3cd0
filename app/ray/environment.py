"""Safer defaults for Ray. Set them before importing it: Ray reads them on import, and its processes inherit them."""

import os
from typing import Final

from alexserve.app.settings import ClusterSettings

# Turn off the two modes in which callers bypass Ray's own proxy, since that is where our limits are enforced.
THROUGH_THE_PROXY: Final = {"RAY_SERVE_ENABLE_HA_PROXY": "0", "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0"}


def prepare_for_ray(settings: ClusterSettings) -> None:
    os.environ.pop("ALEXSERVE_API_KEY", None)
    os.environ.update(THROUGH_THE_PROXY)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # otherwise Ray merges similar access log lines
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")  # Ray's default is too short on a busy machine
    if not settings.ray_address:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this keeps Ray's own ports on loopback
