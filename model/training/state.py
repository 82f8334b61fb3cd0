"""`progress.pt`: the saved state of an unfinished run, which `--resume` continues from."""

from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, Final

import torch

from alexserve.datasets.seen import SeenImages
from alexserve.errors import UnusableModel
from alexserve.model.checkpoint import PROGRESS_FILE, Checkpoint, checkpoint_content
from alexserve.model.tensor_files import load_without_running_code
from alexserve.model.training.config import RunConfig
from alexserve.storage import replace_files, require_known_format

FORMAT_VERSION: Final = 2
"""Version 1 lacks the checkpoint, `held_out`, and the recipe's keys that have defaults."""


@dataclass(frozen=True)
class TrainingState:
    config: RunConfig
    data_digest: str
    seen: SeenImages
    trainer: dict[str, Any]


def save_state(state: TrainingState, checkpoint: Checkpoint, folder: Path) -> None:
    """The checkpoint is for `export` and `--init`. It shares its tensors with the state, so it takes little room."""
    content = {
        "format_version": FORMAT_VERSION,
        "plan": state.config.model_dump_json(),
        "data_digest": state.data_digest,
        "trained_on": torch.tensor(list(state.seen.trained_on), dtype=torch.int64),
        "held_out": torch.tensor(list(state.seen.held_out), dtype=torch.int64),
        "trainer": state.trainer,
        "checkpoint": checkpoint_content(checkpoint),
    }
    torch.save(content, file := BytesIO())
    replace_files(folder, {PROGRESS_FILE: file.getvalue()})


def load_state(folder: Path) -> TrainingState:
    content = load_without_running_code(path := folder / PROGRESS_FILE)
    try:
        require_known_format(content["format_version"], FORMAT_VERSION, path)
        config, trained_on = RunConfig.model_validate_json(content["plan"]), frozenset(content["trained_on"].tolist())
        held_out = frozenset(content["held_out"].tolist() if "held_out" in content else ())
        return TrainingState(config, content["data_digest"], SeenImages(trained_on, held_out), content["trainer"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnusableModel(f"{path} is not a file that `alexserve train` wrote") from error
