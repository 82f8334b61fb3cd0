"""Finding torchvision's AlexNet in the checkpoints that other training scripts write."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

from torch import Tensor

from alexserve.errors import UnusableModel
from alexserve.model.architecture import PRESETS
from alexserve.model.checkpoint import network_from
from alexserve.model.network import AlexNet

log = logging.getLogger(__name__)

_USUAL_KEYS: Final = ("state_dict", "model_state_dict", "model")
_LAST_BIAS: Final = "classifier.6.bias"
_WRAPPERS: Final = re.compile(r"\b(module|_orig_mod)\.")  # DataParallel's and torch.compile's
_AVERAGED: Final = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])", re.IGNORECASE)


def network_in(content: dict[str, Any], path: Path) -> AlexNet:
    """The weights may be nested in dicts, and their names may have any prefix."""
    usual = (value for key in _USUAL_KEYS if isinstance(value := content.get(key), dict))
    nested = next((value for value in usual if any(_flattened(value))), content)  # "model" may hold only options
    tensors = {_WRAPPERS.sub("", name): tensor for name, tensor in _flattened(nested)}
    prefixes = [name.removesuffix(_LAST_BIAS) for name in tensors if name.endswith(_LAST_BIAS)]
    if not prefixes:
        raise UnusableModel(
            f"{path} is not in torchvision's AlexNet layout: it has no tensor called {_LAST_BIAS} "
            "(one that needs pickled code is never loaded)"
        )
    prefix, *rivals = [each for each in prefixes if not _AVERAGED.search(each)] or prefixes
    if rivals:
        raise UnusableModel(f"{path} holds several networks, under {[prefix, *rivals]}: save the one that you want")
    if len(prefixes) > 1:
        log.info("Using the weights under %r in %s, and not their moving average", prefix, path)

    layers = (f"{prefix}features.", f"{prefix}classifier.")
    state = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(layers)}
    # Loss weights and optimiser states do not matter, but leaving out a layer would give wrong answers.
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.ndim > 1 and not name.startswith(layers) and not _AVERAGED.search(name):
            raise UnusableModel(f"{path} is not in torchvision's AlexNet layout: it has another layer, {name}")
    try:
        return network_from(state, PRESETS["torchvision"], state[_LAST_BIAS].numel())
    except RuntimeError as error:
        first_mismatch = str(error).splitlines()[1].strip()
        raise UnusableModel(f"{path} is not in torchvision's AlexNet layout: {first_mismatch}") from error


def _flattened(content: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, dict) and prefix.count(".") < 3:  # a dict can contain itself
            yield from _flattened(value, f"{prefix}{key}.")
