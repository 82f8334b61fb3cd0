"""`alexserve train` and `alexserve export`, from their arguments to the finished folder."""

import logging
from pathlib import Path

import torch
from loky import cpu_count

from alexserve.export.exporter import export
from alexserve.export.held_out import MOST_PICTURES, evenly_spaced
from alexserve.export.sources import load_source, load_weights
from alexserve.model.dataset import decode_examples, find_others
from alexserve.model.errors import InvalidRequest
from alexserve.model.folders import Example, find_held_out
from alexserve.model.geometry import Picture
from alexserve.model.manifest import MANIFEST_FILE, ONNX_FILE
from alexserve.model.storage import require_room
from alexserve.training.plan import Choices
from alexserve.training.run import Run
from alexserve.training.team import assemble

log = logging.getLogger(__name__)


def train_and_export(data: Path, out: Path, choices: Choices, resume: bool = False, other: Path | None = None) -> None:
    _keep_torch_within_quota()
    with assemble() as team, (run := Run(out, team)).claimed():
        if resume and run.is_finished(data, other, choices):
            log.info("The run in %s has already finished", out)
            return
        checkpoint, held_out = run.train(data, other, choices, resume, load_weights)
        if team.leads:
            export(checkpoint, out, held_out, _decoded(find_others(other, [])))


def export_source(
    source: str, out: Path, data: Path | None, labels_file: Path | None, other: Path | None = None
) -> None:
    require_room(out, [ONNX_FILE, MANIFEST_FILE])
    if other and not data:
        raise InvalidRequest("--other needs --data: the held-out images that the other ones are to be told from")
    _keep_torch_within_quota()
    examples = find_held_out(data) if data else []
    others = find_others(other, examples)
    checkpoint = load_source(source, labels_file)
    held_out = decode_examples(evenly_spaced(examples, MOST_PICTURES), "held-out pictures") if data else None
    export(checkpoint, out, held_out, _decoded(others))


def _decoded(others: list[Example]) -> list[Picture]:
    return list(decode_examples(evenly_spaced(others, MOST_PICTURES), "other images").pictures) if others else []


def _keep_torch_within_quota() -> None:
    torch.set_num_threads(min(torch.get_num_threads(), cpu_count()))
