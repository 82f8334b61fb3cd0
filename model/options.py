"""The choices and defaults that the command line, the server and the Python API share. Quick to import."""

from typing import Final, Literal

Preset = Literal["compact", "paper", "torchvision"]
DeviceChoice = Literal["auto", "cuda", "cpu"]
PrecisionChoice = Literal["auto", "fp32"]
Precision = Literal["fp32", "fp16", "int8"]
CropCount = Literal[10, 1]

TOP_K: Final = 5
COVERAGE: Final = 0.9
SAMPLES: Final = 32
MAX_MEGAPIXELS: Final = 210.0
