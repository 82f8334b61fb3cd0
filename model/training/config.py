"""A run's configuration: everything, apart from the images, that determines its result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from alexserve.errors import InvalidRequest
from alexserve.images.preprocessing import Preprocessing
from alexserve.model.architecture import PRESETS, Architecture
from alexserve.model.checkpoint import Checkpoint
from alexserve.model.training.recipe import FINE_TUNING, Initialization, Recipe
from alexserve.options import RGB, Preset, normalisation
from alexserve.storage import Record


@dataclass(frozen=True)
class TrainingOptions:
    """The user's options. None means that an option was not given."""

    arch: Preset | None = None
    init: str | None = None
    recipe: Path | None = None
    epochs: int | None = None
    seed: int | None = None
    mean: RGB | None = None
    std: RGB | None = None


class RunConfig(Record):
    architecture: Architecture
    recipe: Recipe
    seed: int = 0
    init: str | None = None
    """The name of `--init`, without its path, since a model folder may be published."""
    preprocessing: Preprocessing | None = None
    """None means to compute it from the training images."""

    @classmethod
    def of(cls, options: TrainingOptions, origin: Checkpoint | None = None) -> Self:
        """`origin` is the checkpoint loaded from `options.init`."""
        if origin is None:
            if options.mean or options.std:
                raise InvalidRequest("--mean and --std are for --init: a new network measures them on its images")
            preset = options.arch or "compact"
            return cls(architecture=PRESETS[preset], recipe=Recipe.built_in(preset))._updated(options)
        architecture = origin.architecture
        if options.arch not in (None, architecture.preset):
            raise InvalidRequest(f"{options.init} has the {architecture.preset} architecture: leave out --arch")
        recipe = Recipe.built_in(FINE_TUNING)
        config = cls(architecture=architecture, recipe=recipe, preprocessing=origin.preprocessing)._updated(options)
        same_layers = config.architecture.model_copy(update={"dropout": architecture.dropout}) == architecture
        start, default = config.recipe.start, Initialization()
        if not same_layers or (start.weights, start.pixels) != (default.weights, default.pixels):
            raise InvalidRequest("with --init, the weights settle `weights`, `pixels` and [network], except dropout")
        return config

    def require_agreement(self, options: TrainingOptions) -> None:
        if options.arch not in (None, self.architecture.preset) or self._updated(options) != self:
            raise InvalidRequest("the run was started with other options: give the same ones, or only --resume")

    def _updated(self, options: TrainingOptions) -> Self:
        recipe = self.recipe.overlaid(options.recipe, options.epochs)
        scaling = normalisation(options.mean, options.std)
        return self.model_copy(
            update={
                "preprocessing": self.preprocessing and self.preprocessing.model_copy(update=scaling),
                "architecture": recipe.network.applied_to(self.architecture),
                "recipe": recipe,
                "seed": self.seed if options.seed is None else options.seed,
                "init": Path(options.init).absolute().name if options.init else self.init,
            }
        )
