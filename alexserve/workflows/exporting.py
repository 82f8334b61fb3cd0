"""`alexserve export`, from its arguments to the finished folder."""

import os
from pathlib import Path

from alexserve.catalog import require_train_extra
from alexserve.datasets.contents import Example
from alexserve.datasets.decoded import decode_examples, find_others
from alexserve.datasets.reader import open_held_out
from alexserve.errors import InvalidRequest
from alexserve.export.held_out import MAX_IMAGES, evenly_spaced
from alexserve.images.preprocessing import Pixels
from alexserve.manifest import MANIFEST_FILE, ONNX_FILE
from alexserve.options import RGB, StrPath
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
) -> Path:
    """Write `source` as a model folder at `out`, and return its path. The options are those of `alexserve export`."""
    require_room(out := Path(out), [ONNX_FILE, MANIFEST_FILE])
    if other and not data:
        raise InvalidRequest("--other needs --data: held-out images of the classes, to compare the other images with")
    require_train_extra("Exporting")
    from alexserve.export.exporter import export
    from alexserve.model.network import limit_threads
    from alexserve.model.sources import load_source

    limit_threads()
    checkpoint = load_source(os.fspath(source), Path(labels) if labels else None, mean, std)
    held_out, others = None, []
    if data:
        with open_held_out(Path(data), checkpoint.labels) as contents:
            others = find_others(Path(other) if other else None, contents.examples)
            held_out = decode_examples(evenly_spaced(contents.examples, MAX_IMAGES), "held-out images")
    export(checkpoint, out, held_out, decode_others(others))
    return out


def decode_others(others: list[Example]) -> list[Pixels]:
    return list(decode_examples(evenly_spaced(others, MAX_IMAGES), "other images").images) if others else []
