"""What Prometheus scrapes."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, get_args

import numpy as np
import psutil
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, Sample, SummaryMetricFamily
from prometheus_client.registry import Collector

from qi_models.errors import Cause
from qi_server.policy import Policy
from qi_server.sensors import open_sensors

STAGES = ("decode", "queue", "preprocess", "gpu", "postprocess", "total")
CAUSES = (*get_args(Cause), "unauthorized", "origin", "too_many_connections", "slow_reader", "internal")
DROP_REASONS = ("superseded", "deadline", "reset")
LIMITS = ("range", "step")
BUCKETS = [
    ms / 1e3
    for ms in (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 7.5, 10, 12.5, 15, 20, 25, 33, 50, 75, 100, 150, 250, 500)
] + [1, 2.5, 10]
BATCH_BUCKETS = [2**power for power in range(9)]
QUANTILES = (0.5, 0.99, 0.999)
WINDOW = 4096
MODEL_LABELS = ("family", "precision", "steps", "horizon", "device", "random_weights", "qi_version")
WORK_SECONDS, REST_SECONDS = 50e-6, 1e-3
MAX_RESTS = 20
"""In a row. So a page takes at most about a second."""


class StageLatency(Collector):
    """One labelled histogram would be collected in one piece, which takes too long to hold the GIL for."""

    def __init__(self) -> None:
        self.stages = {
            stage: Histogram("qi_latency_seconds", "", buckets=BUCKETS, registry=None) for stage in STAGES
        }

    def collect(self) -> Iterator[Metric]:
        family = Metric("qi_latency_seconds", "Time in each stage.", "histogram")
        family.samples = (  # type: ignore[assignment]
            sample._replace(labels={"stage": stage} | sample.labels)
            for stage, histogram in self.stages.items()
            for part in histogram.collect()
            for sample in part.samples
        )
        yield family


class RecentLatency(Collector):
    """Exact percentiles of the latest requests. A histogram's are only as fine as its buckets."""

    def __init__(self) -> None:
        self._seconds, self._count = np.full(WINDOW, np.nan), 0

    def observe(self, seconds: float) -> None:
        self._seconds[self._count % WINDOW] = seconds
        self._count += 1

    def collect(self) -> Iterator[Metric]:
        recent = np.sort(self._seconds[: max(self._count, 1)])
        summary = SummaryMetricFamily(
            "qi_recent_latency_seconds", f"Total latency of the last {WINDOW} replies."
        )
        for quantile in QUANTILES:
            value = recent[round(quantile * (len(recent) - 1))]
            summary.add_sample(summary.name, {"quantile": str(quantile)}, value)
        yield summary
        yield GaugeMetricFamily(
            "qi_jitter_seconds", f"Standard deviation of the last {WINDOW} latencies.", recent.std()
        )


class Weights(Collector):
    """Read from the policy, because a program may update it without the server."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("qi_weights_version", "0 at load.", self._policy.weights_version)
        if updater := self._policy.updater:
            updates = CounterMetricFamily("qi_weight_updates", "Updates of the weights.", labels=["outcome"])
            updates.add_metric(["applied"], updater.applied)
            updates.add_metric(["refused"], updater.refused)
            yield updates
            yield GaugeMetricFamily(
                "qi_weight_update_pause_seconds", "How long the last one held calls.", updater.pause_seconds
            )


class Paced(Collector):
    """A page is milliseconds of Python. Resting between its samples leaves the GIL to the control loop."""

    def __init__(self, source: Collector, is_calm: Callable[[], bool]) -> None:
        self._source, self._is_calm = source, is_calm

    def collect(self) -> Iterator[Metric]:
        self._rest()
        for family in self._source.collect():
            family.samples = self._pace(family.samples)  # type: ignore[assignment]
            yield family

    def _pace(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for sample in samples:
            if time.perf_counter() - self._resumed > WORK_SECONDS:
                self._rest()
            if not sample.name.endswith("_created"):
                yield sample

    def _rest(self) -> None:
        for _ in range(MAX_RESTS):
            time.sleep(REST_SECONDS)
            if self._is_calm():
                break
        self._resumed = time.perf_counter()


def _anonymous_bytes() -> int:
    """Resident memory also counts libraries' pages, which the kernel drops at will. That can hide a leak."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


class Metrics:
    def __init__(
        self, metadata: Mapping[str, Any], gpu_bytes: Callable[[], int], is_calm: Callable[[], bool]
    ) -> None:
        self.registry, self._is_calm = CollectorRegistry(), is_calm
        self._scraper = ThreadPoolExecutor(1, "qi-metrics")
        self._latency, self._recent = StageLatency(), RecentLatency()
        sensors = open_sensors(on_gpu=metadata["device"] != "cpu")
        for collector in filter(None, (self._latency, self._recent, sensors)):
            self.registry.register(collector)
        ProcessCollector(registry=self.registry)

        self.requests = self._counter("qi_requests", "Observations received.")
        self.errors = self._counters("qi_errors", "Requests and connections refused.", "cause", CAUSES)
        self.dropped = self._counters("qi_dropped", "Observations given no chunk.", "reason", DROP_REASONS)
        self.overloads = self._counter("qi_overloads", "Observations dropped early, as bound to be late.")
        self.batch_size = Histogram(
            "qi_batch_size", "Calls that ran together.", buckets=BATCH_BUCKETS, registry=self.registry
        )
        self.guided = self._counter("qi_guided_chunks", "Chunks that continued committed actions.")
        self.warm = self._counter("qi_warm_chunks", "Chunks that started from the one before.")
        self.limited = self._counters("qi_limited", "Action values that a limit changed.", "limit", LIMITS)
        self.far_states = self._counter("qi_far_states", "States far outside the range of training.")
        self.unrecorded = self._gauge("qi_unrecorded_calls", "Calls that the flight recorder has lost.")
        self.observation_age = Histogram(
            "qi_observation_age_seconds",
            "The age of an observation when its chunk is sent.",
            buckets=BUCKETS,
            registry=self.registry,
        )
        self.clients = self._gauge("qi_clients", "Open WebSockets, and the other transports' clients.")
        self.ready = self._gauge("qi_ready", "1 while /readyz answers 200.")
        self._gauge("qi_gpu_memory_bytes", "GPU memory that torch has reserved.").set_function(gpu_bytes)
        self._gauge("qi_anonymous_memory_bytes", "Resident memory that no file backs.").set_function(
            _anonymous_bytes
        )
        Info("qi_model", "The model being served.", registry=self.registry).info(
            {key: str(metadata[key]).lower() for key in MODEL_LABELS}
        )

    def observe(self, **seconds: float) -> None:
        for stage, took in seconds.items():
            self._latency.stages[stage].observe(took)
        self._recent.observe(seconds["total"])

    async def page(self) -> str:
        """Scrapes take turns on one thread, so many at once disturb no more than one does."""
        return await asyncio.wrap_future(self._scraper.submit(self.render))

    def render(self) -> str:
        return generate_latest(Paced(self.registry, self._is_calm)).decode()

    def _gauge(self, name: str, help: str) -> Gauge:
        return Gauge(name, help, registry=self.registry)

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(name, help, labels, registry=self.registry)

    def _counters(self, name: str, help: str, label: str, values: Iterable[str]) -> dict[str, Counter]:
        """Each starts at zero, so that Prometheus sees its first increase."""
        counter = self._counter(name, help, label)
        return {value: counter.labels(value) for value in values}
