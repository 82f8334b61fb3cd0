"""Prometheus metrics."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Final, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector, generate_latest

from alexserve.app.monitoring.snapshots import Snapshot, metric
from alexserve.app.monitoring.window import ModelId, Window, WindowSummary
from alexserve.app.rollout import Rollout
from alexserve.app.service import Service
from alexserve.engine.engine import Observer
from alexserve.engine.loading import LoadedModel

T = TypeVar("T")

_SECONDS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)


class Metrics(Observer):
    def __init__(self, service: Service, rollout: Rollout | None) -> None:
        self.total: Callable[[], Snapshot] = lambda: Snapshot.total([self.snapshot()])
        """Gives the sum of every worker's snapshot. Replace it if there are several."""
        self._service, self._rollout = service, rollout
        self._thread = ThreadPoolExecutor(1, "alexserve-metrics")
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        requests = Counter("alexserve_requests", "Requests answered.", ["route", "status"], registry=registry)
        self._errors = Counter("alexserve_errors", "Requests refused or failed.", ["code"], registry=registry)
        timer = partial(Histogram, buckets=_SECONDS, registry=registry)
        latency = timer("alexserve_request_seconds", "Time to answer a request.", ["route"])
        stages = timer("alexserve_stage_seconds", "Time in a stage, per image (per batch for `head`).", ["stage"])
        # Looking a series up by its labels takes longer than updating it.
        self._requests = cache(requests.labels)
        self._latency, self._stages = cache(latency.labels), cache(stages.labels)
        self._batches = Histogram(
            "alexserve_batch_size", "Images in a pass through the head.", buckets=(1, 2, 4, 8, 16), registry=registry
        )
        depth = Gauge("alexserve_queue_depth", "Images waiting for a thread or a core.", registry=registry)
        depth.set_function(lambda: service.engine.queue_depth)
        held = Gauge("alexserve_queued_bytes", "Bytes counted against --max-queued-mb.", registry=registry)
        held.set_function(lambda: service.admission.held_bytes.own)

    def snapshot(self) -> Snapshot:
        """This worker's."""
        records, models = self._service.records, list(self._service.engine.models.values())
        windows = {ModelId(model.name, model.version): records.of(model).window() for model in models}
        return Snapshot([*self._registry.collect(), *records.metrics(), *self._states(windows)], windows)

    async def exposition(self, with_models: bool) -> bytes:
        """The sum over all workers, as Prometheus reads it."""
        return await self._from_total(lambda total: generate_latest(total if with_models else total.without_models()))

    async def summary(self, model: LoadedModel) -> WindowSummary:
        """The model's latest predictions, over all workers."""
        key = ModelId(model.name, model.version)
        return await self._from_total(lambda total: total.windows.get(key, Window([], 0)).summary(key))

    def request_ended(self, route: str, status: int, error_code: str | None, seconds: float) -> None:
        self._requests(route, status).inc()
        self._latency(route).observe(seconds)
        if error_code:
            self._errors.labels(error_code).inc()

    def request_refused(self, status: int, error_code: str) -> None:
        """Counts a request that was refused at the connection level, before routing."""
        self._requests("other", status).inc()
        self._errors.labels(error_code).inc()

    def stage_took(self, stage: str, seconds: float) -> None:
        self._stages(stage).observe(seconds)

    def batch_ran(self, images: int) -> None:
        self._batches.observe(images)

    async def _from_total(self, read: Callable[[Snapshot], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(lambda: read(self.total())))

    def _states(self, models: Iterable[ModelId]) -> Iterator[Metric]:
        serving = dict.fromkeys(models, 1)
        yield metric("gauge", "alexserve_model_workers", "Workers that serve a version.", ModelId._fields, serving)
        if rollout := self._rollout:
            failed = {name: rollout.has_failed(name) for name, _ in serving}
            yield metric("gauge", "alexserve_rollout_failed", "Workers stuck on an older version.", ["model"], failed)
            yield metric("counter", "alexserve_rollouts", "Tries to load a new version.", ["outcome"], rollout.outcomes)
        if capture := self._service.capture:
            yield metric("counter", "alexserve_captures", "Uploads due to be captured.", ["outcome"], capture.outcomes)
