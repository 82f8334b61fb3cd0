"""Comparing a picture with the held-out ones that the model was calibrated on."""

import math
from functools import lru_cache
from typing import Final

import numpy as np

from alexserve.engine.graph import Floats
from alexserve.model.calibration import Calibration, Fit
from alexserve.model.errors import InvalidRequest

UNFAMILIAR_ABOVE: Final = 0.95
_RISK: Final = 0.1  # that a lucky draw of held-out pictures leaves the coverage short
_NEIGHBOURS: Final = 5


class Trust:
    """For one precision and one crop count."""

    def __init__(self, calibration: Calibration, fit: Fit) -> None:
        self.fit = fit
        self._known = calibration.embeddings.astype(np.float32)

    def threshold(self, coverage: float) -> float:
        """The least probability of a label in a prediction set. This is split-conformal prediction."""
        count = len(self.fit.true_label_probabilities)
        if count < (needed := pictures_needed(coverage)):
            raise InvalidRequest(
                f"a coverage of {coverage} needs {needed} held-out pictures, and this model was calibrated on {count}"
            )
        return float(self.fit.true_label_probabilities[_misses_allowed(count, coverage)])

    def set_size(self, probabilities: Floats, coverage: float) -> int:
        """How many of the likeliest labels make the prediction set. Never none, which can only raise the coverage."""
        return max(1, int((probabilities >= self.threshold(coverage)).sum()))

    def novelty(self, peaks: Floats, logits: Floats) -> float:
        """The share of held-out pictures that look more familiar than this one."""
        score = strangeness(embedding(peaks), logits, self._known)
        return int(np.searchsorted(self.fit.strangeness, score)) / len(self.fit.strangeness)


def pictures_needed(coverage: float) -> int:
    return math.ceil(math.log(_RISK) / math.log(coverage))


@lru_cache(maxsize=64)
def _misses_allowed(count: int, coverage: float) -> int:
    """The most that sets may miss of the held-out pictures: sets that fell short would rarely miss so few.

    The usual rule is right on average, and so falls short for half of all models.
    """
    misses = np.arange(count)
    log_ways = np.append(0, np.log((count - misses) / (misses + 1)).cumsum()[:-1])
    binomial = np.exp(log_ways + misses * math.log1p(-coverage) + (count - misses) * math.log(coverage))
    return max(0, int(np.searchsorted(binomial.cumsum(), _RISK, side="right")) - 1)


def embedding(peaks: Floats) -> Floats:
    """What is in a picture, wherever it is: each channel's peak, averaged over the crops, at unit length."""
    mean = peaks.mean(axis=0)
    unit: Floats = mean / max(np.linalg.norm(mean), 1e-20)
    return unit


def strangeness(picture: Floats, logits: Floats, known: Floats) -> float:
    """High where the picture is far from its nearest known ones, and where no class stands out."""
    # Not `@`: that would wake a pool of BLAS threads beside the workers.
    similarity = np.partition(np.einsum("nc,c->n", known, picture), -_NEIGHBOURS)[-_NEIGHBOURS:].mean()
    evidence = logits.mean(axis=0)
    return float((1 - similarity) / max(evidence.max() - evidence.mean(), 1e-6))
