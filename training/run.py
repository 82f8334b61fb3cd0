"""One run in its output folder: starting or resuming it, and keeping it safe from a kill."""

import logging
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

import torch
from filelock import FileLock, Timeout
from pydantic import JsonValue
from tqdm import tqdm

from alexserve.model.checkpoint import CHECKPOINT_FILE, Checkpoint, save_checkpoint
from alexserve.model.dataset import Dataset, find_others
from alexserve.model.errors import InvalidRequest, UnusableData
from alexserve.model.folders import split_for_training
from alexserve.model.manifest import MANIFEST_FILE, ONNX_FILE, is_model_folder, read_manifest
from alexserve.model.storage import STAGING_PREFIX, replace_files, require_room
from alexserve.training.data import TrainingData, prepare
from alexserve.training.history import CURVES_FILE, METRICS_FILE, history_files
from alexserve.training.loop import Trainer
from alexserve.training.plan import Choices, Plan
from alexserve.training.progress import PROGRESS_FILE, Progress, load_progress, save_progress
from alexserve.training.starting import untie
from alexserve.training.team import Team

log = logging.getLogger(__name__)

_LOCK_FILE: Final = ".lock"
_MOST_TIME_SAVING: Final = 0.05


class Run:
    def __init__(self, folder: Path, team: Team) -> None:
        self._folder, self._team = folder, team
        self._next_save = 0.0

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """No other run can use the folder meanwhile. The progress file goes once the block has ended well."""
        require_room(self._folder, [])
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._folder / _LOCK_FILE, blocking=False)

        def acquire() -> None:
            try:
                lock.acquire()
            except Timeout:
                raise InvalidRequest(f"another run is training into {self._folder} right now") from None

        self._team.from_leader(acquire)
        try:
            yield
            if self._team.leads:
                (self._folder / PROGRESS_FILE).unlink(missing_ok=True)
        finally:
            if self._team.leads:
                # POSIX must unlink a lock while holding it. Windows cannot, and there `release` removes it.
                if sys.platform != "win32":
                    (self._folder / _LOCK_FILE).unlink(missing_ok=True)
                lock.release()
                with suppress(OSError):
                    self._folder.rmdir()  # if the run failed before it wrote anything

    def is_finished(self, pictures: Path, other: Path | None, choices: Choices) -> bool:
        """Raises if the folder holds a model that these options and images did not make."""
        manifest = self._team.from_leader(
            lambda: read_manifest(self._folder) if is_model_folder(self._folder) else None
        )
        if manifest is None:
            return False
        recorded = manifest.provenance
        if "recipe" not in recorded:
            raise InvalidRequest(f"{self._folder} holds a model, but no run to resume: choose another --out")
        plan = Plan.model_validate({**recorded, "architecture": manifest.architecture})
        plan.require_agreement(choices)
        data = self._read(pictures, other, plan.seed)
        # Manifests before format 3 have no digest.
        same_images = recorded.get("data_digest", data.digest) == data.digest
        if not same_images or (manifest.labels, recorded["training_pictures"]) != (data.labels, data.size):
            raise _changed_data(pictures)
        return True

    def train(
        self,
        pictures: Path,
        other: Path | None,
        choices: Choices,
        resume: bool,
        load_weights: Callable[[str], Checkpoint],
    ) -> tuple[Checkpoint, Dataset]:
        """The checkpoint, which is also saved, and the held-out pictures."""
        team, origin = self._team, None
        if progress := team.from_leader(lambda: self._progress_so_far(resume)):
            plan = progress.plan
            plan.require_agreement(choices)
        else:
            origin = team.from_leader(lambda: load_weights(choices.init) if choices.init else None)
            plan = Plan.of(choices, origin)
        data = self._read(pictures, other, plan.seed)
        if progress and progress.data_digest != data.digest:
            raise _changed_data(pictures)
        earlier = progress or origin
        trained_on = data.fingerprints | (earlier.trained_on if earlier else frozenset())
        trainer = Trainer(plan, data, team, origin, self._folder)
        if progress:
            trainer.load_state_dict(progress.trainer)
            log.info("Resuming after epoch %d", len(trainer.history))
        del progress, origin, earlier  # each holds a copy of the weights

        log.info(
            "Training %s on %s%s: %d pictures, %d classes",
            *(plan.architecture.preset, team.device.type, f" in {team.size} processes" * (team.size > 1)),
            *(data.size, len(data.labels)),
        )
        self._run_epochs(trainer, lambda: Progress(plan, data.digest, trained_on, trainer.state_dict()))
        untie(network := trainer.network)
        network = network.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        checkpoint = Checkpoint(
            network, data.labels, trainer.preprocessing, _provenance(plan, trainer, data), trained_on
        )
        if team.leads:
            replace_files(self._folder, history_files(trainer.history))
            save_checkpoint(checkpoint, self._folder)
        return checkpoint, data.held_out

    def _read(self, pictures: Path, other: Path | None, seed: int) -> TrainingData:
        training, held_out = split_for_training(pictures, seed)
        # The decoded images go beside the output, as the system's temporary folder is often in memory.
        return prepare(training, held_out, self._team, self._folder, find_others(other, [*training, *held_out]))

    def _progress_so_far(self, resume: bool) -> Progress | None:
        if not (self._folder / PROGRESS_FILE).exists() or is_model_folder(self._folder):
            require_room(self._folder, [MANIFEST_FILE, ONNX_FILE, CHECKPOINT_FILE, METRICS_FILE, CURVES_FILE])
            if resume:
                log.info("There is no run to resume in %s, so this one starts from the beginning", self._folder)
            return None
        if not resume:
            raise InvalidRequest(f"{self._folder} holds an unfinished run: add --resume, or choose another --out")
        return load_progress(self._folder)

    def _run_epochs(self, trainer: Trainer, progress: Callable[[], Progress]) -> None:
        steps = trainer.steps_an_epoch
        if self._team.leads:
            self._clear_what_a_kill_left()
            save_progress(progress(), self._folder)
        with tqdm(
            total=trainer.epochs * steps,
            initial=len(trainer.history) * steps,
            unit="batch",
            smoothing=0,
            leave=False,
            disable=None if self._team.leads else True,
        ) as bar:
            start, first = time.monotonic(), len(trainer.history)
            for number in range(first + 1, trainer.epochs + 1):
                epoch = trainer.train_epoch(bar.update)
                if self._team.leads and number < trainer.epochs and (now := time.monotonic()) >= self._next_save:
                    save_progress(progress(), self._folder)
                    replace_files(self._folder, history_files(trainer.history))
                    self._next_save = now + (time.monotonic() - now) / _MOST_TIME_SAVING
                left = (time.monotonic() - start) / (number - first) * (trainer.epochs - number)
                log.info(
                    "Epoch %d of %d: loss %.3f, held-out top-1 %.1f%%, %s left",
                    *(number, trainer.epochs, epoch.training_loss, 100 * epoch.held_out_top1),
                    tqdm.format_interval(left),
                )

    def _clear_what_a_kill_left(self) -> None:
        for name in (CHECKPOINT_FILE, ONNX_FILE):
            (self._folder / name).unlink(missing_ok=True)
        for staging in self._folder.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(staging)


def _changed_data(folder: Path) -> UnusableData:
    return UnusableData(
        f"the training pictures in {folder}, or in --other, are not the ones that this run started with"
    )


def _provenance(plan: Plan, trainer: Trainer, data: TrainingData) -> dict[str, JsonValue]:
    return {
        "source": "alexserve train",
        "init": plan.init,
        "epochs": trainer.epochs,
        "seed": plan.seed,
        "training_pictures": data.size,
        "held_out_pictures": len(data.held_out.labels),
        "data_digest": data.digest,
        "recipe": plan.recipe.model_dump(mode="json", exclude_none=True),
    }
