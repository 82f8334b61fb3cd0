"""Fetching torchvision's ImageNet weights."""

import logging
import os
import time
from pathlib import Path
from typing import Final
from urllib.request import urlretrieve

from alexserve.errors import UnusableModel, one_line
from alexserve.storage import cache_folder, require_room

log = logging.getLogger(__name__)

NAME: Final = "imagenet"
FILE: Final = "alexnet-owt-7be5be79.pth"
URL: Final = f"https://download.pytorch.org/models/{FILE}"
SHA256: Final = "7be5be791159472b1fbf3c69796f7cb30dca7ad8466c2df70058c37116cdee02"
RETRY_WAITS: Final = (1, 2, 4)
"""Seconds before each new attempt."""


def fetch_weights() -> Path:
    """The cached file, downloaded if need be. Its hash is checked either way."""
    import pooch  # in the `train` extra, which a cached model does not need

    path = cache_folder() / FILE
    advice = f"Fetch {URL} some other way and save it as {path}"
    if path.exists():
        if pooch.file_hash(path) != SHA256:
            raise UnusableModel(f"{path} is not torchvision's file: its SHA-256 hash is wrong. Remove it, or: {advice}")
        return path
    require_room(path.parent, [])
    log.info("Downloading the ImageNet weights (244 MB) to %s", path)
    try:
        _download(os.environ.get("ALEXSERVE_IMAGENET_URL") or URL, path)
    except OSError as error:  # the errors of requests are OSErrors too
        raise UnusableModel(f"could not download the ImageNet weights ({_cause(error)}). {advice}") from error
    except ValueError as error:
        raise UnusableModel(f"the downloaded ImageNet weights have the wrong SHA-256 hash. {advice}") from error
    return path


def _download(url: str, path: Path) -> None:
    """Retry transient errors only. pooch's own retries would also repeat a 404 or a hash mismatch."""
    import pooch

    if not url.startswith(("https://", "http://", "ftp://", "file:")):
        raise UnusableModel("ALEXSERVE_IMAGENET_URL must start with https://, http://, ftp:// or file://")
    pooch.get_logger().setLevel(logging.WARNING)
    downloader = (lambda source, target, _: urlretrieve(source, target)) if url.startswith("file:") else None
    for wait in (*RETRY_WAITS, None):
        try:
            pooch.retrieve(url, SHA256, path.name, path.parent, downloader=downloader, progressbar=True)
            return
        except OSError as error:
            if (response := getattr(error, "response", None)) is not None:
                response.close()  # pooch leaves it open
            if wait is None or not _is_transient(error):
                raise
            log.warning("The download failed (%s). Trying again in %g s", _cause(error), wait)
            time.sleep(wait)


def _is_transient(error: OSError) -> bool:
    from requests.exceptions import ChunkedEncodingError, ConnectionError, Timeout

    if (response := getattr(error, "response", None)) is not None:
        return response.status_code in {408, 429} or response.status_code >= 500
    return isinstance(error, ConnectionError | Timeout | ChunkedEncodingError)


def _cause(error: Exception) -> str:
    """The HTTP status, or the innermost error. The outer ones quote the URL, which may hold a password."""
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP {response.status_code} {response.reason}"
    while isinstance(inner := error.__cause__ or error.__context__, Exception):
        error = inner
    return one_line(error)
