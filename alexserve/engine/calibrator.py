"""Prediction sets and novelty scores, from a model's calibration on held-out images."""

import math
from functools import lru_cache
from typing import Final

import numpy as np

from alexserve.engine.backends.interface import Floats
from alexserve.engine.probabilities import ranked
from alexserve.errors import InvalidRequest
from alexserve.manifest import EXTRA_PROBE_INPUTS, Calibration, Fit

UNFAMILIAR_ABOVE: Final = 0.95
_RISK: Final = 0.1  # the accepted chance that an easy held-out set leaves the true coverage below its target
_NEIGHBOURS: Final = 5


class Calibrator:
    """Applies the calibration for one precision and one crop count."""

    def __init__(self, calibration: Calibration, fit: Fit) -> None:
        self.fit = fit
        self._known = calibration.embeddings.astype(np.float32)
        self.thresholds = lru_cache(maxsize=16)(self._thresholds)

    def _thresholds(self, coverage: float, class_count: int) -> Floats:
        """The minimum probability for each label to enter a prediction set, by split-conformal prediction.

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
                in_class = probabilities[classes == index]
                thresholds[index] = min(thresholds[index], in_class[_misses_allowed(len(in_class), coverage)])
        return thresholds

    def prediction_set(self, probabilities: Floats, coverage: float) -> list[int]:
        """Class indices, most likely first. The top class is always included, which can only raise the coverage."""
        included = probabilities >= self.thresholds(coverage, len(probabilities))
        included[probabilities.argmax()] = True
        return ranked(probabilities, included)

    def novelty(self, pooled_features: Floats, logits: Floats) -> float:
        """The fraction of held-out images that look more familiar than this one."""
        score = ood_score(novelty_features(pooled_features, logits, self._known), self.fit.probe)
        return int(self.fit.strangeness.searchsorted(score)) / len(self.fit.strangeness)


def images_needed(coverage: float) -> int:
    return math.ceil(math.log(_RISK) / math.log(coverage))


def _misses_allowed(count: int, coverage: float) -> int:
    """How many held-out images the sets may miss, by a binomial bound that fails with probability `_RISK`.

    The usual conformal quantile only reaches the coverage on average, so it falls short for half of all models.
    """
    misses = np.arange(count)
    log_ways = np.append(0, np.log((count - misses) / (misses + 1)).cumsum()[:-1])
    binomial = np.exp(log_ways + misses * math.log1p(-coverage) + (count - misses) * math.log(coverage))
    return max(0, int(np.searchsorted(binomial.cumsum(), _RISK, side="right")) - 1)


def embedding(pooled_features: Floats) -> Floats:
    """The max-pooled features, averaged over the crops and L2-normalised."""
    return _unit_length(_mean(pooled_features))


def novelty_features(pooled_features: Floats, logits: Floats, known: Floats) -> Floats:
    """The probe's inputs: channel activations, k-NN distance to `known`, top logit minus the mean, and a constant 1."""
    mean_logits, mean = _mean(logits), _mean(pooled_features)
    # Not `@`: BLAS would start a thread pool that competes with the engine's threads.
    similarities = np.einsum("nc,c->n", known, _unit_length(mean))
    similarities.partition(-_NEIGHBOURS)
    distance, margin = 1 - _mean(similarities[-_NEIGHBOURS:]), mean_logits.max() - _mean(mean_logits)
    # These are not normalised, as their scale reveals a blank image. The square root compresses their range.
    activations = np.copysign(np.sqrt(np.abs(mean)), mean)
    return np.concatenate([activations, np.array([distance, margin, 1], np.float32)])


def ood_score(features: Floats, probe: Floats | None) -> float:
    """The out-of-distribution score: the probe's logit, or without a probe, k-NN distance over the logit margin."""
    if probe is not None:
        return float((features * probe).sum())
    distance, margin, _ = features[-EXTRA_PROBE_INPUTS:]
    return float(distance / max(margin, 1e-6))


def _mean(values: Floats) -> Floats:
    """The mean over the first axis. On arrays this small, `ndarray.mean` spends most of its time on its arguments."""
    mean: Floats = values[0] if len(values) == 1 else np.add.reduce(values) / len(values)
    return mean


def _unit_length(vector: Floats) -> Floats:
    unit: Floats = vector / max(np.sqrt(vector.dot(vector)), 1e-20)
    return unit
