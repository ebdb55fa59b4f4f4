"""The home dashboard: what callers get, and what it costs."""

from health_panels import LIST_FAILED, LIST_SPEND, health, succeeded_at_the_gateway, succeeded_by_priority
from panels import Rows, graph, listing
from queries import MODEL, PROVIDER, active, increase, quantile, total

CALLS, COST, UNPRICED = "milena_calls_total", "milena_cost_dollars_total", "milena_unpriced_calls_total"
OF_PROVIDER = "{{gen_ai_provider_name}}"
DOORS = {"gateway": "blue", "interactive": "purple", "batch": "light-blue"}
PERCENTILES = {"p50": "light-blue", "p95": "blue", "p99": "purple"}
BUDGET = "max by (caller, period) (milena_caller_spent_dollars / milena_caller_budget_dollars)"
FAILED, CANCELLED = (
    total(f"{CALLS}{{{outcomes}}}", f"caller, {PROVIDER}, outcome, error_type") + " > 0"
    for outcomes in ('outcome!~"answered|cancelled"', 'outcome="cancelled"')
)


def percentiles(histogram: str) -> dict[str, str]:
    return {name: quantile(int(name[1:]) / 100, histogram + '{priority="interactive"}') for name in PERCENTILES}


def with_command(expression: str, flags: str) -> str:
    """Adds a column with the command that lists the calls of each row's caller."""
    command = f"milena calls list {flags}--caller $1 --since ${{__range_s}}s"
    return f'label_replace({expression}, "command", "{command}", "caller", "(.+)")'


HOME: Rows = {
    "What callers got in the last 5 minutes": health(),
    "Outcomes": [
        graph("Share that succeeded", "percentunit", "At the gateway, and in the ledger by priority." + LIST_FAILED,
              {"gateway": succeeded_at_the_gateway("$__rate_interval"),
               "{{priority}}": succeeded_by_priority("$__rate_interval")}, DOORS).max(1),
        graph("Calls at the gateway", "reqps",
              "Cancelled is a caller who gave up. Unsent never reached Kafka, and so is not in the ledger.",
              {"{{outcome}}": active("milena_gateway_calls_total", "outcome")}),
        graph("Calls in the ledger", "reqps", "Every call that reached Kafka, from any sender." + LIST_FAILED,
              {"{{outcome}}": active(CALLS, "outcome")}),
    ],
    "Time": [
        graph("Time to first token", "s", "Of interactive streams, with their waits, retries and failovers.",
              percentiles("milena_call_first_token_seconds"), PERCENTILES),
        graph("Time to the end", "s", "Of interactive calls that were answered.",
              percentiles("milena_call_duration_seconds"), PERCENTILES),
        graph("Calls waiting", "short", "Requests that wait for a provider. Only a running executor reports them.",
              {OF_PROVIDER: f"sum by ({PROVIDER}) (milena_calls_waiting)"}),
    ],
    "Spend": [
        graph("Spend an hour by caller", "currencyUSD", "The rate of spending." + LIST_SPEND,
              {"{{caller}}": f"3600 * ({active(COST, 'caller')})"}),
        graph("Spend an hour by provider", "currencyUSD", "The rate of spending." + LIST_SPEND,
              {OF_PROVIDER: f"3600 * ({active(COST, PROVIDER)})"}),
        graph("Budgets used", "percentunit", "At 100%, interactive calls are refused and batch calls wait.",
              {"{{caller}}, for the {{period}}": BUDGET}).axis_soft_max(1),
        graph("Unpriced calls", "reqps", "Their cost is not known, and is missing from the spend.",
              {OF_PROVIDER: active(UNPRICED, PROVIDER)}),
    ],
    "Unanswered calls in this time range": [
        listing("Unanswered calls by caller", "short", "Run a row's command to list its caller's calls.",
                "Calls", with_command(FAILED, "--failed ") + " or " + with_command(CANCELLED, "")),
    ],
    "Spend in this time range": [
        listing("Spend by caller, provider and model", "currencyUSD", "An estimate." + LIST_SPEND,
                "Spend", with_command(f"{increase(COST, f'caller, {PROVIDER}, {MODEL}')} > 0", "")),
    ],
}  # fmt: skip
