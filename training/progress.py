"""An unfinished run's file, from which `--resume` goes on."""

from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, Final

import torch

from alexserve.model.checkpoint import load_without_running_code
from alexserve.model.errors import UnusableModel
from alexserve.model.manifest import require_known_format
from alexserve.model.storage import replace_files
from alexserve.training.plan import Plan

PROGRESS_FILE: Final = "progress.pt"
FORMAT_VERSION: Final = 2
"""Version 1 lacks the recipe's `resizemix`."""


@dataclass(frozen=True)
class Progress:
    plan: Plan
    data_digest: str
    trained_on: frozenset[int]
    trainer: dict[str, Any]


def save_progress(progress: Progress, folder: Path) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "plan": progress.plan.model_dump_json(),
        "data_digest": progress.data_digest,
        "trained_on": torch.tensor(list(progress.trained_on), dtype=torch.int64),
        "trainer": progress.trainer,
    }
    torch.save(content, file := BytesIO())
    replace_files(folder, {PROGRESS_FILE: file.getvalue()})


def load_progress(folder: Path) -> Progress:
    content = load_without_running_code(path := folder / PROGRESS_FILE)
    try:
        require_known_format(content["format_version"], FORMAT_VERSION, path)
        plan, trained_on = Plan.model_validate_json(content["plan"]), frozenset(content["trained_on"].tolist())
        return Progress(plan, content["data_digest"], trained_on, content["trainer"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnusableModel(f"{path} is not a file that `alexserve train` wrote") from error
