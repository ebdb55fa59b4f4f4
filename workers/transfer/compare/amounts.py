"""Dollars, tokens and time: of the sample, and projected to the whole log. What is not known is None, and never 0.

Costs are very uneven, so a sample's mean says less than its ratio to the logged costs of the same calls. Where the
log's own total is known, the projection is that total times the ratio. Otherwise it is the mean times the log's
calls. Both are of the answered calls, so a target that fails does not look cheap.
"""

from collections.abc import Callable, Sequence
from math import ceil, fsum
from statistics import median

from msgspec import Struct

from milena.workers.transfer.compare.calls import Pair
from milena.workers.transfer.compare.replies import Reply
from milena.workers.transfer.run_output import Answer, Totals

_ENOUGH_KNOWN = 0.9  # Of the calls, for the rest to be taken as like them.
_Measure = Callable[[Answer], float | None]
_MEASURES: dict[str, _Measure] = {
    "cost_dollars": lambda answer: answer.cost_dollars,
    "input_tokens": lambda answer: answer.usage.input_tokens if answer.usage else None,
    "output_tokens": lambda answer: answer.usage.output_tokens if answer.usage else None,
    "total_ms": lambda answer: answer.ms,
}

Amounts = dict[str, float | None]
"""By the names of the measures."""


class LikeCalls(Struct):
    """The calls that both sides answered at a known cost."""

    calls: int
    cost_dollars: float | None = None
    logged_cost_dollars: float | None = None
    cost_ratio: float | None = None


def sums(replies: Sequence[Reply]) -> Amounts:
    """A failed call adds what it was billed, if anything. One answer without a figure makes that sum unknown."""
    amounts: Amounts = {}
    for name, measure in _MEASURES.items():
        answered = [measure(reply.facts) for reply in replies if reply.ending != "failed"]
        known = [value for reply in replies if (value := measure(reply.facts)) is not None]
        amounts[name] = _rounded(name, fsum(known)) if answered and None not in answered else None
    return amounts


def times(replies: Sequence[Reply]) -> Amounts:
    known = sorted(reply.facts.ms for reply in replies if reply.ending != "failed" and reply.facts.ms is not None)
    return {
        "median_ms": median(known) if known else None,
        "p95_ms": known[ceil(0.95 * len(known)) - 1] if known else None,
    }


def like_calls(pairs: Sequence[Pair]) -> LikeCalls:
    count, new, logged = _on_like_calls(pairs, _MEASURES["cost_dollars"])
    if not count:
        return LikeCalls(0)
    return LikeCalls(count, round(new, 12), round(logged, 12), round(new / logged, 12) if logged else None)


def logged_projection(replies: Sequence[Reply], totals: Totals, log_calls: int) -> Amounts:
    of_log = _of_log(totals, log_calls)
    return {
        name: _rounded(name, of_log[name] if name in of_log else _by_mean(replies, measure, log_calls))
        for name, measure in _MEASURES.items()
    }


def projection(pairs: Sequence[Pair], totals: Totals, log_calls: int) -> Amounts:
    amounts: Amounts = {}
    of_log, replies = _of_log(totals, log_calls), [pair.new for pair in pairs]
    # A call that failed in the log adds nothing to the log's total, so the ratio does not lack it.
    answered = sum(pair.is_answered and not pair.had_failed for pair in pairs)
    for name, measure in _MEASURES.items():
        count, new, logged = _on_like_calls(pairs, measure)
        total = of_log.get(name)
        if total is not None and logged and count >= _ENOUGH_KNOWN * answered:
            amounts[name] = _rounded(name, total * new / logged)
        else:
            amounts[name] = _rounded(name, _by_mean(replies, measure, log_calls))
    return amounts


def known_sums(projections: Sequence[Amounts]) -> Amounts:
    """Of workloads that make up the whole log. This does not depend on how the sample happened to mix them."""
    columns = {name: [each[name] for each in projections] for name in _MEASURES}
    known = {name: values for name, values in columns.items() if values and None not in values}
    return {name: _rounded(name, fsum(filter(None, values))) for name, values in known.items()}


def _of_log(totals: Totals, log_calls: int) -> Amounts:
    """What the run summed over the whole log."""

    def scaled(total: float, known: int) -> float | None:
        return total * log_calls / known if known and known >= _ENOUGH_KNOWN * totals.calls else None

    return {
        "cost_dollars": scaled(totals.cost_dollars, totals.priced),
        "input_tokens": scaled(totals.input_tokens, totals.with_usage),
        "output_tokens": scaled(totals.output_tokens, totals.with_usage),
    }


def _by_mean(replies: Sequence[Reply], measure: _Measure, log_calls: int) -> float | None:
    values = [measure(reply.facts) for reply in replies if reply.ending != "failed"]
    known = [value for value in values if value is not None]
    return fsum(known) * log_calls / len(known) if known and len(known) >= _ENOUGH_KNOWN * len(values) else None


def _on_like_calls(pairs: Sequence[Pair], measure: _Measure) -> tuple[int, float, float]:
    """How many calls have this figure on both sides, and its sums for the target and for the log."""
    both = [(measure(pair.new.facts), measure(pair.logged.facts)) for pair in pairs if pair.is_answered and pair.logged]
    known = [(new, logged) for new, logged in both if new is not None and logged is not None]
    return len(known), fsum(new for new, _ in known), fsum(logged for _, logged in known)


def _rounded(name: str, value: float | None) -> float | None:
    if value is None:
        return None
    return round(value, 12) if name == "cost_dollars" else round(value)
