"""From a checkpoint to a model folder."""

import hashlib
import logging
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Final, TypeVar

import numpy as np
import torch
from torch import Tensor

from alexserve.engine.float_graphs import stored_model
from alexserve.engine.graph import Weights
from alexserve.engine.runner import Runner
from alexserve.export.checks import check_precision, require_parity
from alexserve.export.drawings import draw_pictures
from alexserve.export.weights import activation_ranges, folded_weights
from alexserve.model.checkpoint import Checkpoint
from alexserve.model.dataset import Dataset
from alexserve.model.geometry import CROPS, Picture
from alexserve.model.manifest import FORMAT_VERSION, MANIFEST_FILE, ONNX_FILE, Int8, Manifest, Preprocessing
from alexserve.model.network import normalise
from alexserve.model.storage import write_new_files

log = logging.getLogger(__name__)
T = TypeVar("T")

MOST_HELD_OUT_PICTURES: Final = 1000
_MOST_RANGE_PICTURES: Final = 128
_DRAWINGS: Final = 64
_BATCH_SIZE: Final = 16
# Deep layers fire up to twice as hard for real objects as for drawings, and clipping costs more than coarse steps.
_HEADROOM: Final = {"conv3": 1.5, "conv4": 2, "conv5": 2.5}


def export(checkpoint: Checkpoint, folder: Path, held_out: Dataset | None = None) -> Manifest:
    """Nothing is written unless the ONNX model agrees with PyTorch."""
    network = checkpoint.network.eval()
    weights = folded_weights(network)
    onnx_model = stored_model(network.architecture, weights)
    require_parity(onnx_model, network, _centre_crops(draw_pictures(8, seed=0), checkpoint.preprocessing))
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        labels=checkpoint.labels,
        preprocessing=checkpoint.preprocessing,
        architecture=network.architecture,
        provenance={**checkpoint.provenance, "exported_by": f"alexserve {version('alexserve')}"},
        onnx_sha256=hashlib.sha256(onnx_model).hexdigest(),
        int8=_fit_int8(checkpoint, weights, held_out),
    )
    # The manifest goes last: without it, a folder is not a model.
    write_new_files(folder, {ONNX_FILE: onnx_model, MANIFEST_FILE: f"{manifest.model_dump_json(indent=2)}\n".encode()})
    check = manifest.int8.check
    log.info(
        "Wrote %s. On %d %s pictures, int8 moved the probabilities by %.3f on average, so CPUs will run it in %s.",
        *(folder, check.pictures, check.checked_on, check.mean_distance, "int8" if check.passed else "fp32"),
    )
    return manifest


def evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    count = min(most, len(items))
    return [items[position * len(items) // count] for position in range(count)]


def _fit_int8(checkpoint: Checkpoint, weights: Weights, held_out: Dataset | None) -> Int8:
    # Drawings are always among the pictures that set the ranges, so a few dull photos cannot make them narrow.
    range_pictures = draw_pictures(_DRAWINGS, seed=1)
    if held_out is None:
        pictures, classes = draw_pictures(_DRAWINGS, seed=2), None
    else:
        pictures = evenly_spaced(list(held_out.pictures), MOST_HELD_OUT_PICTURES)
        classes = _class_indices(evenly_spaced(held_out.labels, MOST_HELD_OUT_PICTURES), checkpoint.labels)
        range_pictures += evenly_spaced(pictures[::2], _MOST_RANGE_PICTURES)  # the check also meets unseen ones
    batches = (
        _centre_crops(range_pictures[start : start + _BATCH_SIZE], checkpoint.preprocessing)
        for start in range(0, len(range_pictures), _BATCH_SIZE)
    )
    ranges = {
        name: largest * _HEADROOM.get(name, 1)
        for name, largest in activation_ranges(checkpoint.network, batches).items()
    }
    runner = partial(Runner, checkpoint.network.architecture, checkpoint.preprocessing, weights, "cpu")
    return Int8(ranges=ranges, check=check_precision(runner(ranges), runner(), pictures, classes))


def _class_indices(folder_names: list[str], labels: tuple[str, ...]) -> list[int | None]:
    index_of = {label: index for index, label in enumerate(labels)}
    if unmatched := sorted(set(folder_names) - set(labels)):
        log.warning(
            "%d class folders match no label, so their pictures count towards closeness but not accuracy: %s",
            *(len(unmatched), ", ".join(unmatched[:10])),
        )
    return [index_of.get(name) for name in folder_names]


def _centre_crops(pictures: Sequence[Picture], preprocessing: Preprocessing) -> Tensor:
    crops = torch.from_numpy(np.array([CROPS[0].of(picture) for picture in pictures]))
    return normalise(crops.permute(0, 3, 1, 2), preprocessing)
