"""The pipeline dashboard: calls from end to end, by provider."""

from panels import Rows, active, graph, listing, number, quantile, rate, share, total

PROVIDER = "gen_ai_provider_name"
MODEL = f"{PROVIDER}, gen_ai_request_model"
ERROR = f"{PROVIDER}, error_type"
OF_PROVIDER = "{{gen_ai_provider_name}}"
OF_MODEL = OF_PROVIDER + " {{gen_ai_request_model}}"
OF_ERROR = OF_PROVIDER + " {{error_type}}"

CALLS = "milena_calls_total"
FAILED_CALLS = 'milena_calls_total{error_type!~"|cancelled"}'
FAILED_ATTEMPTS = 'milena_attempts_total{error_type!=""}'
COST = "milena_cost_dollars_total"
TOKENS = "gen_ai_client_token_usage_sum"
GATEWAY = "milena_gateway_requests_total"
ADDED_FIRST = "milena_gateway_added_first_token_seconds"
ADDED_WHOLE = "milena_gateway_added_duration_seconds"
FIRST = "gen_ai_server_time_to_first_token_seconds"
WHOLE = "gen_ai_server_request_duration_seconds"
# Every program exports process_* metrics, and a job may hold more than these two services.
OF_SERVICES = " and on (instance) (milena_partitions_owned or milena_gateway_provider_reachable)"


def by_provider(histogram: str) -> dict[str, str]:
    return {f"{OF_PROVIDER} p{percent}": quantile(percent / 100, histogram, PROVIDER) for percent in (50, 99)}


def with_own_share(whole: str, added: str) -> dict[str, str]:
    parts = {"caller": whole, "added by Milena": added}
    return {f"{name} p{percent}": quantile(percent / 100, parts[name]) for name in parts for percent in (50, 99)}


