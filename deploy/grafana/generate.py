"""Writes the dashboards. Edit the panels here, then run `python deploy/grafana/generate.py [FOLDER]`."""

import sys
from pathlib import Path

from panels import Rows, active, build, graph, listing, number, quantile, rate, share, total

# Chunks outnumber requests and would hide them in any ratio, so shares are of one kind.
REQUESTS = 'milena_records_total{kind="request"}'
REJECTED = 'milena_records_total{kind="request",outcome="rejected"}'
LOSSY = 'milena_records_total{kind="request",outcome="lossy"}'
DURATION = "milena_translate_duration_seconds"
AGE = "milena_record_age_seconds"
TRANSACTION = "milena_transaction_duration_seconds"
# Every program exports process_* metrics, and Kubernetes' usual scrape configuration puts all pods in one job.
OF_WORKERS = " and on (instance) milena_build_info"

OPERATIONS: Rows = {
    "Health": [
        number("Ready workers", "short", "Workers that have joined the group and recovered their state.",
               "sum(milena_ready) or vector(0)", (0, "red"), (1, "green")),
        number("Records", "ops", "Input records committed each second, once for each target.",
               rate("milena_records_total")),
        number("Rejected requests", "percentunit", "Share of requests refused. The alert fires above 1%.",
               share(rate(REJECTED), rate(REQUESTS)), (0.01, "red")),
        number("Lossy requests", "percentunit", "Share of requests delivered with a loss. See the fidelity dashboard.",
               share(rate(LOSSY), rate(REQUESTS))),
        number("Lag", "short", "Input records waiting in the partitions of live workers.",
               "sum(milena_consumer_lag_records)", (10_000, "orange")),
        number("Record age, p99", "s", "Time from a record's timestamp to its commit. The alert fires above 5 s.",
               quantile(0.99, AGE), (1, "orange"), (5, "red")),
    ],
    "Traffic": [
        graph("Records by route and kind", "ops", "Input records committed each second.",
              {"{{route}} {{kind}}": active(rate("milena_records_total", "route, kind"), "kind")}),
        graph("Records by outcome", "ops", "A duplicate is a repeated chunk, which is skipped.",
              {"{{outcome}}": rate("milena_records_total", "outcome")}),
        graph("Dead letters", "ops", "Records set aside, by reason. `milena dead-letters list` names each one.",
              {"{{route}} {{reason}}": active(rate("milena_dead_letters_total", "route, reason"), "reason")}),
    ],
    "Streams": [
        graph("Open streams", "short", "Streams begun and not yet closed, on each worker.",
              {"{{instance}}": "milena_streams_open"}),
        graph("Stream state", "bytes", "State of the open streams: what another worker must read to take over.",
              {"{{instance}}": "milena_stream_state_bytes"}),
        graph("Stream outcomes", "ops", "Error and cut come from the provider; gap and timeout from the executor.",
              {"{{outcome}}": rate("milena_streams_total", "outcome")}),
    ],
    "Latency and size": [
        graph("Translation time", "s", "Time spent translating one record, Kafka excluded.",
              {"{{kind}} p50": quantile(0.5, DURATION, "kind"), "{{kind}} p99": quantile(0.99, DURATION, "kind")}),
        graph("Record age", "s", "Time from a record's timestamp to its commit. It includes any clock skew.",
              {"{{route}} p50": quantile(0.5, AGE, "route"), "{{route}} p99": quantile(0.99, AGE, "route")}),
        graph("Record size, p99", "bytes", "Size of an input record's value, uncompressed.",
              {"{{kind}}": quantile(0.99, "milena_record_size_bytes", "kind")}),
    ],
    "Partitions": [
        graph("Lag by partition", "short", "Records waiting. A dead worker reports none until its partitions move.",
              {"{{topic}} {{partition}}": "max by (topic, partition) (milena_consumer_lag_records)"}),
        graph("Time without progress", "s", "How long a partition with records waiting has stood still.",
              {"{{topic}} {{partition}}": "max by (topic, partition) ((time() - milena_last_progress_timestamp_seconds)"
                                          " * (milena_consumer_lag_records > bool 0))"}),
        graph("Rebalances", "short", "Rebalances joined in the last five minutes. Partitions that move pause.",
              {"{{instance}}": "round(increase(milena_rebalances_total[5m]))"}),
    ],
    "Topics and quotas": [
        graph("Topic problems", "short", "Inputs wider than the changelog, and outputs that are missing or forbidden.",
              {"{{problem}}": "max by (problem) (milena_topic_problems)"}),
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
              {"{{reason}}": active(rate("milena_produce_errors_total", "reason"), "reason")}),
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

BODIES = 'milena_translations_total{unit="body"}'
FLAWED_BODIES = 'milena_translations_total{unit="body",outcome!="clean"}'
LAST_SEEN = "max by (code, severity, source, target) (max_over_time(milena_loss_last_seen_timestamp_seconds[$__range]))"

FIDELITY: Rows = {
    "In this time range": [
        number("Clean requests", "percentunit", "Share of requests that arrived with nothing lost.",
               f"""{total('milena_records_total{kind="request",outcome="clean"}')} / {total(REQUESTS)}"""),
        number("Rejected requests", "short", "Requests refused, for a denied loss or as unreadable.",
               total(REJECTED), (1, "red")),
        number("Material losses", "short", "Losses that change the meaning, those of rejected requests included.",
               total('milena_losses_total{severity="material"}'), (1, "orange")),
        number("Advisory losses", "short", "Losses that leave the answer intact.",
               total('milena_losses_total{severity="advisory"}')),
        number("Failed streams", "short", "Streams that reached the caller as an error.",
               total('milena_streams_total{outcome!="complete"}'), (1, "orange")),
        number("Answers without context", "short", "Answers without llm-context, whose renamed tools stay renamed.",
               total("milena_context_missing_total"), (1, "orange")),
    ],
    "Loss codes": [
        listing("Top loss codes", "short", "For a record, look up the code in the workers' `loss sample` log lines.",
                "Losses", active(f"topk(20, {total('milena_losses_total', 'code, severity, route')})", "code")),
        listing("Loss codes by source and target", "dateTimeFromNow", "When each code last occurred for each pair.",
                "Last seen", f'1000 * {LAST_SEEN} or on () label_replace(vector(NaN), "code", "none", "", "")'),
    ],
    "Losses over time": [
        graph("Material losses by code", "ops", "A line that starts without a rollout suggests that an API changed.",
              {"{{code}}": active(rate('milena_losses_total{severity="material"}', "code"), "code")}),
        graph("Advisory losses by code", "ops", "A line that starts without a rollout suggests that an API changed.",
              {"{{code}}": active(rate('milena_losses_total{severity="advisory"}', "code"), "code")}),
    ],
    "Source by target": [
        listing("Bodies by source and target", "short", "Requests, responses and errors; stream chunks are left out.",
                "Bodies", active(total(BODIES, "source, target, outcome"), "source")),
        graph("Lossy or rejected share", "percentunit", "Share of bodies that did not arrive whole, for each pair.",
              {"{{source}} → {{target}}": active(
                  share(rate(FLAWED_BODIES, "source, target"), rate(BODIES, "source, target")), "source")}),
    ],
    "Second turns and tokens": [
        graph("Signatures", "ops", "Restored went back to its issuer. A placeholder stands in for a missing one.",
              {"{{outcome}}": rate("milena_signatures_total", "outcome")}),
        graph("Tokens by type", "cps", "Input includes cache reads and writes; output includes reasoning.",
              {"{{type}}": rate("milena_tokens_total", "type")}),
        graph("Tokens by model", "cps", "Input and output. Past 50 names on a worker, models count as `other`.",
              {"{{model}}": active(rate('milena_tokens_total{type=~"input|output"}', "model"), "model")}),
    ],
}  # fmt: skip


def main() -> None:
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "dashboards"
    for name, description, rows in (
        ("operations", "Whether the workers are up, keeping pace and committing.", OPERATIONS),
        ("fidelity", "What translation loses, between which formats, and since when.", FIDELITY),
    ):
        (folder / f"{name}.json").write_text(build(name, description, rows))


if __name__ == "__main__":
    main()
