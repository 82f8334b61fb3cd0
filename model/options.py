"""The choices and defaults that the command line, the server and the Python API share. Quick to import."""

from typing import Final, Literal

Preset = Literal["compact", "paper", "torchvision"]
DeviceChoice = Literal["auto", "cuda", "cpu"]
PrecisionChoice = Literal["auto", "fp32"]
CropCount = Literal[10, 1]

TOP_K: Final = 5
MAX_MEGAPIXELS: Final = 210.0
