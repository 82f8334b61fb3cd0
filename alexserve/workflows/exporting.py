"""`alexserve export`, from its arguments to the finished folder."""

import os
from pathlib import Path

from alexserve.catalog import TIMM_PREFIX, require_train_extra
from alexserve.datasets.contents import Example
from alexserve.datasets.decoded import Dataset, decode_examples, find_others
from alexserve.datasets.reader import open_held_out
from alexserve.errors import InvalidRequest
from alexserve.export.exportable import Exportable
from alexserve.export.held_out import MAX_IMAGES, evenly_spaced
from alexserve.export.imported.exportable import ExportableOnnx
from alexserve.export.imported.onnx_file import InputOptions, load_onnx_file
from alexserve.export.model_folder import write_model_folder
from alexserve.images.preprocessing import ALEXNET_PREPROCESSING, Pixels, Preprocessing
from alexserve.manifest import MANIFEST_FILE, ONNX_FILE, OnnxNetwork, is_model_folder, read_manifest
from alexserve.options import RGB, ChannelOrder, Interpolation, StrPath
from alexserve.storage import require_room


def export_model(
    source: StrPath,
    out: StrPath,
    *,
    data: StrPath | None = None,
    other: StrPath | None = None,
    labels: StrPath | None = None,
    mean: RGB | None = None,
    std: RGB | None = None,
    size: int | None = None,
    crop_share: float | None = None,
    interpolation: Interpolation | None = None,
    channel_order: ChannelOrder | None = None,
    squash: bool = False,
) -> Path:
    """Write `source` as a model folder at `out`, and return its path. The options are those of `alexserve export`."""
    require_room(out := Path(out), [ONNX_FILE, MANIFEST_FILE])
    if other and not data:
        raise InvalidRequest("--other needs --data: held-out images of the classes, to compare the other images with")
    input_options = InputOptions(size, crop_share, interpolation, channel_order, squash)
    model = _load(os.fspath(source), Path(labels) if labels else None, mean, std, input_options)
    held_out, others = None, []
    if data:
        with open_held_out(Path(data), model.labels.names) as contents:
            others = find_others(Path(other) if other else None, contents.examples)
            held_out = _decode_sample(contents.examples, "held-out images", model.preprocessing)
    write_model_folder(model, out, held_out, decode_others(others, model.preprocessing))
    return out


def _load(source: str, labels: Path | None, mean: RGB | None, std: RGB | None, options: InputOptions) -> Exportable:
    path = Path(source)
    if path.suffix.lower() == ".onnx" and not path.is_dir():
        return load_onnx_file(path, labels, mean, std, options)
    _refuse("is only for an .onnx file", **options._asdict())
    if is_model_folder(path) and isinstance((manifest := read_manifest(path)).architecture, OnnxNetwork):
        _refuse("is not for a model folder, which has its own", labels=labels, mean=mean, std=std)
        return ExportableOnnx.in_folder(path, manifest)

    require_train_extra("Exporting")
    from alexserve.export.exporter import ExportableAlexNet
    from alexserve.model.network import limit_threads
    from alexserve.model.sources import load_source

    limit_threads()
    if source.startswith(TIMM_PREFIX):
        from alexserve.export.imported.timm_model import load_timm_model

        _refuse("is not for a timm model, which has its own", mean=mean, std=std)
        return load_timm_model(source.removeprefix(TIMM_PREFIX), labels)
    return ExportableAlexNet(load_source(source, labels, mean, std))


def _refuse(reason: str, **options: object) -> None:
    for name, value in options.items():
        if value:
            raise InvalidRequest(f"--{name.replace('_', '-')} {reason}")


def decode_others(others: list[Example], preprocessing: Preprocessing = ALEXNET_PREPROCESSING) -> list[Pixels]:
    return list(_decode_sample(others, "other images", preprocessing).images) if others else []


def _decode_sample(examples: list[Example], description: str, preprocessing: Preprocessing) -> Dataset:
    return decode_examples(evenly_spaced(examples, MAX_IMAGES), description, preprocessing=preprocessing)
