"""The choices and defaults that the command line, the server and the Python API share."""

import os
from typing import Annotated, Final, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from alexserve.errors import InvalidRequest, first_fault

Preset = Literal["compact", "paper", "torchvision"]
Device = Literal["cuda", "cpu"]
DeviceChoice = Literal["auto", "cuda", "cpu"]
PrecisionChoice = Literal["auto", "fp32"]
Precision = Literal["fp32", "fp16", "int8"]
CropCount = Literal[10, 1]
Interpolation = Literal["bilinear", "bicubic", "lanczos"]
ChannelOrder = Literal["rgb", "bgr"]
RGB = tuple[float, float, float]
StrPath = str | os.PathLike[str]

MAX_MEGAPIXELS: Final = 210.0

# In a URL, every value is text.
Crops = Annotated[
    CropCount,
    BeforeValidator(lambda value: int(value) if value in ("10", "1") else value),
    Field(description="10 averages the ten crops' probabilities. 1 uses the centre crop."),
]
TopK = Annotated[int, Field(ge=1, description="How many labels to give. A value above the class count gives them all.")]
_EMPTY_IS_NONE: Final = BeforeValidator(lambda value: None if value == "" else value)


def normalisation(mean: RGB | None, std: RGB | None) -> dict[str, RGB]:
    """Check `--mean` and `--std`, and return those that were given, by name."""
    given = {name: tuple(map(float, values)) for name, values in [("mean", mean), ("std", std)] if values is not None}
    for name, values in given.items():
        if len(values) != 3 or not all(0 <= value <= 1 for value in values) or (name == "std" and 0 in values):
            raise InvalidRequest(
                f"--{name} takes three numbers from 0 to 1, and no deviation can be 0. "
                "If yours are for pixels from 0 to 255, divide them by 255"
            )
    return {name: (red, green, blue) for name, (red, green, blue) in given.items()}


class Arguments(BaseModel):
    @classmethod
    def checked(cls, **options: object) -> Self:
        try:
            return cls.model_validate(options, extra="forbid")
        except ValidationError as error:
            raise InvalidRequest(first_fault(error)) from None


class CropOptions(Arguments):
    """This class and its subclasses define the defaults and the validation of all request options."""

    crops: Crops = 10


class LabelOptions(CropOptions):
    top_k: TopK = 5


class PredictOptions(LabelOptions):
    coverage: float = Field(default=0.9, gt=0, lt=1, description="How often `prediction_set` must hold the true label.")


class UncertaintyOptions(PredictOptions):
    crops: Crops = 1
    samples: int = Field(default=32, ge=2, description="How many dropout samples to draw.")
    seed: Annotated[int | None, _EMPTY_IS_NONE] = Field(default=None, ge=0, lt=2**64, description="Seed for dropout.")


class ExplainOptions(PredictOptions):
    crops: Crops = Field(default=1, description="Ignored: a heat map always uses the centre crop.")
    label: str | None = Field(default=None, description="The label to explain. By default, the likeliest.")


class EmbedOptions(CropOptions):
    crops: Crops = Field(default=1, description="10 averages the ten crops' features. 1 uses the centre crop.")


DEFAULTS: Final = PredictOptions()
