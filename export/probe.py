"""A logistic regression that tells images outside the classes from the held-out ones."""

from typing import Final

import numpy as np

from alexserve.engine.backends.interface import Floats

_FOLDS: Final = 10
_PENALTY: Final = 0.03
_NEWTON_STEPS: Final = 12


def fit_probe(familiar: Floats, classes: np.ndarray, others: Floats) -> tuple[Floats, Floats]:
    """Return the weights, and a cross-validated score for each familiar row.

    A fit scores its own rows too low, so a threshold taken from them would flag too many new images.
    """
    folds = np.empty(len(classes), int)
    for index in np.unique(classes):
        # Neighbouring files are often shots of the same subject, so each fold takes a contiguous run of each class.
        rows = np.flatnonzero(classes == index)
        folds[rows] = (np.arange(len(rows)) * _FOLDS // len(rows) + index) % _FOLDS
    weights = np.array([_logistic_regression(familiar[folds != fold], others) for fold in range(_FOLDS)], np.float32)
    return weights.mean(axis=0), (familiar * weights[folds]).sum(axis=1)


def _logistic_regression(negatives: Floats, positives: Floats) -> np.ndarray:
    """Balanced class weights, and an L2 penalty on standardised features. The last feature is a constant 1."""
    sizes = [len(negatives), len(positives)]
    features = np.concatenate([negatives, positives], dtype=np.float64)
    targets, sample_weights = np.repeat([0, 1], sizes), np.repeat(0.5 / np.array(sizes), sizes)
    scales = np.sqrt(_PENALTY * features.var(axis=0) + 1e-7)  # the floor is for channels that never fire
    # The solution lies in the span of the rows. A wide network has fewer of those than channels, so solve there.
    basis = np.linalg.qr((features / scales).T).Q
    features, penalty = features / scales @ basis, np.eye(basis.shape[1])
    weights = np.zeros(features.shape[1])
    for _ in range(_NEWTON_STEPS):
        predicted = (1 + np.tanh(features @ weights / 2)) / 2
        gradient = features.T @ (sample_weights * (predicted - targets)) + penalty @ weights
        hessian = (features.T * (sample_weights * predicted * (1 - predicted))) @ features + penalty
        weights -= np.linalg.solve(hessian, gradient)
    solution: np.ndarray = basis @ weights / scales
    return solution
