"""The row of tiles that opens both dashboards of calls. All of them are green only while callers are being served.

Calls are counted twice over. The workers count every call that ends in Kafka, and a gateway counts its own callers',
with those that never got there. A tile shows the worse of the two, and the worse of the two priorities, so that a
backlog of good batch calls cannot hide the people who are failing.
"""

from grafana_foundation_sdk.builders import stat
from panels import number
from queries import PROVIDER, quantile, rate, share, while_present

WINDOW = "5m"
LIST_FAILED = " To list those that failed: `milena calls list --failed --since ${__range_s}s`."
LIST_SPEND = " For the exact sums: `milena calls spend --by caller,model --since ${__range_s}s`."

A_WORKER_IS_READY = "milena_ready == 1"
KAFKA_ANSWERS = "min(milena_kafka_reachable) == 1"
GATEWAY_IS_GONE = "(group(last_over_time(milena_gateway_info[6h])) unless group(milena_gateway_info))"
EXECUTOR_IS_GONE = (
    f"group((max by ({PROVIDER}) (milena_gateway_provider_reachable) == 0"
    f" or max by ({PROVIDER}) (milena_provider_last_request_timestamp_seconds) > time() - 86400)"
    f" unless sum by ({PROVIDER}) (milena_partitions_owned) > 0"
    f" unless max by ({PROVIDER}) (milena_gateway_provider_reachable) == 1)"
)


def succeeded_at_the_gateway(window: str) -> str:
    calls = "milena_gateway_calls_total"
    return share(rate(calls + '{outcome="answered"}', window=window), rate(calls, window=window))


def succeeded_by_priority(window: str) -> str:
    """A batch call is cancelled on purpose, while an interactive one is cancelled by a caller who gives up."""
    batch, interactive = 'priority="batch",outcome!="cancelled"', 'priority="interactive"'
    wanted = " or ".join(rate(f"milena_calls_total{{{each}}}", "priority", window) for each in (batch, interactive))
    return share(rate('milena_calls_total{outcome="answered"}', "priority", window), f"({wanted})")


def _worse_of_both_counts(worst: str, at_the_gateway: str, in_the_ledger: str) -> str:
    """`in_the_ledger` is by priority, since `or` keeps only one of two series that have the same labels."""
    both = f"({at_the_gateway}) or {while_present(in_the_ledger, A_WORKER_IS_READY)}"
    return f"{worst}({both}) unless {GATEWAY_IS_GONE}"


def _spend() -> str:
    dollars, unpriced = (rate(f"milena_{name}_total", window=WINDOW) for name in ("cost_dollars", "unpriced_calls"))
    return while_present(f"3600 * {dollars} unless ({dollars} == 0 and {unpriced} > 0)", A_WORKER_IS_READY)


def _failing_providers() -> str:
    def of_attempts(metric: str) -> str:
        return f"{rate(metric, PROVIDER, WINDOW)} / {rate('milena_attempts_total', PROVIDER, WINDOW)}"

    faults = 'milena_attempts_total{error_type!~"|invalid_request|context_overflow|too_large|rate_limit"}'
    failing = f"{of_attempts(faults)} > 0.2 or {of_attempts('milena_failovers_total')} > 0.01"
    count = f"count({failing} or max by ({PROVIDER}) (milena_provider_resting) == 1) or vector(0)"
    return while_present(while_present(count, "milena_provider_resting"), KAFKA_ANSWERS)


def health() -> list[stat.Panel]:
    call_time = _worse_of_both_counts(
        "max",
        quantile(0.95, "milena_gateway_call_duration_seconds", window=WINDOW),
        quantile(0.95, 'milena_call_duration_seconds{priority="interactive"}', "priority", WINDOW),
    )
    missing = (
        f"4 * group(milena_kafka_reachable == 0) or 3 * absent({A_WORKER_IS_READY}) or 2 * {GATEWAY_IS_GONE}"
        f" or {EXECUTOR_IS_GONE} or vector(0)"
    )
    return [
        number("Calls that succeeded", "percentunit",
               "The lowest of three shares: at the gateway, of interactive calls, and of batch calls. Calls that were"
               " given up, or that never reached Kafka, count as failed." + LIST_FAILED,
               _worse_of_both_counts("min", succeeded_at_the_gateway(WINDOW), succeeded_by_priority(WINDOW)),
               (0, "red"), (0.95, "orange"), (0.99, "green"), empty="no calls seen"),
        number("Call time, p95", "s", "Of interactive calls: until the answer's end, or until the caller gave up.",
               call_time, (120, "orange"), (300, "red"), empty="no calls seen"),
        number("Spend an hour", "currencyUSD", "Calls whose price is not known are left out." + LIST_SPEND,
               _spend(), empty="not known"),
        number("Longest wait", "s", "Of the interactive calls that wait for their turn at a provider now.",
               while_present('max(milena_longest_wait_seconds{priority="interactive"})', KAFKA_ANSWERS),
               (2, "orange"), (10, "red")),
        number("Providers failing", "short",
               "Those that are resting, fail over 20% of their attempts, or lose over 1% of their calls to a fallback.",
               _failing_providers(), (1, "red")),
        number("Services", "short", "Whether Kafka, a worker, a gateway and each provider's executor are there.",
               missing, (1, "red"), names=("all up", "no executor", "no gateway", "no worker", "no Kafka")),
    ]  # fmt: skip
