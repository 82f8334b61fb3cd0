"""`alexserve train`, from its arguments to the finished folder."""

import logging
import os
from pathlib import Path

from alexserve.catalog import require_train_extra
from alexserve.datasets.decoded import find_others
from alexserve.options import RGB, Preset, StrPath
from alexserve.workflows.exporting import decode_others

log = logging.getLogger(__name__)


def train(
    data: StrPath,
    out: StrPath,
    *,
    other: StrPath | None = None,
    arch: Preset | None = None,
    init: StrPath | None = None,
    mean: RGB | None = None,
    std: RGB | None = None,
    recipe: StrPath | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    resume: bool = False,
) -> Path:
    """Train a model into the folder `out`, and return its path. The options are those of `alexserve train`."""
    require_train_extra("Training")
    from alexserve.export.exporter import export
    from alexserve.model.network import limit_threads
    from alexserve.model.training.config import TrainingOptions
    from alexserve.model.training.distributed import init_distributed
    from alexserve.model.training.run import Run

    data, out, other = Path(data), Path(out), Path(other) if other else None
    options = TrainingOptions(
        arch, os.fspath(init) if init else None, Path(recipe) if recipe else None, epochs, seed, mean, std
    )
    limit_threads()
    with init_distributed() as context, (run := Run(out, context)).claimed():
        if resume and run.is_finished(data, other, options):
            log.info("The run in %s has already finished", out)
            return out
        checkpoint, held_out = run.train(data, other, options, resume)
        if context.is_main:
            export(checkpoint, out, held_out, decode_others(find_others(other, [])))
    return out
