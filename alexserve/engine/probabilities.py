"""From logits to probabilities, measures of uncertainty and heat maps."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from alexserve.engine.backends.interface import Floats


def mean_of_crops(logits: Floats, temperature: float = 1) -> Floats:
    """[..., crops, classes] -> the mean of the crops' softmax, [..., classes]."""
    exponentials = np.exp((logits - logits.max(axis=-1, keepdims=True)) / temperature)
    probabilities: Floats = (exponentials / exponentials.sum(axis=-1, keepdims=True)).sum(axis=-2) / logits.shape[-2]
    return probabilities


def top_k_indices(probabilities: Floats, count: int) -> list[int]:
    """The indices of the `count` highest probabilities, in descending order. Ties go to the lower index."""
    if count == 1:
        return [int(probabilities.argmax())]
    kth = max(0, len(probabilities) - count)
    return ranked(probabilities, probabilities >= np.partition(probabilities, kth)[kth])[:count]


def ranked(probabilities: Floats, included: NDArray[np.bool]) -> list[int]:
    """The indices where `included` is true, the likeliest first."""
    [members] = included.nonzero()
    classes: list[int] = members[(-probabilities[members]).argsort(kind="stable")].tolist()
    return classes


class UncertaintyMetrics(NamedTuple):
    entropy: float
    mutual_information: float
    variation_ratio: float


def uncertainty_metrics(samples: Floats) -> UncertaintyMetrics:
    """Compute the metrics of dropout samples' probabilities, [samples, classes]. Entropies are in nats."""
    entropy = float(_entropy(samples.mean(axis=0)))
    votes = np.bincount(samples.argmax(axis=1))
    mutual_information = max(0, entropy - float(_entropy(samples).mean()))
    return UncertaintyMetrics(entropy, mutual_information, float(1 - votes.max() / len(samples)))


def _entropy(probabilities: Floats) -> Floats:
    entropy: Floats = np.abs((probabilities * np.log(np.maximum(probabilities, 1e-30))).sum(axis=-1))
    return entropy


def heatmap(logits: Floats, label: int) -> list[list[float]]:
    """How far each cell alone raises the label's log odds, blurred, and scaled so that the largest value is 1.

    `logits` is [1 + cells, classes]: with no cells, then with each cell alone. The alternative, masking one cell at a
    time, finds small objects less often, because the neighbouring cells compensate.
    """
    log_odds = logits[:, label] - np.logaddexp.reduce(np.delete(logits, label, axis=1), axis=1)
    side = math.isqrt(len(log_odds) - 1)
    rise = np.maximum(log_odds[1:] - log_odds[0], 0).reshape(side, side)
    # A cell sees its neighbours' tiles too. Without the blur, a cell beside an object is often the hottest.
    blur = np.eye(side) + (np.eye(side, k=1) + np.eye(side, k=-1)) / 2
    heat = blur @ rise @ blur
    rows: list[list[float]] = (heat / (heat.max() or 1)).round(4).tolist()
    return rows
