"""An executor's gauges of the callers' quotas. Budgets and spend are the whole deployment's, so do not add them up."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from milena.workers.monitoring.service_metrics import gauge


class CallerStatus(NamedTuple):
    budgets: Mapping[str, float]  # by period
    spent: Mapping[str, float]
    held: Mapping[str, float]  # by cause


_GAUGES = (
    ("milena_caller_budget_dollars", "What a caller may spend in a UTC day or month.", "period"),
    ("milena_caller_spent_dollars", "What counts against that budget now.", "period"),
    ("milena_caller_calls_held", "Batch calls in hand that wait for their caller's budget or rate.", "cause"),
)


class CallerMetrics(Collector):
    def __init__(self, status: Callable[[], Mapping[str, CallerStatus]]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        for position, (name, meaning, label) in enumerate(_GAUGES):
            samples = [((caller, key), value) for caller in status for key, value in status[caller][position].items()]
            yield gauge(name, meaning, ("caller", label), samples)
