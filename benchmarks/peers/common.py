"""The peers' preprocessing and postprocessing, written as their users would: with Pillow and numpy."""

import json
import os
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Reply = dict[str, list[dict[str, str | float]]]


class Setup(NamedTuple):
    folder: str
    onnx_file: str
    crops: int
    passes: int
    """Repeated forward passes stand in for dropout samples. The peers do not pay for drawing masks."""
    batch: int
    workers: int
    threads: int
    """Threads per worker process."""
    port: int = 0
    runtime: str = ""

    @classmethod
    def given(cls) -> "Setup":
        return cls(*json.loads(os.environ["PEER_SETUP"]))


class Steps:
    def __init__(self, setup: Setup) -> None:
        manifest = json.loads(Path(setup.folder, "manifest.json").read_bytes())
        self._setup, self._labels = setup, manifest["labels"]
        self._sizes = sizes = {"interpolation": "bilinear", "squash": False} | manifest["preprocessing"]
        self.mean, self.std = (255 * np.array(sizes[key], np.float32) for key in ("mean", "std"))

    def crops(self, file: bytes) -> NDArray[np.uint8]:
        """[passes * crops, side, side, 3]"""
        resize, crop = self._sizes["resize"], self._sizes["crop"]
        image = Image.open(BytesIO(file)).convert("RGB")
        width, height = (resize if self._sizes["squash"] else resize * side // min(image.size) for side in image.size)
        image = image.resize((width, height), Image.Resampling[self._sizes["interpolation"].upper()])
        margin, centre = resize - crop, round((resize - crop) / 2)
        left, top = round((width - crop) / 2) - centre, round((height - crop) / 2) - centre
        places = [(centre, centre), (0, 0), (margin, 0), (0, margin), (margin, margin)][: self._setup.crops]
        views = [image.crop((left + x, top + y, left + x + crop, top + y + crop)) for x, y in places]
        if self._setup.crops == 10:
            views += [view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for view in views]
        return np.tile(np.array(views), (self._setup.passes, 1, 1, 1))

    def replies(self, logits: np.ndarray) -> list[Reply]:
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        rows = powers / powers.sum(axis=1, keepdims=True)
        return [
            {"predictions": [{"label": self._labels[i], "probability": float(row[i])} for i in np.argsort(-row)[:5]]}
            for row in rows.reshape(-1, self._setup.passes * self._setup.crops, len(self._labels)).mean(axis=1)
        ]
