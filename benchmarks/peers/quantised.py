"""An int8 model to hand to a peer, made the usual way: static, per channel, on the very photos that it will get."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from benchmarks.peers.common import Setup, Steps


class _Photos(CalibrationDataReader):
    def __init__(self, steps: Steps, photos: Sequence[Path]) -> None:
        self._steps, self._photos = steps, iter(photos)

    def get_next(self) -> dict[str, np.ndarray] | None:
        if not (photo := next(self._photos, None)):
            return None
        crops = (self._steps.crops(photo.read_bytes()) - self._steps.mean) / self._steps.std
        return {"crops": crops.transpose(0, 3, 1, 2)}


def quantise(folder: Path, photos: Sequence[Path], out: Path) -> None:
    steps = Steps(Setup(str(folder), "", crops=1, passes=1, batch=1, workers=1, threads=1))
    quantize_static(
        folder / "model.onnx",
        out,
        _Photos(steps, photos),
        per_channel=True,
        activation_type=QuantType.QUInt8,
        calibration_providers=["CPUExecutionProvider"],
        extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm"]},  # quantised logits would cost it accuracy
    )
