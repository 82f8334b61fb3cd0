"""A training run and its output folder: starting, resuming, and saving enough state to survive a kill."""

import logging
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Final

from filelock import FileLock, Timeout
from pydantic import JsonValue
from tqdm import tqdm

from alexserve.datasets.decoded import Dataset
from alexserve.datasets.seen import FINGERPRINTS_FILE, SeenImages, read_seen
from alexserve.errors import InvalidRequest, UnusableData
from alexserve.manifest import MANIFEST_FILE, ONNX_FILE, is_model_folder, read_manifest
from alexserve.model.checkpoint import CHECKPOINT_FILE, PROGRESS_FILE, Checkpoint, network_from, save_checkpoint
from alexserve.model.sources import load_weights
from alexserve.model.training.config import RunConfig, TrainingOptions
from alexserve.model.training.data import TrainingData, load, load_first_split
from alexserve.model.training.distributed import DistributedContext
from alexserve.model.training.history import CURVES_FILE, METRICS_FILE, history_files
from alexserve.model.training.state import TrainingState, load_state, save_state
from alexserve.model.training.trainer import Trainer
from alexserve.storage import STAGING_PREFIX, replace_files, require_room

log = logging.getLogger(__name__)

_LOCK_FILE: Final = ".lock"
_STEPS_TO_TIME: Final = 4
_MAX_SAVING_TIME_FRACTION: Final = 0.05


