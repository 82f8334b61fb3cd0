"""From a checkpoint to a model folder."""

import hashlib
import logging
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Final

import numpy as np
import torch
from torch import Tensor

from alexserve.engine.float_graphs import stored_model
from alexserve.engine.runner import Runner
from alexserve.export.calibrating import calibrate
from alexserve.export.checks import check_precision, require_parity
from alexserve.export.drawings import draw_pictures
from alexserve.export.held_out import HeldOut, evenly_spaced, run_over, truly_held_out
from alexserve.export.weights import activation_ranges, folded_weights
from alexserve.model.checkpoint import Checkpoint
from alexserve.model.dataset import Dataset
from alexserve.model.geometry import CROPS, Picture
from alexserve.model.manifest import FORMAT_VERSION, MANIFEST_FILE, ONNX_FILE, Int8, Manifest, Preprocessing
from alexserve.model.network import normalise
from alexserve.model.storage import write_new_files

log = logging.getLogger(__name__)

_MOST_RANGE_PICTURES: Final = 128
_DRAWINGS: Final = 64
_BATCH_SIZE: Final = 16
# Deep layers fire up to twice as hard for real objects as for drawings, and clipping costs more than coarse steps.
_HEADROOM: Final = {"conv3": 1.5, "conv4": 2, "conv5": 2.5}


def export(checkpoint: Checkpoint, folder: Path, dataset: Dataset | None = None) -> Manifest:
    """Nothing is written unless the ONNX model agrees with PyTorch. `dataset` is held-out pictures."""
    network = checkpoint.network.eval()
    weights = folded_weights(network)
    onnx_model = stored_model(network.architecture, weights)
    require_parity(onnx_model, network, _centre_crops(draw_pictures(8, seed=0), checkpoint.preprocessing))

    held_out = truly_held_out(dataset, checkpoint) if dataset else None
    pictures = held_out.pictures if held_out else draw_pictures(_DRAWINGS, seed=2)
    runner = partial(Runner, network.architecture, checkpoint.preprocessing, weights, "cpu")
    served, int8 = [exact := run_over(pictures, runner())], None
    if network.architecture.activation == "relu":
        ranges = _int8_ranges(checkpoint, held_out)
        reduced = run_over(pictures, runner(ranges))
        check = check_precision(reduced.logits, exact.logits, held_out.classes if held_out else None)
        int8 = Int8(ranges=ranges, check=check)
        served += [reduced] * check.passed
        log.info(
            "On %d %s pictures, int8 moved the probabilities by %.3f on average, so CPUs will run it in %s.",
            *(check.pictures, check.checked_on, check.mean_distance, "int8" if check.passed else "fp32"),
        )

    manifest = Manifest(
        format_version=FORMAT_VERSION,
        labels=checkpoint.labels,
        wordnet_ids=checkpoint.wordnet_ids,
        preprocessing=checkpoint.preprocessing,
        architecture=network.architecture,
        provenance={**checkpoint.provenance, "exported_by": f"alexserve {version('alexserve')}"},
        onnx_sha256=hashlib.sha256(onnx_model).hexdigest(),
        int8=int8,
        calibration=calibrate(served, held_out.classes) if held_out else None,
    )
    # The manifest goes last: without it, a folder is not a model.
    write_new_files(folder, {ONNX_FILE: onnx_model, MANIFEST_FILE: f"{manifest.model_dump_json(indent=2)}\n".encode()})
    log.info("Wrote %s, %s", folder, "calibrated" if manifest.calibration else "not calibrated")
    return manifest


def _int8_ranges(checkpoint: Checkpoint, held_out: HeldOut | None) -> dict[str, float]:
    # Drawings are always among the pictures, so a few dull photos cannot make the ranges narrow.
    pictures = draw_pictures(_DRAWINGS, seed=1)
    if held_out:
        pictures += evenly_spaced(held_out.pictures[::2], _MOST_RANGE_PICTURES)  # the check also meets unseen ones
    batches = (
        _centre_crops(pictures[start : start + _BATCH_SIZE], checkpoint.preprocessing)
        for start in range(0, len(pictures), _BATCH_SIZE)
    )
    largest = activation_ranges(checkpoint.network, batches)
    return {name: value * _HEADROOM.get(name, 1) for name, value in largest.items()}


def _centre_crops(pictures: Sequence[Picture], preprocessing: Preprocessing) -> Tensor:
    crops = torch.from_numpy(np.array([CROPS[0].of(picture) for picture in pictures]))
    return normalise(crops.permute(0, 3, 1, 2), preprocessing)
