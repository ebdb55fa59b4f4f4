"""What the metrics of the three services have in common."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from milena.workers.monitoring.series import CALL_BOUNDS, Labels


@dataclass
class _OneFamily(Collector):
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


class ServiceMetrics(Collector):
    """A registry with the process's own metrics, and those that `collect` reads at each scrape."""

    def __init__(self) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]  # They would double the counters' series.
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)

    def include(self, collector: Collector) -> None:
        self._registry.register(collector)

    async def render(self) -> bytes:
        """The body of /metrics, from values that are read at once. Its thousands of lines would hold every call up."""
        pieces = []
        for family in list(self._registry.collect()):
            pieces.append(prometheus.generate_latest(_OneFamily(family)))
            await asyncio.sleep(0)
        return b"".join(pieces)

    def _counter(self, name: str, meaning: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(name, meaning, labels, registry=self._registry)

    def _histogram(
        self, name: str, meaning: str, *labels: str, bounds: Sequence[float] = CALL_BOUNDS
    ) -> prometheus.Histogram:
        return prometheus.Histogram(name, meaning, labels, buckets=bounds, registry=self._registry)


def gauge(name: str, meaning: str, labels: Labels, samples: Iterable[tuple[Labels, float]]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=labels)
    for values, value in samples:
        family.add_metric(values, value)
    return family


def kafka_gauge(is_reachable: bool) -> Metric:
    return gauge("milena_kafka_reachable", "1 while Kafka answers this service.", (), [((), is_reachable)])
