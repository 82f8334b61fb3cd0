"""How to train, as plain data: a built-in recipe, optionally overridden by a user's TOML file."""

import math
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any, Final, Literal, Self

from pydantic import ConfigDict, Field, PositiveInt, ValidationError, model_validator

from alexserve.errors import InvalidRequest, first_fault
from alexserve.model.architecture import Activation, Architecture
from alexserve.storage import Record

FINE_TUNING: Final = "fine-tuning"
_MAX_EPOCH_FACTOR: Final = 8


class _Table(Record):
    model_config = ConfigDict(extra="forbid")


class Network(_Table):
    """Overrides for the architecture. None keeps the architecture's value."""

    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt, PositiveInt] | None = None
    hidden_width: PositiveInt | None = None
    activation: Activation | None = None
    normalisation: Literal["local-response", "batch", "none"] | None = None
    overlapping_pooling: bool | None = None
    dropout: float | None = Field(default=None, ge=0, lt=1)

    def applied_to(self, architecture: Architecture) -> Architecture:
        fields = architecture.model_dump() | self.model_dump(
            include={"hidden_width", "activation", "dropout"}, exclude_none=True
        )
        if self.overlapping_pooling is not None:
            fields["pool_size"] = 3 if self.overlapping_pooling else 2
        if self.normalisation:
            fields["batch_norm"] = self.normalisation == "batch"
            for position, stage in enumerate(fields["stages"]):
                stage["lrn"] = self.normalisation == "local-response" and position < 2
        if self.widths:
            if any(stage.groups > 1 for stage in architecture.stages) and any(width % 2 for width in self.widths):
                raise InvalidRequest(f"{architecture.preset} splits its layers in two groups, so widths must be even")
            for stage, width in zip(fields["stages"], self.widths, strict=True):
                stage["width"] = width
        return Architecture(**fields)


class Initialization(_Table):
    weights: Literal["paper", "he", "pytorch"] = "pytorch"
    pixels: Literal["subtract-mean", "standardise"] = "standardise"
    tie_positions: bool = False
    fit_last_layer: bool = False


class Optimisation(_Table):
    method: Literal["sgd", "adamw", "muon"]
    rate: float = Field(gt=0)
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: float = Field(ge=0)
    batch_size: PositiveInt
    epochs: PositiveInt
    fewest_steps: int = Field(0, ge=0)
    schedule: Literal["plateau", "one-cycle"]
    largest_gradient: float = Field(0, ge=0)
    patience: PositiveInt = 10
    label_smoothing: float = Field(0, ge=0, lt=1)
    frozen_convolutions: int = Field(0, ge=0, le=5)
    class_balance: float = Field(0, ge=0, le=1)

    def steps_per_epoch(self, images: int) -> int:
        return math.ceil(images / self.batch_size)

    def epochs_for(self, images: int) -> int:
        """A small dataset gets extra epochs, to bring it closer to `fewest_steps`."""
        needed = math.ceil(self.fewest_steps / self.steps_per_epoch(images))
        return max(self.epochs, min(needed, _MAX_EPOCH_FACTOR * self.epochs))


class Augmentation(_Table):
    crops: Literal["centre", "shifted", "resized"]
    smallest_area: float = Field(0.3, gt=0, le=1)
    mirrors: bool
    pca_colour: float = Field(0, ge=0)
    lighting: float = Field(0, ge=0, lt=1)
    cutmix: float = Field(0, ge=0, le=1)
    resizemix: float = Field(0, ge=0, le=1)

    @model_validator(mode="after")
    def _check_mix_fractions(self) -> Self:
        if self.cutmix + self.resizemix > 1:
            raise ValueError("cutmix and resizemix are shares of the batches, so together they must not exceed 1")
        return self


class Distillation(_Table):
    teacher: str
    weight: float = Field(16, gt=0)


class Recipe(_Table):
    network: Network = Network()
    start: Initialization = Initialization()
    optimisation: Optimisation
    augmentation: Augmentation
    distillation: Distillation | None = None

    @classmethod
    def built_in(cls, name: str) -> Self:
        """`name` is a preset's name, or FINE_TUNING."""
        return cls(**tomllib.loads((files(__package__) / f"recipes/{name}.toml").read_text(encoding="utf-8")))

    def changed(self, tables: dict[str, Any]) -> Self:
        """Return a copy with the keys in `tables` overridden."""
        merged = self.model_dump()
        for name, table in tables.items():
            if isinstance(table, dict):
                no_minimum = {"fewest_steps": 0} if "epochs" in table else {}  # an explicit epoch count is exact
                table = (merged.get(name) or {}) | no_minimum | table
            merged[name] = table
        return self.model_validate(merged)

    def overlaid(self, file: Path | None, epochs: int | None) -> Self:
        try:
            recipe = self.changed(tomllib.loads(file.read_text(encoding="utf-8-sig"))) if file else self
        except ValidationError as error:
            raise InvalidRequest(f"{file}: {first_fault(error)}") from None
        except ValueError as error:
            raise InvalidRequest(f"{file} is not TOML in UTF-8: {error}") from None
        return recipe.changed({"optimisation": {"epochs": epochs}}) if epochs else recipe
