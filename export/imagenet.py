"""Fetching torchvision's ImageNet weights."""

import logging
import os
from pathlib import Path
from typing import Final

from alexserve.model.errors import UnusableModel
from alexserve.model.storage import cache_folder

log = logging.getLogger(__name__)

NAME: Final = "imagenet"
FILE: Final = "alexnet-owt-7be5be79.pth"
URL: Final = f"https://download.pytorch.org/models/{FILE}"
SHA256: Final = "7be5be791159472b1fbf3c69796f7cb30dca7ad8466c2df70058c37116cdee02"


def fetch_weights() -> Path:
    """The cached file, downloaded if need be. Its hash is checked either way."""
    import pooch  # of the `train` extra, which a cached model does not need

    path = cache_folder() / FILE
    advice = f"Fetch {URL} some other way and save it as {path}"
    if path.exists():
        if pooch.file_hash(path) != SHA256:
            raise UnusableModel(f"{path} is not torchvision's file: its SHA-256 hash is wrong. Remove it, or: {advice}")
        return path
    log.info("Downloading the ImageNet weights (244 MB) to %s", path)
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        pooch.retrieve(os.environ.get("ALEXSERVE_IMAGENET_URL", URL), SHA256, FILE, path.parent, progressbar=True)
    except OSError as error:  # the errors of requests are OSErrors too
        raise UnusableModel(f"could not download the ImageNet weights ({type(error).__name__}). {advice}") from error
    except ValueError as error:
        raise UnusableModel(f"the downloaded ImageNet weights have the wrong SHA-256 hash. {advice}") from error
    return path
