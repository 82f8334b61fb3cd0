"""Comparing an image with the held-out ones that the model was calibrated on."""

import math
from functools import lru_cache
from typing import Final

import numpy as np

from alexserve.engine.backends.interface import Floats
from alexserve.errors import InvalidRequest
from alexserve.manifest import EXTRA_PROBE_INPUTS, Calibration, Fit

UNFAMILIAR_ABOVE: Final = 0.95
_RISK: Final = 0.1  # that a lucky draw of held-out images leaves the coverage short
_NEIGHBOURS: Final = 5


class Calibrator:
    """For one precision and one crop count."""

    def __init__(self, calibration: Calibration, fit: Fit) -> None:
        self.fit = fit
        self._known = calibration.embeddings.astype(np.float32)
        self.thresholds = lru_cache(maxsize=16)(self._thresholds)

    def _thresholds(self, coverage: float, class_count: int) -> Floats:
        """The least probability that puts each label in a prediction set. This is split-conformal prediction.

        A class with enough held-out images gets a lower threshold if it needs one to reach the coverage by itself.
        """
        probabilities, classes = self.fit.true_label_probabilities, self.fit.true_classes
        if len(probabilities) < (needed := images_needed(coverage)):
            raise InvalidRequest(
                f"a coverage of {coverage} needs {needed} held-out images, "
                f"and this model was calibrated on {len(probabilities)}"
            )
        thresholds = np.full(class_count, probabilities[_misses_allowed(len(probabilities), coverage)], np.float32)
        if classes is not None:
            for index in np.flatnonzero(np.bincount(classes) >= needed):
                own = probabilities[classes == index]
                thresholds[index] = min(thresholds[index], own[_misses_allowed(len(own), coverage)])
        return thresholds

    def prediction_set(self, probabilities: Floats, coverage: float) -> list[int]:
        """The likeliest first. The top class is always in it, which can only raise the coverage."""
        included = probabilities >= self.thresholds(coverage, len(probabilities))
        included[probabilities.argmax()] = True
        members = np.flatnonzero(included)
        classes: list[int] = members[np.argsort(-probabilities[members], kind="stable")].tolist()
        return classes

    def novelty(self, pooled_features: Floats, logits: Floats) -> float:
        """The share of held-out images that look more familiar than this one."""
        score = ood_score(novelty_features(pooled_features, logits, self._known), self.fit.probe)
        return int(np.searchsorted(self.fit.strangeness, score)) / len(self.fit.strangeness)


def images_needed(coverage: float) -> int:
    return math.ceil(math.log(_RISK) / math.log(coverage))


def _misses_allowed(count: int, coverage: float) -> int:
    """The most that sets may miss of the held-out images: sets that fell short would rarely miss so few.

    The usual rule is right on average, and so falls short for half of all models.
    """
    misses = np.arange(count)
    log_ways = np.append(0, np.log((count - misses) / (misses + 1)).cumsum()[:-1])
    binomial = np.exp(log_ways + misses * math.log1p(-coverage) + (count - misses) * math.log(coverage))
    return max(0, int(np.searchsorted(binomial.cumsum(), _RISK, side="right")) - 1)


def embedding(pooled_features: Floats) -> Floats:
    """What is in an image, wherever it is: each channel's peak, averaged over the crops, at unit length."""
    mean = pooled_features.mean(axis=0)
    unit: Floats = mean / max(np.linalg.norm(mean), 1e-20)
    return unit


def novelty_features(pooled_features: Floats, logits: Floats, known: Floats) -> Floats:
    """Each channel's strength, the distance to the nearest known embeddings, the top logit's lead, and a 1."""
    # Not `@`: that would wake a pool of BLAS threads beside the workers.
    similarity = np.partition(np.einsum("nc,c->n", known, embedding(pooled_features)), -_NEIGHBOURS)[
        -_NEIGHBOURS:
    ].mean()
    evidence, mean = logits.mean(axis=0), pooled_features.mean(axis=0)
    # Unlike the embedding, these keep their scale, which gives a blank frame away. The root evens them out.
    strengths = np.sign(mean) * np.sqrt(np.abs(mean))
    return np.append(strengths, np.array([1 - similarity, evidence.max() - evidence.mean(), 1], np.float32))


def ood_score(features: Floats, probe: Floats | None) -> float:
    """Without a probe, it is high where an image is far from the known ones and no class stands out."""
    if probe is not None:
        return float((features * probe).sum())
    distance, lead, _ = features[-EXTRA_PROBE_INPUTS:]
    return float(distance / max(lead, 1e-6))
