"""Fitting a temperature, prediction sets and novelty to held-out images."""

import logging
import math
from collections.abc import Sequence
from typing import Final, get_args

import numpy as np

from alexserve.engine.backends.interface import Floats
from alexserve.engine.calibrator import embedding, images_needed, novelty_features, ood_score
from alexserve.engine.probabilities import mean_of_crops
from alexserve.export.held_out import OTHER_CLASS, DatasetOutputs
from alexserve.export.probe import fit_probe
from alexserve.manifest import Calibration, Fit
from alexserve.options import DEFAULTS, CropCount

log = logging.getLogger(__name__)

_MIN_IMAGES: Final = images_needed(DEFAULTS.coverage)
_FEW_IMAGES: Final = 200
_TEMPERATURES: Final = (0.05, 20.0)


def calibrate(served: Sequence[DatasetOutputs], classes: np.ndarray) -> Calibration | None:
    """`served` has the outputs at each precision that the model may run in. `classes` has each image's class."""
    labelled, others = classes >= 0, classes == OTHER_CLASS
    count = int(labelled.sum())
    if count < _MIN_IMAGES:
        log.warning("Not calibrated: that needs %d labelled held-out images, and there are %d", _MIN_IMAGES, count)
        return None
    if count < _FEW_IMAGES:
        log.warning("With only %d held-out images, prediction sets will be large and novelty coarse", count)
    known = np.array([embedding(each) for each in served[0].pooled_features[labelled]], np.float16)
    fits = [
        _fit(outputs, crops, classes, known.astype(np.float32)) for outputs in served for crops in get_args(CropCount)
    ]
    return Calibration(pictures=count, fits=tuple(fits), embeddings=known, other_images=int(others.sum()))


def _fit(outputs: DatasetOutputs, crops: CropCount, classes: np.ndarray, known: Floats) -> Fit:
    logits, pooled = outputs.logits[:, :crops], outputs.pooled_features[:, :crops]
    labelled, others = np.flatnonzero(classes >= 0), np.flatnonzero(classes == OTHER_CLASS)
    temperature = best_temperature(logits[labelled], classes[labelled])
    probabilities = mean_of_crops(logits[labelled], temperature)[np.arange(len(labelled)), classes[labelled]]

    features = np.array(  # an image must not be its own neighbour
        [novelty_features(pooled[row], logits[row], np.delete(known, n, axis=0)) for n, row in enumerate(labelled)]
    )
    if len(others):
        other_features = np.array([novelty_features(pooled[row], logits[row], known) for row in others])
        probe, scores = fit_probe(features, classes[labelled], other_features)
    else:
        probe, scores = None, np.array([ood_score(row, None) for row in features], np.float32)
    return Fit(
        precision=outputs.precision,
        crops=crops,
        temperature=temperature,
        true_label_probabilities=np.sort(probabilities),
        true_classes=classes[labelled][np.argsort(probabilities, kind="stable")].astype(np.int32),
        strangeness=np.sort(scores),
        probe=probe,
    )


def best_temperature(logits: Floats, classes: np.ndarray) -> float:
    """The temperature that minimises the log loss, for logits [images, crops, classes]."""
    # Smooth the targets by one pseudo-count. Otherwise a set with no mistakes drives the temperature to its minimum.
    smoothing = 1 / (len(classes) + 2)

    def loss(log_temperature: float) -> float:
        true_probability = mean_of_crops(logits, math.exp(log_temperature))[np.arange(len(classes)), classes].astype(
            float
        )
        true_probability = np.clip(true_probability, 1e-30, 1 - 1e-7)
        return float(-((1 - smoothing) * np.log(true_probability) + smoothing * np.log1p(-true_probability)).mean())

    low, high = map(math.log, _TEMPERATURES)
    for _ in range(4):  # each round zooms in fivefold
        grid = np.linspace(low, high, 11)
        best = int(np.argmin([loss(point) for point in grid]))
        low, high = grid[max(0, best - 1)], grid[min(10, best + 1)]
    return round(math.exp(grid[best]), 3)
