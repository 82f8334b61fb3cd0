"""A model for tests that are not about the network. It is written in a moment, as it skips export's trials."""

import hashlib

from alexserve.export.onnx_writer import stored_model
from alexserve.export.weights import folded_weights
from alexserve.manifest import FORMAT_VERSION, MANIFEST_FILE, ONNX_FILE, Manifest
from alexserve.storage import write_new_files
from tests.conftest import untrained_checkpoint


def tiny_checkpoint(labels):
    return untrained_checkpoint("compact", tuple(labels), widths=(8,) * 5, hidden_width=32)


def write_tiny_model(folder, labels):
    """It runs in fp32, and is not calibrated."""
    checkpoint = tiny_checkpoint(labels)
    onnx_model = stored_model(checkpoint.architecture, folded_weights(checkpoint.network))
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        labels=checkpoint.labels,
        wordnet_ids=(),
        preprocessing=checkpoint.preprocessing,
        architecture=checkpoint.architecture,
        provenance={},
        onnx_sha256=hashlib.sha256(onnx_model).hexdigest(),
        int8=None,
        calibration=None,
    )
    write_new_files(folder, {ONNX_FILE: onnx_model, MANIFEST_FILE: manifest.model_dump_json().encode()})
    return folder