PIPELINE: Rows = {
    "Health": [
        number("Calls", "ops", "Calls that ended each second, however many attempts each took.", rate(CALLS)),
        number("Failed calls", "percentunit", "Share of calls whose caller got an error, after retries and failover.",
               share(rate(FAILED_CALLS), rate(CALLS)), (0.01, "orange"), (0.05, "red")),
        number("Waiting", "short", "Requests that wait for a provider. Only a running executor reports them.",
               "sum(milena_calls_waiting)", (1000, "orange")),
        number("Providers with no executor", "short", "Providers that have had requests, and that no executor serves.",
               f"count(max by ({PROVIDER}) (milena_provider_last_request_timestamp_seconds)"
               f" unless sum by ({PROVIDER}) (milena_partitions_owned) > 0) or vector(0)", (1, "red")),
        number("Resting providers", "short", "Providers that keep failing, and get only trial calls.",
               f"sum(max by ({PROVIDER}) (milena_provider_resting))", (1, "red")),
        number("Cost in this range", "currencyUSD", "At list prices or yours. Unpriced answers are left out.",
               f"sum(increase({COST}[$__range]))"),
    ],
    "Calls": [
        graph("Calls by provider and model", "ops", "A call that failed over counts at the provider where it ended.",
              {OF_MODEL: active(rate(CALLS, MODEL), PROVIDER)}),
        graph("Failed calls by error class", "ops", "Errors that reached their callers.",
              {OF_ERROR: active(rate(FAILED_CALLS, ERROR), PROVIDER)}),
        graph("Failed attempts", "percentunit", "Share of HTTP exchanges that failed, even if a retry then succeeded.",
              {OF_PROVIDER: share(rate(FAILED_ATTEMPTS, PROVIDER), rate("milena_attempts_total", PROVIDER))}),
    ],
    "Retries and failover": [
        graph("Retries", "ops", "Attempts that were made again, by the error before them.",
              {OF_ERROR: active(rate("milena_retries_total", ERROR), PROVIDER)}),
        graph("Failovers", "ops", "Calls handed to a fallback.",
              {OF_PROVIDER + " → {{fallback}}": active(
                  rate("milena_failovers_total", f"{PROVIDER}, fallback"), PROVIDER)}),
        graph("Streams cut", "ops", "Streams that failed after their first content, when no retry is possible.",
              {OF_PROVIDER: rate("milena_provider_streams_cut_total", PROVIDER)}),
        graph("Executors resting a provider", "short", "An executor rests a provider after 8 calls in a row fail.",
              {OF_PROVIDER: f"sum by ({PROVIDER}) (milena_provider_resting)"}),
    ],
    "Waiting": [
        graph("Calls waiting and running", "short", "Running calls are capped by the provider's `concurrency`.",
              {f"{OF_PROVIDER} waiting": f"sum by ({PROVIDER}) (milena_calls_waiting)",
               f"{OF_PROVIDER} running": f"sum by ({PROVIDER}) (milena_calls_running)"}),
        graph("Time waiting", "s", "From a request's arrival on the provider's topic to its first attempt.",
              by_provider("milena_call_wait_seconds")),
        graph("Pace", "ops", "The rate kept to, for a provider that has a limit or has refused calls.",
              {OF_PROVIDER: active(f"sum by ({PROVIDER}) (milena_provider_pace_calls_per_second)", PROVIDER)}),
    ],
    "Time at the provider": [
        graph("Time to first token", "s", "From an attempt's start to a stream's first content.",
              by_provider("gen_ai_client_operation_time_to_first_chunk_seconds")),
        graph("Time to the end", "s", "From an attempt's start to the end of a good answer.",
              by_provider("gen_ai_client_operation_duration_seconds")),
    ],
    "Time at the gateway": [
        graph("Caller's time to first token", "s", "What Milena adds is the gateway, the workers and Kafka.",
              with_own_share(FIRST, ADDED_FIRST)),
        graph("Caller's time to the end", "s", "Of good answers. What Milena adds is the gateway, workers and Kafka.",
              with_own_share(WHOLE, ADDED_WHOLE)),
        graph("Milena's share", "percentunit", "The part of callers' time not spent at or waiting for a provider.",
              {"first token": share(rate(f"{ADDED_FIRST}_sum"), rate(f"{FIRST}_sum")),
               "end": share(rate(f"{ADDED_WHOLE}_sum"), rate(f"{WHOLE}_sum"))}),
    ],
    "Gateway": [
        graph("Gateway outcomes", "ops", "Cut is a stream that failed after it began. Disconnected is a caller gone.",
              {"{{outcome}}": rate(GATEWAY, "outcome")}),
        graph("Gateway requests by format", "ops", "The format that callers speak.",
              {"{{format}}": active(rate(GATEWAY, "format"), "format")}),
        graph("Providers reachable", "short", "At 0, a gateway refuses calls: Kafka, workers or executors are away.",
              {OF_PROVIDER: f"min by ({PROVIDER}) (milena_gateway_provider_reachable)"}),
    ],
    "Tokens and cost": [
        graph("Tokens by provider", "cps", "Input includes cached tokens, and output includes reasoning.",
              {OF_PROVIDER + " {{gen_ai_token_type}}": rate(TOKENS, f"{PROVIDER}, gen_ai_token_type")}),
        graph("Cost an hour", "currencyUSD", "The present rate of spending.",
              {OF_MODEL: active(f"3600 * {rate(COST, MODEL)}", PROVIDER)}),
        graph("Unpriced answers", "ops", "Their cost is missing. Give their models a price in the configuration.",
              {OF_PROVIDER: rate("milena_unpriced_calls_total", PROVIDER)}),
    ],
    "Executors and gateways": [
        graph("CPU", "percentunit", "Share of one core. Near 100%, run more of that service.",
              {"{{instance}}": rate("process_cpu_seconds_total", "instance") + OF_SERVICES}),
        graph("Memory", "bytes", "Resident memory of each executor and gateway.",
              {"{{instance}}": "process_resident_memory_bytes" + OF_SERVICES}),
    ],
    "In this time range": [
        listing("Calls by provider, model and error class", "short", "A call with no error class succeeded.",
                "Calls", active(total(CALLS, f"{MODEL}, error_type"), PROVIDER)),
        listing("Cost by route, provider and model", "currencyUSD", "An estimate, and not the provider's bill.",
                "Cost", active(f"sum by (route, {MODEL}) (increase({COST}[$__range]))", PROVIDER)),
    ],
}  # fmt: skip
