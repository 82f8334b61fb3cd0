"""From logits to probabilities, and measures of doubt."""

from typing import NamedTuple

import numpy as np

from alexserve.engine.graph import Floats


def mean_of_crops(logits: Floats, temperature: float = 1) -> Floats:
    """[..., crops, classes] -> the mean of the crops' softmax, [..., classes]."""
    powers = np.exp((logits - logits.max(axis=-1, keepdims=True)) / temperature)
    probabilities: Floats = (powers / powers.sum(axis=-1, keepdims=True)).mean(axis=-2)
    return probabilities


def likeliest_first(probabilities: Floats, count: int) -> list[int]:
    """Of equals, the lower index comes first. Only the contenders are sorted."""
    place = max(0, len(probabilities) - count)
    contenders = np.flatnonzero(probabilities >= np.partition(probabilities, place)[place])
    classes: list[int] = contenders[np.argsort(-probabilities[contenders], kind="stable")[:count]].tolist()
    return classes


class Doubt(NamedTuple):
    entropy: float
    mutual_information: float
    variation_ratio: float


def doubt_in(samples: Floats) -> Doubt:
    """Of probabilities [samples, classes], in nats."""
    entropy = float(_entropy(samples.mean(axis=0)))
    votes = np.bincount(samples.argmax(axis=1))
    return Doubt(entropy, max(0, entropy - float(_entropy(samples).mean())), float(1 - votes.max() / len(samples)))


def _entropy(probabilities: Floats) -> Floats:
    entropy: Floats = np.abs((probabilities * np.log(np.maximum(probabilities, 1e-30))).sum(axis=-1))
    return entropy
