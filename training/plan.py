"""From a user's choices to everything that decides how a run ends."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from alexserve.model.architecture import PRESETS, Architecture, Record
from alexserve.model.checkpoint import Checkpoint
from alexserve.model.errors import InvalidRequest
from alexserve.model.manifest import Preprocessing
from alexserve.model.options import Preset
from alexserve.training.recipe import FINE_TUNING, Recipe, Start


@dataclass(frozen=True)
class Choices:
    """None is an option that was not given."""

    arch: Preset | None = None
    init: str | None = None
    recipe: Path | None = None
    epochs: int | None = None
    seed: int | None = None


class Plan(Record):
    architecture: Architecture
    recipe: Recipe
    seed: int = 0
    init: str | None = None
    """Only the name, as a model folder may be published."""
    preprocessing: Preprocessing | None = None
    """None is measured on the training pictures."""

    @classmethod
    def of(cls, choices: Choices, origin: Checkpoint | None = None) -> Self:
        """`origin` is what `choices.init` names."""
        if origin is None:
            preset = choices.arch or "compact"
            return cls(architecture=PRESETS[preset], recipe=Recipe.built_in(preset))._with(choices)
        architecture = origin.network.architecture
        if choices.arch not in (None, architecture.preset):
            raise InvalidRequest(f"{choices.init} has the {architecture.preset} architecture: leave out --arch")
        recipe = Recipe.built_in(FINE_TUNING)
        plan = cls(architecture=architecture, recipe=recipe, preprocessing=origin.preprocessing)._with(choices)
        same_layers = plan.architecture.model_copy(update={"dropout": architecture.dropout}) == architecture
        if not same_layers or plan.recipe.start != Start(tie_positions=plan.recipe.start.tie_positions):
            raise InvalidRequest(
                "with --init, the weights settle [start] and [network], except tie_positions and dropout"
            )
        return plan

    def require_agreement(self, choices: Choices) -> None:
        if choices.arch not in (None, self.architecture.preset) or self._with(choices) != self:
            raise InvalidRequest("the run was started with other options: give the same ones, or only --resume")

    def _with(self, choices: Choices) -> Self:
        recipe = self.recipe.overlaid(choices.recipe, choices.epochs)
        return self.model_copy(
            update={
                "architecture": recipe.network.applied_to(self.architecture),
                "recipe": recipe,
                "seed": self.seed if choices.seed is None else choices.seed,
                "init": Path(choices.init).absolute().name if choices.init else self.init,
            }
        )
