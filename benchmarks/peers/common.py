"""The peers' preprocessing and postprocessing, written as their users would: with Pillow and numpy."""

import json
import os
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Reply = dict[str, list[dict[str, str | float]]]
TOP_K: Final = 5


class Setup(NamedTuple):
    folder: str
    onnx_file: str
    crops: int
    passes: int
    """Repeated forward passes stand in for dropout samples. The peers do not pay for drawing masks."""
    batch: int
    workers: int
    """How many processes run the network."""
    threads: int
    """Threads per worker process."""
    decoders: int = 0
    """How many processes decode, where that is a stage of its own."""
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
        self.side, self.crop = sizes["resize"], sizes["crop"]
        margin, self._centre = self.side - self.crop, round((self.side - self.crop) / 2)
        self.places = [(self._centre, self._centre), (0, 0), (margin, 0), (0, margin), (margin, margin)][: setup.crops]
        """The left and top of each crop in the square."""

    def square(self, file: bytes) -> Image.Image:
        """The middle of the resized image, which holds every crop."""
        image, side = Image.open(BytesIO(file)).convert("RGB"), self.side
        width, height = (side if self._sizes["squash"] else side * each // min(image.size) for each in image.size)
        image = image.resize((width, height), Image.Resampling[self._sizes["interpolation"].upper()])
        left, top = (round((each - self.crop) / 2) - self._centre for each in image.size)
        return image.crop((left, top, left + side, top + side))

    def crops(self, file: bytes) -> NDArray[np.uint8]:
        """[passes * crops, side, side, 3]"""
        square = self.square(file)
        views = [square.crop((x, y, x + self.crop, y + self.crop)) for x, y in self.places]
        if self._setup.crops == 10:
            views += [view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for view in views]
        return np.tile(np.array(views), (self._setup.passes, 1, 1, 1))

    def replies(self, logits: np.ndarray) -> list[Reply]:
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        rows = powers / powers.sum(axis=1, keepdims=True)
        rows = rows.reshape(-1, self._setup.passes * self._setup.crops, len(self._labels)).mean(axis=1)
        best = np.argsort(-rows)[:, :TOP_K]
        return list(map(self.reply, best.tolist(), np.take_along_axis(rows, best, 1).tolist()))

    def reply(self, classes: Sequence[int], probabilities: Sequence[float]) -> Reply:
        pairs = zip(classes, probabilities, strict=True)
        return {"predictions": [{"label": self._labels[index], "probability": each} for index, each in pairs]}
