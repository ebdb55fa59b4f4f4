"""The gateway's Prometheus metrics. docs/operations.md lists them.

The workers count a call when it ends in Kafka. Only a gateway sees those that never got there, and knows at once that
a caller has given up. So it counts its own calls too, as their callers saw them, in the ledger's words.

An executor says how long a call spent with providers, or waiting for its turn. The rest of what the caller waited is
Milena's own share: the gateway, the workers, and six passages through Kafka.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Literal, NamedTuple, get_args

from prometheus_client import Histogram
from prometheus_client.core import Metric

from milena.workers.monitoring.series import OTHER
from milena.workers.monitoring.service_metrics import ServiceMetrics, gauge, kafka_gauge

CallOutcome = Literal["answered", "failed", "cut", "rejected", "cancelled", "timeout", "unsent"]

_OUTCOMES = ("ok", "4xx", "5xx", "cut", "disconnected")
_WAITED_FOR = ("answered", "cancelled", "timeout")  # Errors that come at once would make an outage look fast.
_NO_PROVIDER = "none"


class GatewayStatus(NamedTuple):
    reaches_kafka: bool = False
    providers: Mapping[str, bool] = {}
    """For each, whether a new call could reach it."""


class GatewayMetrics(ServiceMetrics):
    def __init__(self, route: str, formats: Sequence[str], status: Callable[[], GatewayStatus] = GatewayStatus) -> None:
        self._route, self._status = route, status
        super().__init__()

        def histogram(name: str, meaning: str) -> Histogram:
            return self._histogram(name, meaning, "route").labels(route)

        labels = ("route", "format", "outcome")
        self._requests = self._counter("milena_gateway_requests", "HTTP requests, by how they ended.", *labels)
        labels = ("route", "caller", "gen_ai_provider_name")
        self._calls = self._counter("milena_gateway_calls", "Calls, as their callers saw them.", *labels, "outcome")
        self._durations = self._histogram(
            "milena_gateway_call_duration_seconds", "Time until a good answer's end, or until giving up.", *labels
        )
        self._first = histogram("gen_ai_server_time_to_first_token_seconds", "Time until a caller's first content.")
        self._whole = histogram("gen_ai_server_request_duration_seconds", "Time until the end of a good answer.")
        self._own_first = histogram(
            "milena_gateway_added_first_token_seconds", "Milena's share of the time to first content."
        )
        self._own_whole = histogram("milena_gateway_added_duration_seconds", "Milena's share of the time to the end.")
        for format_name in formats:
            for outcome in _OUTCOMES:
                self._requests.labels(route, format_name, outcome)

    def start_at_zero(self, callers: Iterable[str], providers: Iterable[str]) -> None:
        """`increase()` cannot see the increment that creates a series."""
        self._calls.labels(self._route, OTHER, _NO_PROVIDER, "rejected")
        for caller, provider in product(callers, (*providers, _NO_PROVIDER)):
            self._durations.labels(self._route, caller, provider)
            for outcome in get_args(CallOutcome):
                self._calls.labels(self._route, caller, provider, outcome)

    def call_ended(self, caller: str | None, provider: str | None, outcome: CallOutcome, seconds: float) -> None:
        """Both names are from the configuration. A request with no key that is known has no caller."""
        labels = (self._route, caller or OTHER, provider or _NO_PROVIDER)
        self._calls.labels(*labels, outcome).inc()
        if outcome in _WAITED_FOR:
            self._durations.labels(*labels).observe(seconds)

    def ended(self, format_name: str, status_or_outcome: int | str) -> None:
        outcome = status_or_outcome
        if isinstance(outcome, int):
            outcome = "ok" if outcome < 400 else "4xx" if outcome < 500 else "5xx"
        self._requests.labels(self._route, format_name, outcome).inc()

    def first_content(self, seconds: float, provider_ms: int | None) -> None:
        self._first.observe(seconds)
        if provider_ms is not None:
            self._own_first.observe(max(seconds - provider_ms / 1000, 0))

    def answered(self, seconds: float, provider_ms: int | None) -> None:
        self._whole.observe(seconds)
        if provider_ms is not None:
            self._own_whole.observe(max(seconds - provider_ms / 1000, 0))

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield gauge("milena_gateway_info", "Always 1.", ("route",), [((self._route,), 1)])
        yield kafka_gauge(status.reaches_kafka)
        meaning = "1 if a call could reach this provider's executors."
        samples = [((provider,), is_present) for provider, is_present in status.providers.items()]
        yield gauge("milena_gateway_provider_reachable", meaning, ("gen_ai_provider_name",), samples)
