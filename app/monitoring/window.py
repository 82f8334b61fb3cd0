"""A model's latest predictions, and their summary for `/v1/monitor`."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from statistics import fmean
from typing import Final, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from alexserve.app.monitoring.drift import drift_scores
from alexserve.app.schemas import Version

WINDOW_IMAGES: Final = 1000
_NOVELTY_BINS: Final = 20
_HISTORY_STEP: Final = 10


class ModelId(NamedTuple):
    model: str
    version: str


class Observation(NamedTuple):
    time: float
    label: str
    confidence: float
    novelty: float
    """This and the next two mean nothing for a model that is not calibrated."""
    unfamiliar: bool
    set_size: int


class WindowSummary(BaseModel):
    """What needs calibration is null or empty for a model that has none."""

    model_config = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)

    model: str
    version: Version
    images: int
    """How many of this version's latest images the rest is about."""
    since: datetime | None = None
    """When the oldest of them was answered."""
    labels: dict[str, int] = {}
    """How often each label came first, the commonest first."""
    confidence: float | None = None
    """The top label's mean probability."""
    unfamiliar: float | None = None
    """The share of the images that were unfamiliar."""
    set_size: float | None = None
    """The mean size of the prediction sets."""
    novelty_histogram: list[int] = []
    """Counts in equal bins from 0 to 1. They are level on images like the held-out ones."""
    drift: bool = False
    """Whether the latest images are less familiar than the held-out ones, by more than chance explains."""
    drift_score: float | None = None
    """About 0 on images like the held-out ones. Above 1 is drift."""
    drift_history: list[float] = []
    """The score after every tenth image, ending with the latest."""


class Window(NamedTuple):
    observations: list[Observation]
    """The oldest first."""
    held_out_images: int
    """0 for a model that is not calibrated."""

    @classmethod
    def merged(cls, windows: Sequence[Self]) -> Self:
        observations = sorted(each for window in windows for each in window.observations)
        return cls(observations[-WINDOW_IMAGES:], windows[0].held_out_images)

    def summary(self, of: ModelId) -> WindowSummary:
        summary = WindowSummary(model=of.model, version=of.version, images=len(self.observations))
        if not self.observations:
            return summary
        times, labels, confidences, novelties, unfamiliar, set_sizes = zip(*self.observations, strict=True)
        summary.since = datetime.fromtimestamp(times[0], UTC)
        summary.labels, summary.confidence = dict(Counter(labels).most_common()), fmean(confidences)
        if self.held_out_images:
            summary.unfamiliar, summary.set_size = fmean(unfamiliar), fmean(set_sizes)
            summary.novelty_histogram = np.histogram(novelties, _NOVELTY_BINS, (0, 1))[0].tolist()
            summary.drift_history = drift_scores(novelties, self.held_out_images)[::-_HISTORY_STEP][::-1].tolist()
            summary.drift_score = summary.drift_history[-1]
            summary.drift = summary.drift_score > 1
        return summary
