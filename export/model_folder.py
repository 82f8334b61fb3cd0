"""Checking and calibrating a network of any kind, and writing its model folder."""

import hashlib
import logging
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np

from alexserve.datasets.decoded import Dataset
from alexserve.datasets.seen import seen_files
from alexserve.export.calibration import calibrate
from alexserve.export.exportable import Exportable
from alexserve.export.held_out import OTHER_CLASS, without_training_images
from alexserve.export.precision import PrecisionChecker
from alexserve.images.preprocessing import Pixels
from alexserve.manifest import FORMAT_VERSION, MANIFEST_FILE, ONNX_FILE, Manifest
from alexserve.storage import write_new_files

log = logging.getLogger(__name__)


def write_model_folder(
    model: Exportable, folder: Path, dataset: Dataset | None = None, others: Sequence[Pixels] = ()
) -> Manifest:
    """`dataset` is held-out images, and `others` are images outside the classes."""
    held_out = without_training_images(dataset, model, others) if dataset else None
    checker = PrecisionChecker(model, held_out)
    int8, fp16 = checker.int8(), checker.fp16()
    calibration = None
    if held_out:
        classes = np.append(held_out.classes, [OTHER_CLASS] * len(held_out.others)).astype(int)
        calibration = calibrate(checker.served, classes)

    manifest = Manifest(
        format_version=FORMAT_VERSION,
        labels=model.labels.names,
        wordnet_ids=model.labels.wordnet_ids,
        preprocessing=model.preprocessing,
        architecture=model.architecture,
        provenance={**model.provenance, "exported_by": f"alexserve {version('alexserve')}"},
        onnx_sha256=hashlib.sha256(model.onnx_model).hexdigest(),
        int8=int8,
        fp16=fp16,
        calibration=calibration,
    )
    # The manifest goes last: without it, a folder is not a model.
    description = f"{manifest.model_dump_json(indent=2)}\n".encode()
    write_new_files(folder, {ONNX_FILE: model.onnx_model, **seen_files(model.seen), MANIFEST_FILE: description})
    log.info("Wrote %s, %s", folder, "calibrated" if manifest.calibration else "not calibrated")
    return manifest
