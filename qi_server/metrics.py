"""What Prometheus scrapes."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args

import numpy as np
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from qi_models.errors import Cause

STAGES = ("decode", "queue", "preprocess", "gpu", "postprocess", "total")
CAUSES = (*get_args(Cause), "unauthorized", "internal")
BUCKETS_MS = (
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    7.5,
    10,
    12.5,
    15,
    20,
    25,
    33,
    50,
    75,
    100,
    150,
    250,
    500,
    1000,
    2500,
    10000,
)
QUANTILES = (0.5, 0.99, 0.999)
WINDOW = 4096
MODEL_LABELS = ("family", "precision", "steps", "horizon", "device", "random_weights", "qi_version")


class RecentLatency(Collector):
    """Exact percentiles of the latest requests. A histogram's are only as fine as its buckets."""

    def __init__(self) -> None:
        self.seconds: deque[float] = deque(maxlen=WINDOW)

    def collect(self) -> Iterator[Metric]:
        recent = np.array(self.seconds or [np.nan])
        summary = SummaryMetricFamily(
            "qi_recent_latency_seconds", f"Total latency of the last {WINDOW} replies."
        )
        for quantile, value in zip(QUANTILES, np.quantile(recent, QUANTILES), strict=True):
            summary.add_sample(summary.name, {"quantile": str(quantile)}, value)
        yield summary
        yield GaugeMetricFamily(
            "qi_jitter_seconds", f"Standard deviation of the last {WINDOW} latencies.", recent.std()
        )


class Metrics:
    def __init__(self, metadata: Mapping[str, Any], gpu_bytes: Callable[[], int]) -> None:
        registry = self.registry = CollectorRegistry()
        buckets = [bound / 1e3 for bound in BUCKETS_MS]
        latency = Histogram(
            "qi_latency_seconds", "Time in each stage.", ["stage"], buckets=buckets, registry=registry
        )
        self._stages = {stage: latency.labels(stage) for stage in STAGES}
        self._recent = RecentLatency()
        registry.register(self._recent)
        self.requests = Counter("qi_requests", "Requests received.", registry=registry)
        errors = Counter(
            "qi_errors", "Requests and connections that got no actions.", ["cause"], registry=registry
        )
        self.errors = {cause: errors.labels(cause) for cause in CAUSES}
        self.clients = Gauge("qi_clients", "Open WebSocket connections.", registry=registry)
        Gauge("qi_gpu_memory_bytes", "GPU memory that torch has reserved.", registry=registry).set_function(
            gpu_bytes
        )
        Info("qi_model", "The model being served.", registry=registry).info(
            {key: str(metadata[key]).lower() for key in MODEL_LABELS}
        )
        ProcessCollector(registry=registry)

    def observe(self, **seconds: float) -> None:
        for stage, took in seconds.items():
            self._stages[stage].observe(took)
        self._recent.seconds.append(seconds["total"])

    def render(self) -> str:
        return generate_latest(self.registry).decode()