class Run:
    def __init__(self, folder: Path, context: DistributedContext) -> None:
        self._folder, self._context = folder, context
        self._next_save = 0.0

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder against other runs. If the block succeeds, delete the progress file."""
        require_room(self._folder, [])
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._folder / _LOCK_FILE, blocking=False)

        def acquire() -> None:
            try:
                lock.acquire()
            except Timeout:
                raise InvalidRequest(f"another run is training into {self._folder} right now") from None

        self._context.from_main(acquire)
        try:
            yield
            if self._context.is_main:
                (self._folder / PROGRESS_FILE).unlink(missing_ok=True)
        finally:
            if self._context.is_main:
                # POSIX must unlink a lock while holding it. Windows cannot, and there `release` removes it.
                if sys.platform != "win32":
                    (self._folder / _LOCK_FILE).unlink(missing_ok=True)
                lock.release()
                with suppress(OSError):
                    self._folder.rmdir()  # if the run failed before it wrote anything

    def is_finished(self, images: Sequence[Path], other: Path | None, options: TrainingOptions) -> bool:
        """Raises if the folder holds a model that these options and images did not make."""
        manifest = self._context.from_main(
            lambda: read_manifest(self._folder) if is_model_folder(self._folder) else None
        )
        if manifest is None:
            return False
        recorded = manifest.provenance
        if "recipe" not in recorded:
            raise InvalidRequest(f"{self._folder} holds a model, but no run to resume: choose another --out")
        config = RunConfig.model_validate(
            {**recorded, "architecture": manifest.architecture, "preprocessing": manifest.preprocessing}
        )
        config.require_agreement(options)
        data = self._reload_data(images, other, config.seed, self._context.from_main(lambda: read_seen(self._folder)))
        # Manifests before format 3 have no digest.
        same_images = recorded.get("data_digest", data.digest) == data.digest
        if not same_images or (manifest.labels, recorded["training_pictures"]) != (data.labels, data.size):
            raise _changed_data(images)
        return True

    def train(
        self, images: Sequence[Path], other: Path | None, options: TrainingOptions, resume: bool
    ) -> tuple[Checkpoint, Dataset]:
        """Train and save the checkpoint. Return it with the held-out images."""
        context, origin = self._context, None
        if state := context.from_main(lambda: self._load_progress(resume)):
            config = state.config
            config.require_agreement(options)
            data = self._reload_data(images, other, config.seed, state.seen)
            if state.data_digest != data.digest:
                raise _changed_data(images)
        else:
            origin = context.from_main(
                lambda: load_weights(options.init, options.mean, options.std) if options.init else None
            )
            config = RunConfig.of(options, origin)
            seen = SeenImages(origin.trained_on, origin.held_out) if origin else SeenImages()
            # Temporary files go beside the output, as the system's temporary folder is often in memory.
            data = load(images, other, config.seed, seen, context, self._folder)
        trainer = Trainer(config, data, context, origin, self._folder)
        if state:
            trainer.load_state_dict(state.trainer)
            log.info("Resuming after epoch %d", len(trainer.history))
        del state, origin  # each holds a copy of the weights

        where = context.device.type + (f" in {context.world_size} processes" if context.world_size > 1 else "")
        preset = config.architecture.preset
        log.info("Training %s on %s: %d images, %d classes", preset, where, data.size, len(data.labels))

        def so_far() -> Checkpoint:
            provenance = _provenance(config, trainer, data)
            return Checkpoint(trainer.network, data.labels, trainer.preprocessing, provenance, **data.seen._asdict())

        def save_progress() -> None:
            save_state(TrainingState(config, data.digest, data.seen, trainer.state_dict()), so_far(), self._folder)

        self._run_epochs(trainer, save_progress)
        network = network_from(trainer.network.cpu().plain_state_dict(), config.architecture, len(data.labels))
        checkpoint = replace(so_far(), network=network)
        if context.is_main:
            replace_files(self._folder, history_files(trainer.history))
            save_checkpoint(checkpoint, self._folder)
        return checkpoint, data.held_out

    def _reload_data(self, images: Sequence[Path], other: Path | None, seed: int, seen: SeenImages) -> TrainingData:
        """Split the images as they were when the run started."""
        if not seen.held_out and len(images) == 1 and images[0].is_dir():
            return load_first_split(images[0], other, seed, seen, self._context, self._folder)
        return load(images, other, seed, seen, self._context, self._folder)

    def _load_progress(self, resume: bool) -> TrainingState | None:
        if not (self._folder / PROGRESS_FILE).exists() or is_model_folder(self._folder):
            require_room(self._folder, [MANIFEST_FILE, ONNX_FILE, CHECKPOINT_FILE, METRICS_FILE, CURVES_FILE])
            if resume:
                log.info("There is no run to resume in %s, so this one starts from the beginning", self._folder)
            return None
        if not resume:
            raise InvalidRequest(f"{self._folder} holds an unfinished run: add --resume, or choose another --out")
        return load_state(self._folder)

    def _run_epochs(self, trainer: Trainer, save_progress: Callable[[], None]) -> None:
        steps = trainer.steps_per_epoch
        if self._context.is_main:
            self._remove_partial_outputs()
            save_progress()
        with tqdm(
            total=trainer.epochs * steps,
            initial=len(trainer.history) * steps,
            unit="batch",
            smoothing=0,
            leave=False,
            disable=None if self._context.is_main else True,
        ) as bar:
            start, first = time.monotonic(), len(trainer.history)
            step_ends: list[float] = []

            def after_step() -> None:
                bar.update()
                if len(step_ends) < _STEPS_TO_TIME:
                    step_ends.append(time.monotonic())
                    if len(step_ends) == _STEPS_TO_TIME:  # the first step is slow, so it is left out
                        seconds = (
                            (step_ends[-1] - step_ends[0]) / (_STEPS_TO_TIME - 1) * (trainer.epochs - first) * steps
                        )
                        log.info("Training should take about %s, before the export", tqdm.format_interval(seconds))

            for number in range(first + 1, trainer.epochs + 1):
                epoch = trainer.train_epoch(after_step)
                if self._context.is_main and number < trainer.epochs and (now := time.monotonic()) >= self._next_save:
                    save_progress()
                    replace_files(self._folder, history_files(trainer.history))
                    self._next_save = now + (time.monotonic() - now) / _MAX_SAVING_TIME_FRACTION
                left = (time.monotonic() - start) / (number - first) * (trainer.epochs - number)
                log.info(
                    "Epoch %d of %d: loss %.3f, held-out top-1 %.1f%%, %s left",
                    *(number, trainer.epochs, epoch.training_loss, 100 * epoch.held_out_top1),
                    tqdm.format_interval(left),
                )

    def _remove_partial_outputs(self) -> None:
        for name in (CHECKPOINT_FILE, ONNX_FILE, FINGERPRINTS_FILE):
            (self._folder / name).unlink(missing_ok=True)
        for staging in self._folder.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(staging)


def _changed_data(sources: Sequence[Path]) -> UnusableData:
    names = ", ".join(map(str, sources))
    return UnusableData(f"the training images in {names}, or in --other, are not the ones that this run started with")


def _provenance(config: RunConfig, trainer: Trainer, data: TrainingData) -> dict[str, JsonValue]:
    return {
        "source": "alexserve train",
        "init": config.init,
        "epochs": len(trainer.history),
        "seed": config.seed,
        "training_pictures": data.size,
        "held_out_pictures": len(data.held_out.labels),
        "data_digest": data.digest,
        "recipe": config.recipe.model_dump(mode="json", exclude_none=True),
    }
