"""Loading weights to export or fine-tune: a model, a training folder, or a state dict in torchvision's layout."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torchvision.models import AlexNet_Weights

from alexserve.errors import InvalidRequest, UnusableModel, one_line
from alexserve.images.preprocessing import Preprocessing
from alexserve.labels import Labels, read_labels
from alexserve.manifest import BUILT_IN, is_model_folder, read_manifest, read_onnx, weights_in
from alexserve.model import imagenet
from alexserve.model.architecture import PRESETS, Architecture, Weights
from alexserve.model.checkpoint import (
    CHECKPOINT_FILE,
    Checkpoint,
    load_checkpoint,
    load_without_running_code,
    network_from,
)
from alexserve.model.network import AlexNet
from alexserve.options import RGB


def load_source(
    source: str, labels_file: Path | None = None, mean: RGB | None = None, std: RGB | None = None
) -> Checkpoint:
    checkpoint = load_weights(source)
    if checkpoint.labels:
        if labels_file:
            raise InvalidRequest("--labels is for a state dict: a model or a training folder has its own labels")
        return checkpoint
    if (outputs := len(checkpoint.network.named_layers()["fc8"].weight)) < 2:
        raise UnusableModel("the weights have one output, and a softmax classifier needs two or more")
    labels = read_labels(labels_file, outputs) if labels_file else _imagenet_labels(outputs)
    return replace(checkpoint, labels=labels.names, wordnet_ids=labels.wordnet_ids)


def load_weights(source: str) -> Checkpoint:
    """Load any source. For a bare state dict, the checkpoint's labels are empty."""
    path = Path(source)
    if (path / CHECKPOINT_FILE).is_file():
        return load_checkpoint(path / CHECKPOINT_FILE)
    if is_model_folder(path):
        return _load_model_folder(path)
    if path.is_file():
        return _load_file(path)
    if source == BUILT_IN.name:
        return _load_model_folder(BUILT_IN)
    if source == imagenet.NAME:
        return _load_file(imagenet.fetch_weights())
    raise UnusableModel(f"{source} is not flowers, imagenet, a file of weights, a model folder or a training folder")


def _load_model_folder(folder: Path) -> Checkpoint:
    manifest = read_manifest(folder)
    architecture = manifest.architecture.model_copy(update={"batch_norm": False})  # it is folded into the weights
    try:
        network = _network_with(weights_in(read_onnx(folder, manifest)), architecture, len(manifest.labels))
    except (KeyError, RuntimeError) as error:
        raise UnusableModel(f"the weights in {folder} do not fit its manifest: {one_line(error)}") from error
    return Checkpoint(
        network, manifest.labels, manifest.preprocessing, manifest.provenance, wordnet_ids=manifest.wordnet_ids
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
    state = load_without_running_code(path)
    if "format_version" in state:
        return load_checkpoint(path)
    # Training scripts often nest the weights, and DataParallel and torch.compile add to their names.
    state = next(
        (state[key] for key in ("state_dict", "model_state_dict", "model") if isinstance(state.get(key), dict)), state
    )
    state = {str(key).replace("module.", "").replace("_orig_mod.", ""): value for key, value in state.items()}
    last_bias = state.get("classifier.6.bias")
    if not isinstance(last_bias, Tensor):
        raise UnusableModel(f"{path} is not in torchvision's AlexNet layout: it has no classifier.6.bias")
    try:
        network = network_from(state, PRESETS["torchvision"], last_bias.numel())
    except RuntimeError as error:
        first_mismatch = str(error).splitlines()[1].strip()
        raise UnusableModel(f"{path} is not in torchvision's AlexNet layout: {first_mismatch}") from error
    return Checkpoint(network, (), Preprocessing(), {"source": path.name})


def _imagenet_labels(outputs: int) -> Labels:
    from timm.data.imagenet_info import ImageNetInfo  # torchvision lacks the WordNet ids, which name ImageNet's folders

    names = AlexNet_Weights.IMAGENET1K_V1.meta["categories"]
    if outputs != len(names):
        raise InvalidRequest(f"the weights have {outputs} outputs: name them with --labels FILE")
    return Labels(tuple(names), tuple(ImageNetInfo().label_names()))  # type: ignore[no-untyped-call]
