"""What a worker has measured so far, and the sum of that over workers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from alexserve.app.monitoring.window import ModelId, Window


@dataclass
class Snapshot:
    metrics: list[Metric] = field(default_factory=list)
    windows: dict[ModelId, Window] = field(default_factory=dict)
    """Of the models being served."""

    @classmethod
    def total(cls, snapshots: Sequence[Self]) -> Self:
        windows = defaultdict(list)
        for snapshot in snapshots:
            for model, window in snapshot.windows.items():
                windows[model].append(window)
        metrics = _summed(each for snapshot in snapshots for each in snapshot.metrics)
        return cls(metrics, {model: Window.merged(parts) for model, parts in windows.items()})

    def counts_only(self) -> "Snapshot":
        """The part that outlives a worker. Without it the totals would fall, which Prometheus reads as a restart."""
        return Snapshot([each for each in self.metrics if each.type != "gauge"])

    def without_models(self) -> "Snapshot":
        """The part that needs no API key."""
        return Snapshot([each for each in self.metrics if each.samples and "model" not in each.samples[0].labels])

    def collect(self) -> Iterator[Metric]:
        """All the metrics, for `generate_latest`. Drift is no sum, so it is only computed here."""
        yield from self.metrics
        summaries = {model: window.summary(model) for model, window in self.windows.items()}
        if scores := {model: each.drift_score for model, each in summaries.items() if each.drift_score is not None}:
            yield metric("gauge", "alexserve_drift_score", "Above 1 is drift.", ModelId._fields, scores)


def metric(
    kind: Literal["counter", "gauge"], name: str, documentation: str, labels: Sequence[str], values: Mapping[Any, float]
) -> Metric:
    """Each key of `values` has a value for each of `labels`. With one label, it is just that value."""
    family = (CounterMetricFamily if kind == "counter" else GaugeMetricFamily)(name, documentation, labels=labels)
    for key, value in values.items():
        family.add_metric([key] if len(labels) == 1 else key, value)
    return family


def _summed(metrics: Iterable[Metric]) -> list[Metric]:
    families: dict[str, Metric] = {}
    values = defaultdict(list)
    for each in metrics:
        families.setdefault(each.name, Metric(each.name, each.documentation, each.type))
        for sample in each.samples:
            values[each.name, sample.name, tuple(sample.labels.items())].append(sample.value)
    for (family, name, labels), parts in values.items():
        is_a_date = name.endswith(("_created", "_start_time_seconds"))
        families[family].add_sample(name, dict(labels), min(parts) if is_a_date else sum(parts))
    return list(families.values())
