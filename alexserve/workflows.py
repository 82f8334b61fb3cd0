"""`alexserve train` and `alexserve export`, from their arguments to the finished folder."""

import logging
from pathlib import Path

import torch
from loky import cpu_count

from alexserve.datasets.decoded import decode_examples, find_others
from alexserve.datasets.folders import Example, find_held_out
from alexserve.errors import InvalidRequest
from alexserve.export.exporter import export
from alexserve.export.held_out import MAX_IMAGES, evenly_spaced
from alexserve.images.preprocessing import Pixels
from alexserve.manifest import MANIFEST_FILE, ONNX_FILE
from alexserve.model.sources import load_source
from alexserve.model.training.config import TrainingOptions
from alexserve.model.training.distributed import init_distributed
from alexserve.model.training.run import Run
from alexserve.storage import require_room

log = logging.getLogger(__name__)


def train_and_export(
    data: Path, out: Path, options: TrainingOptions, resume: bool = False, other: Path | None = None
) -> None:
    _limit_torch_threads()
    with init_distributed() as context, (run := Run(out, context)).claimed():
        if resume and run.is_finished(data, other, options):
            log.info("The run in %s has already finished", out)
            return
        checkpoint, held_out = run.train(data, other, options, resume)
        if context.is_main:
            export(checkpoint, out, held_out, _decode_others(find_others(other, [])))


def export_source(
    source: str, out: Path, data: Path | None, labels_file: Path | None, other: Path | None = None
) -> None:
    require_room(out, [ONNX_FILE, MANIFEST_FILE])
    if other and not data:
        raise InvalidRequest("--other needs --data: held-out images of the classes, to compare the other images with")
    _limit_torch_threads()
    examples = find_held_out(data) if data else []
    others = find_others(other, examples)
    checkpoint = load_source(source, labels_file)
    held_out = decode_examples(evenly_spaced(examples, MAX_IMAGES), "held-out images") if data else None
    export(checkpoint, out, held_out, _decode_others(others))


def _decode_others(others: list[Example]) -> list[Pixels]:
    return list(decode_examples(evenly_spaced(others, MAX_IMAGES), "other images").images) if others else []


def _limit_torch_threads() -> None:
    torch.set_num_threads(min(torch.get_num_threads(), cpu_count()))
