"""A logistic regression that tells images outside the classes from the held-out ones."""

from typing import Final

import numpy as np

from alexserve.engine.backends.interface import Floats

_FOLDS: Final = 10
_PENALTY: Final = 0.03
_NEWTON_STEPS: Final = 12


def fit_probe(familiar: Floats, classes: np.ndarray, others: Floats) -> tuple[Floats, Floats]:
    """The weights, and a score for each familiar row from a fit that did not see it.

    A fit scores its own rows too low, so a threshold taken from them would flag too many new images.
    """
    folds = np.empty(len(classes), int)
    for index in np.unique(classes):
        # Files with neighbouring names are often shots of the same thing, so a fold is a run of each class.
        rows = np.flatnonzero(classes == index)
        folds[rows] = (np.arange(len(rows)) * _FOLDS // len(rows) + index) % _FOLDS
    weights = np.array([_logistic_regression(familiar[folds != fold], others) for fold in range(_FOLDS)], np.float32)
    return weights.mean(axis=0), (familiar * weights[folds]).sum(axis=1)


def _logistic_regression(negatives: Floats, positives: Floats) -> np.ndarray:
    """Both sides count alike, and the penalty is on standardised features. The last feature is a constant 1."""
    sizes = [len(negatives), len(positives)]
    features = np.concatenate([negatives, positives], dtype=np.float64)
    targets, shares = np.repeat([0, 1], sizes), np.repeat(0.5 / np.array(sizes), sizes)
    penalty = np.diag(_PENALTY * features.var(axis=0) + 1e-7)  # the floor is for channels that never fire
    weights = np.zeros(features.shape[1])
    for _ in range(_NEWTON_STEPS):
        predicted = (1 + np.tanh(features @ weights / 2)) / 2
        gradient = features.T @ (shares * (predicted - targets)) + penalty @ weights
        hessian = (features.T * (shares * predicted * (1 - predicted))) @ features + penalty
        weights -= np.linalg.solve(hessian, gradient)
    return weights
