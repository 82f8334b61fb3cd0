"""`alexserve train` and `alexserve export`, from their arguments to the finished folder."""

from pathlib import Path

import torch
from loky import cpu_count

from alexserve.export.exporter import export
from alexserve.export.held_out import MOST_PICTURES, evenly_spaced
from alexserve.export.sources import load_source
from alexserve.model.architecture import PRESETS
from alexserve.model.checkpoint import CHECKPOINT_FILE, save_checkpoint
from alexserve.model.dataset import decode_examples
from alexserve.model.folders import find_held_out, split_for_training
from alexserve.model.manifest import MANIFEST_FILE, ONNX_FILE
from alexserve.model.options import Preset
from alexserve.model.storage import require_room
from alexserve.training.loop import train


def train_and_export(data: Path, out: Path, preset: Preset, epochs: int, seed: int) -> None:
    require_room(out, [CHECKPOINT_FILE, ONNX_FILE, MANIFEST_FILE])
    _keep_torch_within_quota()
    training_examples, held_out_examples = split_for_training(data, seed)
    training = decode_examples(training_examples, "training pictures")
    held_out = decode_examples(held_out_examples, "held-out pictures")
    checkpoint = train(training, held_out, PRESETS[preset], epochs, seed)
    save_checkpoint(checkpoint, out)
    export(checkpoint, out, held_out)


def export_source(source: str, out: Path, data: Path | None, labels_file: Path | None) -> None:
    require_room(out, [ONNX_FILE, MANIFEST_FILE])
    _keep_torch_within_quota()
    checkpoint = load_source(source, labels_file)
    held_out = None
    if data:
        held_out = decode_examples(evenly_spaced(find_held_out(data), MOST_PICTURES), "held-out pictures")
    export(checkpoint, out, held_out)


def _keep_torch_within_quota() -> None:
    torch.set_num_threads(min(torch.get_num_threads(), cpu_count()))
