"""The executor's Prometheus metrics. docs/operations.md lists them. Those of whole calls are the workers'.

Where OpenTelemetry's conventions for generative AI name a metric or a label, that name is used, as Prometheus spells
it. A model's name comes from traffic, so only those of the configuration, and the first few that a provider has really
answered with, become label values.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, cast

from prometheus_client.core import Metric

from milena.ir import ErrorClass, Usage
from milena.topics.config import Config
from milena.topics.config.providers import split_target, targets_in
from milena.workers.calls.ledger import MAX_TOKENS_AN_ANSWER
from milena.workers.monitoring.metrics import admit_model
from milena.workers.monitoring.series import OTHER, bounded
from milena.workers.monitoring.service_metrics import ServiceMetrics, gauge, kafka_gauge

_TOKEN_BOUNDS = tuple(4**power for power in range(12))
_ERROR_TYPES = ("", *ErrorClass)  # OpenTelemetry leaves `error.type` out for a success.


@dataclass
class CallReport:
    """What the metrics need to know of one call."""

    route: str
    provider: str
    model: str | None
    is_count: bool = False
    """A count of tokens is answered at once, which says nothing of how fast the model is."""
    waited: float | None = None
    """From the request's arrival on the provider's topic to the first attempt."""
    attempt_started: float = 0.0
    first_content: float | None = None
    """From the start of the attempt."""

    def start_attempt(self, request_timestamp: int) -> None:
        self.attempt_started = time.monotonic()
        if self.waited is None:
            self.waited = max(time.time() - request_timestamp / 1000, 0)

    def note_first_content(self) -> None:
        self.first_content = time.monotonic() - self.attempt_started


class ProviderStatus(NamedTuple):
    waiting: int
    running: int
    is_resting: bool
    rate: float
    partitions: int
    longest_waits: Mapping[str, float]  # by priority
    reaches_kafka: bool


class CallMetrics(ServiceMetrics):
    def __init__(self, config: Config, status: Callable[[], Mapping[str, ProviderStatus]]) -> None:
        self._config, self._status = config, status
        self._models: dict[str, set[str]] = {}
        super().__init__()

        by_provider = ("route", "gen_ai_provider_name")
        by_model = (*by_provider, "gen_ai_request_model")
        counter, histogram = self._counter, self._histogram
        self._attempts = counter("milena_attempts", "HTTP exchanges with a provider.", *by_provider, "error_type")
        self._retries = counter("milena_retries", "Attempts that were made again.", *by_provider, "error_type")
        self._cuts = counter("milena_provider_streams_cut", "Streams that failed after content.", *by_provider)
        self._waits = histogram(
            "milena_call_wait_seconds", "Time from a request's arrival to its first attempt.", *by_provider
        )
        self._durations = histogram(
            "gen_ai_client_operation_duration_seconds",
            "Time that a good answer took, from its attempt's start.",
            *by_model,
        )
        self._first_chunks = histogram(
            "gen_ai_client_operation_time_to_first_chunk_seconds", "Time until a stream's first content.", *by_model
        )
        self._tokens = histogram(
            "gen_ai_client_token_usage", "Tokens of an answer.", *by_model, "gen_ai_token_type", bounds=_TOKEN_BOUNDS
        )

    def add_provider(self, provider: str) -> None:
        named = [split_target(choice) for choices in self._config.models.values() for choice in targets_in(choices)]
        self._models.setdefault(provider, set()).update(model for each, model in named if each == provider and model)
        for route in self._config.all_routes:
            self._start_at_zero(route, provider)

    def attempted(self, call: CallReport, error_class: ErrorClass | None) -> None:
        self._attempts.labels(call.route, call.provider, error_class or "").inc()

    def retried(self, call: CallReport, error_class: ErrorClass) -> None:
        self._retries.labels(call.route, call.provider, error_class).inc()

    def ended(self, call: CallReport, usage: Usage | None, error_class: ErrorClass | None, cancelled: bool) -> None:
        known = self._models[call.provider]
        if not error_class:
            admit_model(call.model, known)
        labels = (call.route, call.provider, bounded(call.model or "", known))
        if call.waited is not None:
            self._waits.labels(*labels[:2]).observe(call.waited)
        if call.first_content is not None:
            self._first_chunks.labels(*labels).observe(call.first_content)
            self._cuts.labels(*labels[:2]).inc(bool(error_class) and not cancelled)
        if not (error_class or call.is_count):
            self._durations.labels(*labels).observe(time.monotonic() - call.attempt_started)
        if usage and all(0 <= count <= MAX_TOKENS_AN_ANSWER for count in (usage.input_tokens, usage.output_tokens)):
            self._tokens.labels(*labels, "input").observe(usage.input_tokens)
            self._tokens.labels(*labels, "output").observe(usage.output_tokens)

    def collect(self) -> Iterator[Metric]:
        gauges = (
            ("milena_calls_waiting", "Requests that wait for a provider, here and in Kafka."),
            ("milena_calls_running", "Attempts under way."),
            ("milena_provider_resting", "1 while a provider is rested because it keeps failing."),
            ("milena_provider_pace_calls_per_second", "The rate that this executor keeps to, if it is limited."),
            ("milena_partitions_owned", "The partitions of a provider's requests that this executor serves."),
        )
        status = self._status()
        yield kafka_gauge(any(each.reaches_kafka for each in status.values()))
        yield gauge(
            "milena_longest_wait_seconds",
            "Age of the oldest request that waits for its turn.",
            ("gen_ai_provider_name", "priority"),
            [((name, kind), age) for name, each in status.items() for kind, age in each.longest_waits.items()],
        )
        for position, (name, meaning) in enumerate(gauges):
            samples = [((provider,), cast(float, values[position])) for provider, values in status.items()]
            yield gauge(name, meaning, ("gen_ai_provider_name",), [each for each in samples if math.isfinite(each[1])])

    def _start_at_zero(self, route: str, provider: str) -> None:
        """`increase()` cannot see the increment that creates a series."""
        self._cuts.labels(route, provider)
        self._waits.labels(route, provider)
        for error_type in _ERROR_TYPES:
            self._attempts.labels(route, provider, error_type)
            if error_type:
                self._retries.labels(route, provider, error_type)
        for model in (*self._models[provider], OTHER):
            for family in (self._durations, self._first_chunks):
                family.labels(route, provider, model)
            for token_type in ("input", "output"):
                self._tokens.labels(route, provider, model, token_type)
