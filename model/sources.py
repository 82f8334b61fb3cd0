"""Loading weights to export or fine-tune: a model, a training folder, or a state dict in torchvision's layout."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torchvision.models import AlexNet_Weights

from alexserve.datasets.seen import read_seen
from alexserve.errors import InvalidRequest, UnusableModel, one_line
from alexserve.images.preprocessing import Preprocessing
from alexserve.labels import Labels, read_labels
from alexserve.manifest import BUILT_IN, is_model_folder, read_manifest, read_onnx, weights_in
from alexserve.model import imagenet
from alexserve.model.architecture import Architecture, Weights
from alexserve.model.checkpoint import (
    CHECKPOINT_FILE,
    PROGRESS_FILE,
    Checkpoint,
    checkpoint_from,
)
from alexserve.model.network import AlexNet
from alexserve.model.state_dicts import network_in
from alexserve.model.tensor_files import load_without_running_code
from alexserve.options import RGB, normalisation

log = logging.getLogger(__name__)


def load_source(
    source: str, labels_file: Path | None = None, mean: RGB | None = None, std: RGB | None = None
) -> Checkpoint:
    checkpoint = load_weights(source, mean, std)
    if checkpoint.labels:
        if labels_file:
            raise InvalidRequest("--labels is for a state dict: a model or a training folder has its own labels")
        return checkpoint
    if (outputs := len(checkpoint.network.named_layers()["fc8"].weight)) < 2:
        raise UnusableModel("the weights have one output, and a softmax classifier needs two or more")
    labels = read_labels(labels_file, outputs) if labels_file else imagenet_labels(outputs)
    return replace(checkpoint, labels=labels.names, wordnet_ids=labels.wordnet_ids)


def load_weights(source: str, mean: RGB | None = None, std: RGB | None = None) -> Checkpoint:
    """Load any source. For a bare state dict, the checkpoint's labels are empty."""
    changes = normalisation(mean, std)
    checkpoint = _load(source)
    preprocessing = checkpoint.preprocessing.model_copy(update=changes)
    if checkpoint.labels and preprocessing != checkpoint.preprocessing:
        raise InvalidRequest("--mean and --std are for a state dict: a model or a training folder has its own")
    return replace(checkpoint, preprocessing=preprocessing)


def _load(source: str) -> Checkpoint:
    path = Path(source)
    if source.startswith("timm:") or (path.suffix.lower() == ".onnx" and path.is_file()):
        raise UnusableModel(_only_alexnet(source))
    if (path / CHECKPOINT_FILE).is_file():
        return _load_file(path / CHECKPOINT_FILE)
    if is_model_folder(path):
        return _load_model_folder(path)
    if (path / PROGRESS_FILE).is_file():
        return _load_file(path / PROGRESS_FILE)
    if path.is_file():
        return _load_file(path)
    if source == BUILT_IN.name:
        return _load_model_folder(BUILT_IN)
    if source == imagenet.NAME:
        return _load_file(imagenet.fetch_weights())
    raise UnusableModel(f"{source} is not flowers, imagenet, a file of weights, a model folder or a training folder")


def _only_alexnet(source: object) -> str:
    return f"{source} can be exported and served, but not trained: `train` starts only from an AlexNet's weights"


def _load_model_folder(folder: Path) -> Checkpoint:
    manifest = read_manifest(folder)
    if not isinstance(manifest.architecture, Architecture):
        raise UnusableModel(_only_alexnet(folder))
    architecture = manifest.architecture.model_copy(update={"batch_norm": False})  # it is folded into the weights
    try:
        network = _network_with(weights_in(read_onnx(folder, manifest)), architecture, len(manifest.labels))
    except (KeyError, RuntimeError) as error:
        raise UnusableModel(f"the weights in {folder} do not fit its manifest: {one_line(error)}") from error
    trained_on, held_out = read_seen(folder)
    return Checkpoint(
        network,
        manifest.labels,
        manifest.preprocessing,
        manifest.provenance,
        trained_on,
        manifest.wordnet_ids,
        held_out,
    )


def _network_with(weights: Weights, architecture: Architecture, classes: int) -> AlexNet:
    """For an architecture without batch norm."""
    with torch.device("meta"):
        network = AlexNet(architecture, classes)
    for name, layer in network.named_layers().items():
        state = {kind: torch.tensor(weights[f"{name}.{kind}"]) for kind in ("weight", "bias")}
        layer.load_state_dict(state, assign=True)
    return network.eval()


def _load_file(path: Path) -> Checkpoint:
    content = load_without_running_code(path)
    if not isinstance(content.get("format_version"), int):
        return Checkpoint(network_in(content, path), (), Preprocessing(), {"source": path.name})
    return _unfinished_run(content, path) if "trainer" in content else checkpoint_from(content, path)


def _unfinished_run(content: dict[str, Any], path: Path) -> Checkpoint:
    if "checkpoint" not in content:
        raise UnusableModel(f"an earlier alexserve saved {path} without its labels: run `train --resume` for a moment")
    checkpoint = checkpoint_from(content["checkpoint"], path)
    if not (epochs := checkpoint.provenance["epochs"]):
        raise UnusableModel(f"the run in {path.parent} was interrupted in its first epoch: run `train --resume`")
    log.info("The run in %s is unfinished. Using its weights after epoch %s.", path.parent, epochs)
    return checkpoint


def imagenet_labels(outputs: int) -> Labels:
    from timm.data.imagenet_info import ImageNetInfo  # torchvision lacks the WordNet ids, which name ImageNet's folders

    names = AlexNet_Weights.IMAGENET1K_V1.meta["categories"]
    if outputs != len(names):
        raise InvalidRequest(f"the weights have {outputs} outputs: name them with --labels FILE")
    return Labels(tuple(names), tuple(ImageNetInfo().label_names()))  # type: ignore[no-untyped-call]
