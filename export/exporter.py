"""From a checkpoint to a model folder."""

import hashlib
import logging
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np

from alexserve.datasets.decoded import Dataset
from alexserve.datasets.seen import SeenImages, seen_files
from alexserve.export.calibration import calibrate
from alexserve.export.held_out import OTHER_CLASS, without_training_images
from alexserve.export.onnx_writer import require_parity, stored_model
from alexserve.export.precision import PrecisionChecker, centre_crops
from alexserve.export.synthetic_images import synthetic_images
from alexserve.export.weights import folded_weights
from alexserve.images.preprocessing import Pixels
from alexserve.manifest import FORMAT_VERSION, MANIFEST_FILE, ONNX_FILE, Manifest
from alexserve.model.checkpoint import Checkpoint
from alexserve.storage import write_new_files

log = logging.getLogger(__name__)


def export(
    checkpoint: Checkpoint, folder: Path, dataset: Dataset | None = None, others: Sequence[Pixels] = ()
) -> Manifest:
    """Write a model folder. Nothing is written unless the ONNX model agrees with PyTorch.

    `dataset` is held-out images, and `others` are images outside the classes.
    """
    network = checkpoint.network.eval()
    weights = folded_weights(network)
    onnx_model = stored_model(network.architecture, weights)
    require_parity(onnx_model, network, centre_crops(synthetic_images(8, seed=0), checkpoint.preprocessing))

    held_out = without_training_images(dataset, checkpoint, others) if dataset else None
    checker = PrecisionChecker(checkpoint, weights, held_out)
    int8, fp16 = checker.int8(), checker.fp16()
    calibration = None
    if held_out:
        classes = np.append(held_out.classes, [OTHER_CLASS] * len(held_out.others)).astype(int)
        calibration = calibrate(checker.served, classes)

    manifest = Manifest(
        format_version=FORMAT_VERSION,
        labels=checkpoint.labels,
        wordnet_ids=checkpoint.wordnet_ids,
        preprocessing=checkpoint.preprocessing,
        architecture=network.architecture,
        provenance={**checkpoint.provenance, "exported_by": f"alexserve {version('alexserve')}"},
        onnx_sha256=hashlib.sha256(onnx_model).hexdigest(),
        int8=int8,
        fp16=fp16,
        calibration=calibration,
    )
    files = {ONNX_FILE: onnx_model, **seen_files(SeenImages(checkpoint.trained_on, checkpoint.held_out))}
    # The manifest goes last: without it, a folder is not a model.
    write_new_files(folder, {**files, MANIFEST_FILE: f"{manifest.model_dump_json(indent=2)}\n".encode()})
    log.info("Wrote %s, %s", folder, "calibrated" if manifest.calibration else "not calibrated")
    return manifest
