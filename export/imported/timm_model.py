"""A model from timm, with the labels and the preprocessing that it is published with."""

import logging
import math
import warnings
from io import BytesIO
from pathlib import Path
from typing import Any, Final

import onnx
import timm
import torch
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset
from torch import Tensor, nn

from alexserve.errors import InvalidRequest, UnusableModel, one_line
from alexserve.export.imported.exportable import ExportableOnnx
from alexserve.export.imported.onnx_file import explaining_failures
from alexserve.export.imported.standard_form import OnnxClassifier
from alexserve.export.onnx_writer import centre_crops, require_parity
from alexserve.export.synthetic_images import synthetic_images
from alexserve.images.preprocessing import Preprocessing
from alexserve.labels import Labels, read_labels
from alexserve.model.sources import imagenet_labels

log = logging.getLogger(__name__)

_OPSET: Final = 18
_LOGIT_TOLERANCE: Final = 1e-3  # rounding adds up over a hundred layers


def load_timm_model(name: str, labels_file: Path | None) -> ExportableOnnx:
    """`name` is as for `timm.create_model`. OWNER/REPOSITORY is short for hf-hub:OWNER/REPOSITORY."""
    network = _pretrained(f"hf-hub:{name}" if "/" in name and ":" not in name else name)
    config = network.pretrained_cfg
    with explaining_failures(f"timm:{name}"):
        preprocessing = _preprocessing(config)
        crops = centre_crops(synthetic_images(1, 0, preprocessing.resize), preprocessing)
        classifier = OnnxClassifier(_traced(network, crops), preprocessing)
        output, classes = next(iter(classifier.outputs.items()))
        labels = read_labels(labels_file, classes) if labels_file else _labels(config, classes)
        model, described = classifier.in_standard_form(output, config["architecture"])
        require_parity(model.SerializeToString(), network, crops, _LOGIT_TOLERANCE)
    log.info("%s", preprocessing.description())
    described = described.model_copy(update={"dropout": _head_dropout(network)})
    provenance = {"source": f"timm:{name}", "license": config.get("license")}
    return ExportableOnnx(model, described, labels, preprocessing, provenance)


def _pretrained(name: str) -> Any:
    try:
        network = timm.create_model(name, pretrained=True, exportable=True)
    except Exception as error:  # timm and the Hub's client raise a dozen types
        raise UnusableModel(f"timm could not load {name}: {one_line(error)}") from error
    if not network.num_classes:
        raise UnusableModel(f"{name} is a feature extractor with no classifier: choose a fine-tuned model")
    return network.eval()


def _preprocessing(config: dict[str, Any]) -> Preprocessing:
    """What `timm.data.create_transform` does with the model's own data config."""
    channels, height, width = config["input_size"]
    if channels != 3 or height != width:
        raise UnusableModel(f"it takes {channels} channels of {width} x {height}, and alexserve cuts square RGB crops")
    mode, share = config.get("crop_mode") or "center", config.get("crop_pct") or timm.data.DEFAULT_CROP_PCT
    if mode == "border" or share > 1:
        raise UnusableModel("it takes images with a border around them, and alexserve only cuts crops")
    return Preprocessing(
        resize=math.floor(height / share),
        crop=height,
        mean=config["mean"],
        std=config["std"],
        interpolation=config["interpolation"],
        squash=mode == "squash",
    )


def _traced(network: nn.Module, crops: Tensor) -> onnx.ModelProto:
    # The tracing exporter takes a second, and needs no other package. It warns of every `if`: parity is checked later.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            (crops,),
            file := BytesIO(),  # type: ignore[arg-type]
            input_names=["images"],
            dynamic_axes={"images": {0: "N"}},
            opset_version=_OPSET,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def _labels(config: dict[str, Any], classes: int) -> Labels:
    """The model's own. As in timm, a model without any has those of the ImageNet set of its size."""
    if names := config.get("label_names"):
        names = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
        if len(names) != classes:
            raise InvalidRequest(f"the model has {len(names)} labels for {classes} outputs: give --labels FILE")
        return Labels(tuple(map(str, names)))
    subset = infer_imagenet_subset({"num_classes": classes})
    if subset in (None, "imagenet-1k"):
        return imagenet_labels(classes)  # spelt as for the `imagenet` model, so that the two can be compared
    info: Any = ImageNetInfo(subset)
    return Labels(tuple(each.partition(",")[0] for each in info.label_descriptions()), tuple(info.label_names()))


def _head_dropout(network: nn.Module) -> float:
    """Tracing leaves dropout out. Throughout timm, `drop_rate` is the rate before the classifier."""
    return float(getattr(network, "drop_rate", 0) or getattr(getattr(network, "head_drop", None), "p", 0))
