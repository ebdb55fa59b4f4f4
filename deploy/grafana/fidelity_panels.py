"""The fidelity dashboard: what translation loses, between which formats, and since when."""

from operations_panels import REJECTED, REQUESTS
from panels import TOKEN_RATE, Rows, graph, listing, number
from queries import active, rate, share, total

BODIES = 'milena_translations_total{unit="body"}'
FLAWED_BODIES = 'milena_translations_total{unit="body",outcome!="clean"}'
PAIR = "source, target"
LAST_SEEN = "max by (code, severity, source, target) (max_over_time(milena_loss_last_seen_timestamp_seconds[$__range]))"

FIDELITY: Rows = {
    "In this time range": [
        number("Clean requests", "percentunit", "Share of requests that arrived with nothing lost.",
               f"""{total('milena_records_total{kind="request",outcome="clean"}')} / {total(REQUESTS)}""",
               empty="no requests"),
        number("Rejected requests", "short", "Requests refused, for a denied loss or as unreadable.",
               total(REJECTED), (1, "red")),
        number("Material losses", "short", "Losses that change the meaning, those of rejected requests included.",
               total('milena_losses_total{severity="material"}'), (1, "orange")),
        number("Advisory losses", "short", "Losses that leave the answer intact.",
               total('milena_losses_total{severity="advisory"}')),
        number("Failed streams", "short", "Streams that ended in an error, those whose caller left included.",
               total('milena_streams_total{outcome!="complete"}'), (1, "orange")),
        number("Answers without context", "short", "Answers without llm-context, whose renamed tools stay renamed.",
               total("milena_context_missing_total"), (1, "orange")),
    ],
    "Loss codes": [
        listing("Top loss codes", "short", "For a record, look up the code in the workers' `loss sample` log lines.",
                "Losses", f"topk(20, {total('milena_losses_total', 'code, severity, route')}) > 0"),
        listing("Loss codes by source and target", "dateTimeFromNow", "When each code last occurred for each pair.",
                "Last seen", f"1000 * {LAST_SEEN}"),
    ],
    "Losses over time": [
        graph("Material losses by code", "ops", "A line that starts without a rollout suggests that an API changed.",
              {"{{code}}": active('milena_losses_total{severity="material"}', "code")}),
        graph("Advisory losses by code", "ops", "A line that starts without a rollout suggests that an API changed.",
              {"{{code}}": active('milena_losses_total{severity="advisory"}', "code")}),
    ],
    "Source by target": [
        listing("Bodies by source and target", "short", "Requests, responses and errors; stream chunks are left out.",
                "Bodies", total(BODIES, "source, target, outcome") + " > 0"),
        graph("Lossy or rejected share", "percentunit", "Share of bodies that did not arrive whole, for each pair.",
              {"{{source}} → {{target}}": share(rate(FLAWED_BODIES, PAIR), rate(BODIES, PAIR))}),
    ],
    "Second turns and tokens": [
        graph("Signatures", "ops", "Restored went back to its issuer. A placeholder stands in for a missing one.",
              {"{{outcome}}": rate("milena_signatures_total", "outcome")}),
        graph("Tokens by type", TOKEN_RATE, "Input includes cache reads and writes; output includes reasoning.",
              {"{{type}}": rate("milena_tokens_total", "type")}),
        graph("Tokens by model", TOKEN_RATE, "Input and output. Past 50 names on a worker, models count as `other`.",
              {"{{model}}": active('milena_tokens_total{type=~"input|output"}', "model")}),
    ],
}  # fmt: skip
