"""Prometheus metrics."""

from collections.abc import Iterator
from functools import partial
from typing import Final

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector

from alexserve.app.service import Service
from alexserve.engine.engine import Observer

_SECONDS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)


class Metrics(Observer):
    def __init__(self, service: Service, worker: int | None = None) -> None:
        self._worker = worker
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("alexserve_requests", "Requests answered.", ["route", "status"], registry=registry)
        self._errors = Counter("alexserve_errors", "Requests refused or failed.", ["code"], registry=registry)
        timer = partial(Histogram, buckets=_SECONDS, registry=registry)
        self._latency = timer("alexserve_request_seconds", "Time to answer a request.", ["route"])
        self._stages = timer("alexserve_stage_seconds", "Time in a stage, per image (per batch for `head`).", ["stage"])
        self._batches = Histogram(
            "alexserve_batch_size", "Images in a pass through the head.", buckets=(1, 2, 4, 8, 16), registry=registry
        )
        depth = Gauge("alexserve_queue_depth", "Images waiting for a thread or a core.", registry=registry)
        depth.set_function(lambda: service.engine.queue_depth)
        held = Gauge("alexserve_queued_bytes", "Bytes counted against --max-queued-mb.", registry=registry)
        held.set_function(lambda: service.admission.held_bytes)

    def collect(self) -> Iterator[Metric]:
        """Adds a `worker` label when there are several workers, since each scrape reaches only one of them."""
        for metric in self._registry.collect():
            if self._worker is not None:
                for sample in metric.samples:
                    sample.labels["worker"] = str(self._worker)
            yield metric

    def request_ended(self, route: str, status: int, error_code: str | None, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._latency.labels(route).observe(seconds)
        if error_code:
            self._errors.labels(error_code).inc()

    def request_refused(self, status: int, error_code: str) -> None:
        """Counts a request that was refused at the connection level, before routing."""
        self._requests.labels("other", status).inc()
        self._errors.labels(error_code).inc()

    def stage_took(self, stage: str, seconds: float) -> None:
        self._stages.labels(stage).observe(seconds)

    def batch_ran(self, images: int) -> None:
        self._batches.observe(images)
