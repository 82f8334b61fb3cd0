"""Records each prediction, in the metrics and in its model's window."""

import threading
import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator
from itertools import accumulate
from typing import Final

from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily

from alexserve.app.monitoring.snapshots import metric
from alexserve.app.monitoring.window import WINDOW_IMAGES, ModelId, Observation, Window
from alexserve.engine.loading import LoadedModel
from alexserve.engine.results import Result

_OLD_VERSIONS_KEPT: Final = 5  # of each model, so that months of rollouts do not pile up series
_SCORES_PER_SECOND: Final = 10  # drift takes about a hundred images to notice


class _Histogram:
    """It takes a fraction of the time of prometheus_client's, as it has only one writer and so needs no locks."""

    def __init__(self, *bounds: float) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def as_metric(self, name: str, documentation: str, model: ModelId) -> Metric:
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        family = HistogramMetricFamily(name, documentation, labels=ModelId._fields)
        family.add_metric(model, list(zip(bounds, accumulate(self._counts), strict=True)), self._sum)
        return family


class VersionRecord:
    """The predictions of one version of one model. It holds no reference to the model, which a rollout may free."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = ModelId(model.name, model.version)
        self._held_out_images = max((len(each.fit.strangeness) for each in model.calibrators.values()), default=0)
        self._recent: deque[Observation] = deque(maxlen=WINDOW_IMAGES)
        self._labels: Counter[str] = Counter()
        self._confidences = _Histogram(0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
        self._set_sizes = _Histogram(1, 2, 3, 5, 10, 25, 100)
        self._unfamiliar = 0
        self._allowance, self._allowance_time = float(WINDOW_IMAGES), time.monotonic()

    def may_score(self, images: int) -> bool:
        """Limits how many images get a novelty just for monitoring. It is a token bucket that holds a whole window."""
        now = time.monotonic()
        self._allowance = min(WINDOW_IMAGES, self._allowance + (now - self._allowance_time) * _SCORES_PER_SECOND)
        self._allowance_time = now
        if allowed := self._allowance >= 1:
            self._allowance -= images
        return allowed

    def count(self, label: str, probability: float) -> None:
        """For an image that was not scored. Only the event loop may call this, or `add`."""
        self._labels[label] += 1
        self._confidences.observe(probability)

    def add(self, result: Result) -> None:
        top, set_size, unfamiliar = result.predictions[0], len(result.prediction_set or ()), bool(result.unfamiliar)
        self._recent.append(
            Observation(time.time(), top.label, top.probability, result.novelty or 0, unfamiliar, set_size)
        )
        self.count(top.label, top.probability)
        self._set_sizes.observe(set_size)
        self._unfamiliar += unfamiliar

    def window(self) -> Window:
        return Window(list(self._recent), self._held_out_images)

    def metrics(self) -> Iterator[Metric]:
        model, names = self._model, ModelId._fields
        labels = {(*model, label): count for label, count in dict(self._labels).items()}
        yield metric("counter", "alexserve_predictions", "Images by their top label.", (*names, "label"), labels)
        yield self._confidences.as_metric("alexserve_confidence", "The top label's probability.", model)
        if self._held_out_images:
            yield metric("counter", "alexserve_unfamiliar", "Unfamiliar images.", names, {model: self._unfamiliar})
            yield self._set_sizes.as_metric("alexserve_set_size", "Labels in a prediction set.", model)


class PredictionRecords:
    def __init__(self) -> None:
        self._records: dict[tuple[str, str], VersionRecord] = {}
        self._lock = threading.Lock()

    def of(self, model: LoadedModel) -> VersionRecord:
        if record := self._records.get(key := (model.name, model.version)):
            return record
        with self._lock:
            for old in [each for each in self._records if each[0] == model.name][:-_OLD_VERSIONS_KEPT]:
                del self._records[old]
            return self._records.setdefault(key, VersionRecord(model))

    def metrics(self) -> list[Metric]:
        return [each for record in list(self._records.values()) for each in record.metrics()]
