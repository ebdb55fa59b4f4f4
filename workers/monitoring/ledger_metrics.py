"""The worker's metrics of calls. They are sums of the ledger's own records, and so cannot disagree with it.

Four labels say whose call it was and who served it. Each value of them that occurs is a *group* of series. The groups
that the configuration foresees start at zero, because `increase()` cannot see the increment that creates a series.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, product

from prometheus_client.core import Metric

from milena.ir import ErrorClass
from milena.topics.config import Config
from milena.topics.config.model import DEFAULT_ROUTE
from milena.topics.config.providers import split_target, targets_in
from milena.topics.ledger import CallRecord
from milena.workers.monitoring.metrics import TOKEN_TYPES, admit_model
from milena.workers.monitoring.series import CALL_BOUNDS, OTHER, BoundedCounter, BoundedHistogram, Labels, bounded

NONE = "none"
MAX_GROUPS = 500

_COUNTED_FROM_ZERO = 100  # groups, with 40 series each
_TIMED_FROM_ZERO = 20  # groups, with 200 more
_WHO = ("route", "caller", "gen_ai_provider_name", "gen_ai_request_model")
_PRIORITIES = ("interactive", "batch")
_BOUNDS = (*(bound for bound in CALL_BOUNDS if bound >= 0.02), 4 * 3600, 24 * 3600)
_REFUSALS = ("invalid_request", "too_large", "permission", "quota", "rate_limit", "server")
_ENDINGS_AT_A_PROVIDER = (
    *(("answered", ""), ("cancelled", "cancelled"), ("timeout", "timeout"), ("cut", "server")),
    *(("rejected", "quota"), ("rejected", "rate_limit")),
    *(("failed", error.value) for error in ErrorClass),
)


class LedgerMetrics:
    def __init__(self, config: Config) -> None:
        callers = [(route, route) for route in config.all_routes]
        callers += [(DEFAULT_ROUTE, name) for name in config.gateway.keys]
        named = [split_target(choice) for listed in config.models.values() for choice in targets_in(listed)]
        self._routes, self._providers = set(config.all_routes), {*config.providers, NONE}
        self._callers, self._models = {caller for _, caller in callers}, {model for _, model in named if model}
        self._met_callers: set[str] = set()
        self._met_models: set[str] = set()
        self._groups: set[Labels] = set()

        self._calls = BoundedCounter.of_labels(
            "milena_calls_total", "Calls that ended.", (*_WHO, "priority", "outcome", "error_type")
        )
        self._cost = BoundedCounter.of_labels("milena_cost_dollars_total", "What the calls cost.", _WHO)
        self._tokens = BoundedCounter.of_labels("milena_call_tokens_total", "Tokens of calls.", (*_WHO, "type"))
        self._unpriced = BoundedCounter.of_labels("milena_unpriced_calls_total", "Calls of unknown cost.", _WHO)
        self._durations = BoundedHistogram.of_labels(
            "milena_call_duration_seconds", "Time from a request to its answer's end.", _BOUNDS, (*_WHO, "priority")
        )
        self._first_tokens = BoundedHistogram.of_labels(
            "milena_call_first_token_seconds",
            "Time from a request to its stream's start.",
            _BOUNDS,
            (*_WHO, "priority"),
        )

        served = {(name, model): None for name, model in named if model and "*" not in model}
        served |= dict.fromkeys((name, OTHER) for name in config.providers)
        foreseen = ((*caller, *choice) for caller, choice in product(callers, [(NONE, NONE), *served]))
        for number, group in enumerate(islice(foreseen, _COUNTED_FROM_ZERO) if served else ()):
            self._start_at_zero(group, is_timed=number < _TIMED_FROM_ZERO)

    def add(self, records: Iterable[CallRecord]) -> None:
        durations: defaultdict[Labels, list[float]] = defaultdict(list)
        first_tokens: defaultdict[Labels, list[float]] = defaultdict(list)
        for record in records:
            is_answered = record.outcome == "answered"
            group = self._group(record, record.provider, record.provider_model, is_real_model=is_answered)
            timed = (*group, record.priority)
            series = (*timed, record.outcome, "cancelled" if record.outcome == "cancelled" else record.error or "")
            self._calls.start(series)
            self._calls.add(series)
            if record.cost_dollars is None:
                self._unpriced.add(group)
            if is_answered and record.total_ms is not None and record.operation != "count_tokens":
                durations[timed].append(record.total_ms / 1000)
            if record.first_token_ms is not None:
                first_tokens[timed].append(record.first_token_ms / 1000)
            self._add_bill(record)
        for histogram, observed in ((self._durations, durations), (self._first_tokens, first_tokens)):
            for labels, seconds in observed.items():
                histogram.start(labels)
                histogram.observe(labels, seconds)

    def families(self) -> Iterator[Metric]:
        for each in (self._calls, self._cost, self._tokens, self._unpriced, self._durations, self._first_tokens):
            yield each.family()

    def _add_bill(self, record: CallRecord) -> None:
        """Each attempt counts for its own provider and model."""
        for attempt in record.attempts:
            if not (attempt.usage or attempt.cost_dollars):
                continue
            group = self._group(record, attempt.provider, attempt.model, is_real_model=True)
            if attempt.cost_dollars and record.cost_dollars:
                self._cost.add(group, attempt.cost_dollars)
            if attempt.usage:
                for kind in TOKEN_TYPES:
                    if count := getattr(attempt.usage, f"{kind}_tokens"):
                        self._tokens.add((*group, kind), count)

    def _group(self, record: CallRecord, provider: str | None, model: str | None, is_real_model: bool) -> Labels:
        """A model's name comes from traffic, so it gets a label only once a provider has served it."""
        group = (record.route, record.caller, provider or NONE, model or (OTHER if provider else NONE))
        if group in self._groups:
            return group
        route, caller, provider, model = group
        if caller not in self._callers:
            admit_model(caller, self._met_callers)
            caller = bounded(caller, self._met_callers)
        if model not in self._models and model not in (NONE, OTHER):
            admit_model(model if is_real_model else None, self._met_models)
            model = bounded(model, self._met_models)
        group = (bounded(route, self._routes), caller, bounded(provider, self._providers), model)
        if group not in self._groups and len(self._groups) >= MAX_GROUPS:
            group = (group[0], OTHER, group[2], OTHER)
        if group not in self._groups:
            self._start_at_zero(group, is_timed=False)
        return group

    def _start_at_zero(self, group: Labels, is_timed: bool) -> None:
        self._groups.add(group)
        is_served = group[2] != NONE
        endings = _ENDINGS_AT_A_PROVIDER if is_served else [("rejected", error) for error in _REFUSALS]
        for priority, ending in product(_PRIORITIES, endings):
            self._calls.start((*group, priority, *ending))
        self._cost.start(group)
        self._unpriced.start(group)
        for kind in TOKEN_TYPES:
            self._tokens.start((*group, kind))
        for priority in _PRIORITIES if is_timed and is_served else ():
            self._durations.start((*group, priority))
            self._first_tokens.start((*group, priority))
