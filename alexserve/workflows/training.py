"""`alexserve train`, from its arguments to the finished folder."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from pydantic import DirectoryPath, Field, FilePath

from alexserve.catalog import require_train_extra
from alexserve.datasets.decoded import find_others
from alexserve.errors import UnusableData
from alexserve.options import RGB, Arguments, Preset, StrPath
from alexserve.workflows.exporting import decode_others

log = logging.getLogger(__name__)


class _Arguments(Arguments):
    data: list[Path] = Field(min_length=1)
    out: Path
    other: DirectoryPath | None
    arch: Preset | None
    mean: RGB | None
    std: RGB | None
    recipe: FilePath | None
    epochs: int | None = Field(ge=1)
    seed: int | None = Field(ge=0, lt=2**63)


def train(
    data: StrPath | Sequence[StrPath],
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
    """Train a model into the folder `out`, and return its path. The options are those of `alexserve train`.

    `data` is one data set, or a list of them.
    """
    sources = [data] if isinstance(data, str | os.PathLike) else data
    given = _Arguments.checked(
        data=sources, out=out, other=other, arch=arch, mean=mean, std=std, recipe=recipe, epochs=epochs, seed=seed
    )
    if missing := [path for path in given.data if not path.exists()]:
        raise UnusableData(f"there is no folder or file at {missing[0]}")
    require_train_extra("Training")
    from alexserve.export.exporter import export
    from alexserve.model.network import limit_threads
    from alexserve.model.training.config import TrainingOptions
    from alexserve.model.training.distributed import init_distributed
    from alexserve.model.training.run import Run

    data, out, other, init = given.data, given.out, given.other, os.fspath(init) if init else None
    options = TrainingOptions(given.arch, init, given.recipe, given.epochs, given.seed, given.mean, given.std)
    limit_threads()
    with init_distributed() as context, (run := Run(out, context)).claimed():
        if resume and run.is_finished(data, other, options):
            log.info("The run in %s has already finished", out)
            return out
        checkpoint, held_out = run.train(data, other, options, resume)
        if context.is_main:
            export(checkpoint, out, held_out, decode_others(find_others(other, [])))
    return out
