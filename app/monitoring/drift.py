"""A test, which needs no labels, of whether recent images are less familiar than the held-out ones.

Novelty is an image's rank among the held-out images, so it is uniform on images like them. The test compares the mean
of a high power of the recent novelties with that of a uniform distribution.
"""

from typing import Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

DRIFT_IMAGES: Final = 200
"""How many of the latest images are tested."""
_MIN_IMAGES: Final = 20
_POWER: Final = 8  # other images gather near 1, so little else should count
# The margin, in standard errors of the two samples. The recent images get a wide one, as they are tested again after
# every request. The held-out images were drawn only once, but their error never averages out.
_RECENT_MARGIN: Final = 4
_HELD_OUT_MARGIN: Final = 1.75


def drift_scores(novelties: ArrayLike, held_out_images: int) -> NDArray[np.float64]:
    """The score after each image in turn. It is about 0 on images like the held-out ones. Above 1 is drift."""
    totals = np.append(0, np.cumsum(np.power(novelties, _POWER)))
    ends = np.arange(1, len(totals))
    counts = np.minimum(ends, DRIFT_IMAGES)
    means = np.clip((totals[ends] - totals[ends - counts]) / counts, 0, 1)

    uniform = np.linspace(0, 1, held_out_images + 1) ** _POWER
    expected = uniform.mean()
    margins = uniform.std() * (_RECENT_MARGIN / np.sqrt(counts) + _HELD_OUT_MARGIN / np.sqrt(held_out_images + 2))
    # The mean of few images is skewed. The arcsine transform evens that out, and its slope restores the scale.
    excess = (np.arcsin(np.sqrt(means)) - np.arcsin(np.sqrt(expected))) * 2 * np.sqrt(expected * (1 - expected))
    return np.where(counts >= _MIN_IMAGES, excess / margins, 0)
