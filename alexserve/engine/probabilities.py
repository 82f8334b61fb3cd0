"""From logits to probabilities, measures of uncertainty and heat maps."""

import math
from typing import NamedTuple

import numpy as np

from alexserve.engine.backends.interface import Floats


def mean_of_crops(logits: Floats, temperature: float = 1) -> Floats:
    """[..., crops, classes] -> the mean of the crops' softmax, [..., classes]."""
    powers = np.exp((logits - logits.max(axis=-1, keepdims=True)) / temperature)
    probabilities: Floats = (powers / powers.sum(axis=-1, keepdims=True)).mean(axis=-2)
    return probabilities


def top_k_indices(probabilities: Floats, count: int) -> list[int]:
    """Of equals, the lower index comes first. Only the contenders are sorted."""
    place = max(0, len(probabilities) - count)
    contenders = np.flatnonzero(probabilities >= np.partition(probabilities, place)[place])
    classes: list[int] = contenders[np.argsort(-probabilities[contenders], kind="stable")[:count]].tolist()
    return classes


class UncertaintyMetrics(NamedTuple):
    entropy: float
    mutual_information: float
    variation_ratio: float


def uncertainty_metrics(samples: Floats) -> UncertaintyMetrics:
    """Of probabilities [samples, classes], in nats."""
    entropy = float(_entropy(samples.mean(axis=0)))
    votes = np.bincount(samples.argmax(axis=1))
    return UncertaintyMetrics(
        entropy, max(0, entropy - float(_entropy(samples).mean())), float(1 - votes.max() / len(samples))
    )


def _entropy(probabilities: Floats) -> Floats:
    entropy: Floats = np.abs((probabilities * np.log(np.maximum(probabilities, 1e-30))).sum(axis=-1))
    return entropy


def heatmap(logits: Floats, label: int) -> list[list[float]]:
    """How far each cell alone raises the label's log odds, scaled so that the largest rise is 1.

    `logits` is [1 + cells, classes]: with no cell, and then with each one. Blanking one cell at a time instead points
    at a small object less often, because its neighbours make up for it.
    """
    log_odds = logits[:, label] - np.logaddexp.reduce(np.delete(logits, label, axis=1), axis=1)
    rise = np.maximum(log_odds[1:] - log_odds[0], 0).astype(float)
    rows: list[list[float]] = (rise / (rise.max() or 1)).round(4).reshape(math.isqrt(len(rise)), -1).tolist()
    return rows
