"""The operations dashboard: whether the workers are up, keeping pace and committing."""

from health_panels import A_WORKER_IS_READY
from panels import Rows, graph, number
from queries import active, quantile, rate, share, while_present

# Chunks outnumber requests and would hide them in any ratio, so shares are of one kind.
REQUESTS = 'milena_records_total{kind="request"}'
REJECTED = 'milena_records_total{kind="request",outcome="rejected"}'
LOSSY = 'milena_records_total{kind="request",outcome="lossy"}'
ANSWERS = 'milena_records_total{kind=~"response|error|end"}'
DURATION = "milena_translate_duration_seconds"
AGE = "milena_record_age_seconds"
TRANSACTION = "milena_transaction_duration_seconds"
# Every program exports process_* metrics, and Kubernetes' usual scrape configuration puts all pods in one job.
OF_WORKERS = " and on (instance) milena_build_info"


def now(expression: str) -> str:
    return while_present(expression, A_WORKER_IS_READY)


OPERATIONS: Rows = {
    "Health": [
        number("Ready workers", "short", "Workers that have joined the group and recovered their state.",
               "sum(milena_ready) or vector(0)", (0, "red"), (1, "green")),
        number("Records", "ops", "Input records committed each second, once for each target.",
               now(rate("milena_records_total"))),
        number("Rejected requests", "percentunit", "Share of requests refused. The alert fires above 1%.",
               now(share(rate(REJECTED), rate(REQUESTS))), (0.01, "red"), empty="no requests"),
        number("Lossy requests", "percentunit", "Share of requests delivered with a loss. See the fidelity dashboard.",
               now(share(rate(LOSSY), rate(REQUESTS))), empty="no requests"),
        number("Provider errors", "percentunit", "Share of answers that were errors, however well they translated.",
               now(share(rate("milena_provider_errors_total"), rate(ANSWERS))), (0.05, "orange"), (0.2, "red"),
               empty="no answers"),
        number("Lag", "short", "Input records waiting in the partitions of live workers.",
               now("sum(milena_consumer_lag_records)"), (10_000, "orange")),
        number("Record age, p99", "s", "Time from a record's timestamp to its commit. The alert fires above 5 s.",
               now(quantile(0.99, AGE)), (1, "orange"), (5, "red"), empty="no records"),
    ],
    "Traffic": [
        graph("Records by route and kind", "ops", "Input records committed each second.",
              {"{{route}} {{kind}}": active("milena_records_total", "route, kind")}),
        graph("Records by outcome", "ops", "A duplicate is a repeated chunk, which is skipped. Errors stand apart.",
              {"{{outcome}}": rate('milena_records_total{kind!="error"}', "outcome"),
               "error answer": rate('milena_records_total{kind="error"}')}),
        graph("Provider errors by class", "ops", "Errors that callers got, from any executor.",
              {"{{error_type}}": active("milena_provider_errors_total", "error_type")}),
        graph("Dead letters", "ops", "Records set aside, by reason. `milena dead-letters list` names each one.",
              {"{{route}} {{reason}}": active("milena_dead_letters_total", "route, reason")}),
    ],
    "Streams": [
        graph("Open streams", "short", "Streams begun and not yet closed, on each worker.",
              {"{{instance}}": "milena_streams_open"}),
        graph("Stream state", "bytes", "State of the open streams: what another worker must read to take over.",
              {"{{instance}}": "milena_stream_state_bytes"}),
        graph("Stream outcomes", "ops", "A caller who leaves also cuts a stream. A gap comes from the executor.",
              {"{{outcome}}": rate("milena_streams_total", "outcome")}),
    ],
    "Latency and size": [
        graph("Translation time", "s", "Time spent translating one record, Kafka excluded.",
              {"{{kind}} p50": quantile(0.5, DURATION, "kind"), "{{kind}} p99": quantile(0.99, DURATION, "kind")}),
        graph("Record age", "s", "Time from a record's timestamp to its commit. It includes any clock skew.",
              {"{{route}} p50": quantile(0.5, AGE, "route"), "{{route}} p99": quantile(0.99, AGE, "route")}),
        graph("Record size, p99", "bytes", "Of an input record's value, uncompressed. Its buckets are 4 times apart.",
              {"{{kind}}": quantile(0.99, "milena_record_size_bytes", "kind")}),
    ],
    "Partitions": [
        graph("Lag by partition", "short", "Records waiting. A dead worker reports none until its partitions move.",
              {"{{topic}} {{partition}}": "max by (topic, partition) (milena_consumer_lag_records)"}),
        graph("Time without progress", "s", "How long a partition with records waiting has stood still.",
              {"{{topic}} {{partition}}": "max by (topic, partition) ((time() - milena_last_progress_timestamp_seconds)"
                                          " * (milena_consumer_lag_records > bool 0))"}).axis_soft_max(1),
        graph("Rebalances", "short", "Rebalances joined in the last five minutes. Partitions that move pause.",
              {"{{instance}}": "round(increase(milena_rebalances_total[5m]))"}),
    ],
    "Topics and quotas": [
        graph("Topic problems", "short", "Inputs wider than the changelog, and outputs that are missing or forbidden.",
              {"{{problem}}": "max by (problem) (milena_topic_problems)"}),
        graph("Ledger records not written", "short", "A worker keeps them while their topic is missing or forbidden.",
              {"waiting": "sum(milena_ledger_records_waiting)", "dropped": "sum(milena_ledger_records_dropped_total)"},
              {"waiting": "orange", "dropped": "red"}),
        graph("Input jumps", "short", "Times in the last five minutes that an input did not go on from where it stood.",
              {"{{cause}}": "sum by (cause) (round(increase(milena_input_jumps_total[5m])))"}),
        graph("Time throttled", "percentunit", "Share of the time for which a quota keeps a worker from writing.",
              {"{{instance}}": rate("milena_throttled_seconds_total", "instance")}),
    ],
    "Transactions": [
        graph("Transactions", "ops", "Each commits output, state and offsets together. Aborted work is done again.",
              {"{{outcome}}": rate("milena_transactions_total", "outcome")}),
        graph("Transaction time", "s", "How long a committed transaction took: mostly the brokers' latency.",
              {"p50": quantile(0.5, TRANSACTION), "p99": quantile(0.99, TRANSACTION)}),
        graph("Produce errors", "ops", "Failed writes to Kafka. Fenced means that another worker took the partition.",
              {"{{reason}}": active("milena_produce_errors_total", "reason")}),
    ],
    "Process": [
        graph("CPU", "percentunit", "Share of one core. Helper processes are not counted. Near 100%, add workers.",
              {"{{instance}}": rate("process_cpu_seconds_total", "instance") + OF_WORKERS}),
        graph("Memory", "bytes", "Resident memory of each worker.",
              {"{{instance}}": "process_resident_memory_bytes" + OF_WORKERS}),
        graph("Event loop lag, p99", "s", "How late timers fire. Seconds of it delay heartbeats and cause rebalances.",
              {"{{instance}}": quantile(0.99, "milena_event_loop_lag_seconds", "instance")}),
        graph("Releases", "short", "Workers on each release, to match a change in behaviour to a rollout.",
              {"{{version}}": "sum by (version) (milena_build_info)"}),
    ],
}  # fmt: skip
