"""A trained network with its labels and preprocessing, and the `checkpoint.pt` that stores it."""

from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, Final

import torch
from pydantic import JsonValue
from torch import Tensor

from alexserve.errors import UnusableModel
from alexserve.images.preprocessing import Preprocessing
from alexserve.model.architecture import Architecture
from alexserve.model.network import AlexNet
from alexserve.storage import require_known_format, write_new_files

CHECKPOINT_FILE: Final = "checkpoint.pt"
PROGRESS_FILE: Final = "progress.pt"
FORMAT_VERSION: Final = 2
"""Version 1 lacks `held_out`, and the fields of `Architecture` that have defaults."""


@dataclass(frozen=True)
class Checkpoint:
    network: AlexNet
    labels: tuple[str, ...]
    preprocessing: Preprocessing
    provenance: dict[str, JsonValue]
    trained_on: frozenset[int] = frozenset()
    """The training images' fingerprints, where they are known."""
    wordnet_ids: tuple[str, ...] = ()
    held_out: frozenset[int] = frozenset()
    """Those of the images that its training held out."""

    @property
    def architecture(self) -> Architecture:
        return self.network.architecture


def checkpoint_content(checkpoint: Checkpoint) -> dict[str, Any]:
    """What is stored: plain values and tensors."""
    return {
        "format_version": FORMAT_VERSION,
        "architecture": checkpoint.architecture.model_dump(),
        "labels": checkpoint.labels,
        "preprocessing": checkpoint.preprocessing.model_dump(),
        "provenance": checkpoint.provenance,
        "trained_on": torch.tensor(sorted(checkpoint.trained_on), dtype=torch.int64),
        "held_out": torch.tensor(sorted(checkpoint.held_out), dtype=torch.int64),
        "state_dict": checkpoint.network.plain_state_dict(),
    }


def save_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    torch.save(checkpoint_content(checkpoint), file := BytesIO())
    write_new_files(folder, {CHECKPOINT_FILE: file.getvalue()})


def checkpoint_from(content: dict[str, Any], path: Path) -> Checkpoint:
    try:
        require_known_format(content["format_version"], FORMAT_VERSION, path)
        labels = tuple(content["labels"])
        network = network_from(content["state_dict"], Architecture(**content["architecture"]), len(labels))
        preprocessing, trained_on = Preprocessing(**content["preprocessing"]), frozenset(content["trained_on"].tolist())
        held_out = frozenset(content["held_out"].tolist() if "held_out" in content else ())
        return Checkpoint(network, labels, preprocessing, content["provenance"], trained_on, held_out=held_out)
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise UnusableModel(f"{path} is not a checkpoint that `alexserve train` wrote") from error


def network_from(state: dict[str, Tensor], architecture: Architecture, classes: int) -> AlexNet:
    with torch.device("meta"):  # avoids initialising 60 million weights only to replace them
        network = AlexNet(architecture, classes)
    network.load_state_dict(state, assign=True)
    return network.to(torch.float32, memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload,no-any-return]
