"""Apache Kafka, a worker and Prometheus, all real, under traffic whose counts are known."""

import subprocess
import uuid
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest

from milena.ir import Translator
from tests.deploy.prometheus import get, metrics_port, running_prometheus
from tests.deploy.support import ALERTS, DEPLOY, interpolate, log_lines, queries_of, read_yaml, summed
from tests.support.forked import MILENA
from tests.support.kafka import consume, milena, produce, running_worker, wait_for

QUERIES = queries_of("fidelity.json", "operations.json")
PROMPT = "a-very-private-prompt"
CLEAN = {"model": "claude-sonnet-4-5", "max_tokens": 64, "messages": [{"role": "user", "content": PROMPT}]}
LOSSY = CLEAN | {"added_tomorrow": PROMPT}
DENIED = CLEAN | {"n": 2}
CALL = {"id": "call_1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
RESULT = {"role": "tool", "tool_call_id": "call_1", "content": PROMPT}
UNSIGNED = {
    "model": "gemini-3-pro",
    "messages": [*CLEAN["messages"], {"role": "assistant", "tool_calls": [CALL]}, RESULT],
}
TO_CLAUDE = {"llm-format": "openai-chat", "llm-to": "anthropic"}
FROM_CLAUDE = {"llm-format": "anthropic"}
TO_CHAT = FROM_CLAUDE | {"llm-to": "openai-chat"}
MESSAGE = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-sonnet-4-5", "content": []}
USAGE = {"input_tokens": 11, "output_tokens": 3}
ANSWER = MESSAGE | {"content": [{"type": "text", "text": PROMPT}], "stop_reason": "end_turn", "usage": USAGE}
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": PROMPT}}
CHUNKS = [
    {"type": "message_start", "message": MESSAGE | {"usage": USAGE | {"output_tokens": 1}}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": PROMPT}},
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 3}},
    {"type": "message_stop"},
]


def with_context(**members):
    """The headers of an answer to a caller that asked for gpt-4.1 and was served by Claude."""
    translator = Translator("openai-chat", "anthropic", model=MESSAGE["model"])
    return FROM_CLAUDE | {"llm-context": translator.request(CLEAN | {"model": "gpt-4.1"} | members).context.encode()}


def bodies(prefix):
    """22 requests, and answers: 2 with a context, 1 that names its target, 4 with neither, and 1 error."""
    requests = [CLEAN] * 10 + [LOSSY] * 6 + [DENIED] * 3 + [f'{{"text": "{PROMPT}'.encode()] * 2
    for number, body in enumerate(requests):
        yield f"{prefix}.requests", f"request-{number}", body, TO_CLAUDE | {"authorization": PROMPT}
    yield f"{prefix}.requests", "unsigned", UNSIGNED, TO_CLAUDE | {"llm-to": "gemini"}
    for number, headers in enumerate([with_context()] * 2 + [TO_CHAT] + [FROM_CLAUDE] * 4):
        yield f"{prefix}.responses", f"answer-{number}", ANSWER, headers | {"llm-kind": "response"}
    yield f"{prefix}.responses", "error", OVERLOADED, with_context() | {"llm-kind": "error", "llm-status": "529"}


def streams(prefix):
    """3 whole, 1 cut and 1 left open, which repeats a chunk."""
    for key, numbers in {"a": range(6), "b": range(6), "one-way": range(6), "cut": range(3), "open": (0, 1, 1)}.items():
        headers = TO_CHAT if key == "one-way" else with_context(stream=True)
        for seq in numbers:
            yield f"{prefix}.responses", key, CHUNKS[seq], headers | {"llm-kind": "chunk", "llm-seq": str(seq)}
        if key != "open":
            yield f"{prefix}.responses", key, b"", headers | {"llm-kind": "end"}


@pytest.fixture(scope="module")
def stack(kafka, tool, tmp_path_factory):
    folder, prefix = tmp_path_factory.mktemp("monitoring"), f"t{uuid.uuid4().hex[:10]}"
    cluster, log = ["--bootstrap-servers", kafka.bootstrap_servers, "--prefix", prefix], folder / "worker.log"
    milena("topics", "create", *cluster, "--partitions", 2)
    (folder / "milena.toml").write_text('idle_timeout = 3600\n[routes.default]\nto = "openai-chat"\n')
    with (
        running_worker(log, *cluster, "--config", folder / "milena.toml") as worker,
        running_prometheus(tool("prometheus"), folder, worker) as prometheus,
    ):
        port, sent = metrics_port(worker), []
        first_scrape = get(port, "/metrics")
        # In two waves, because a model's tokens have a rate only from the scrape that first saw the model.
        for wave in (list(streams(prefix)), list(bodies(prefix))):
            produce(kafka.bootstrap_servers, wave)
            sent.extend(wave)
            wait_for(lambda: prometheus.totals("milena_records_total") == {(): len(sent)}, "every record's count")
        yield SimpleNamespace(prefix=prefix, port=port, prometheus=prometheus, log=log, first_scrape=first_scrape)


def test_promtool_accepts_the_metrics_before_and_under_traffic(stack, run):
    assert summed(stack.first_scrape, "milena_records_total") == summed(stack.first_scrape, "milena_losses_total") == 0
    for scrape in (stack.first_scrape, get(stack.port, "/metrics")):
        run("promtool", "check", "metrics", input=scrape.decode())


def test_record_counts_equal_what_was_sent(stack):
    totals = stack.prometheus.totals
    assert totals("milena_records_total", "kind", "outcome") == {
        ("request", "clean"): 10,
        ("request", "lossy"): 7,
        ("request", "rejected"): 5,
        ("response", "clean"): 3,
        ("response", "lossy"): 4,
        ("error", "clean"): 1,
        ("chunk", "clean"): 23,
        ("chunk", "duplicate"): 1,
        ("end", "clean"): 4,
    }
    assert totals("milena_dead_letters_total", "reason") == {("loss-denied",): 3, ("invalid-json",): 2}
    assert totals("milena_streams_total", "outcome") == {("complete",): 3, ("cut",): 1}
    assert totals("milena_signatures_total", "outcome") == {("placeholder",): 1}
    assert totals("milena_provider_errors_total", "error_type") == {("overloaded",): 1}
    assert totals("milena_streams_open") == {(): 1}
    assert totals('milena_translate_duration_seconds_count{kind="request"}') == {(): 17}
    wait_for(lambda: stack.prometheus.query("sum(milena_consumer_lag_records) == 0"), "the lag to clear")


def test_tokens_count_under_the_model_that_answered(stack):
    answers = 7 + 4  # whole, and streams that have closed
    counted = stack.prometheus.totals('milena_tokens_total{type="input"}', "model")
    assert counted == {(MESSAGE["model"],): answers * USAGE["input_tokens"]}


def test_only_an_answer_with_a_loss_to_follow_counts_as_missing_its_context(stack):
    assert stack.prometheus.totals("milena_context_missing_total") == {(): 4}
    assert log_lines(stack.log, "loss sample", code="context-missing")


def test_loss_counts_equal_what_was_sent_and_what_was_reported(stack, kafka):
    counted = stack.prometheus.totals("milena_losses_total", "code", "severity")
    assert counted == {
        ("unknown-member", "advisory"): 6,
        ("extra-choices", "material"): 3,
        ("context-missing", "advisory"): 4,
        ("signature-placeholder", "advisory"): 1,
    }
    reports = consume(kafka.bootstrap_servers, f"{stack.prefix}.losses", count=14)
    assert counted == Counter((loss["code"], loss["severity"]) for report in reports for loss in report.json["losses"])


@pytest.mark.parametrize(("title", "expression"), QUERIES, ids=[title for title, _ in QUERIES])
def test_every_panel_gets_data(stack, title, expression):
    expression = expression.removesuffix(" or vector(0)")  # That would give data whatever the query.
    if "milena_produce_errors_total" in expression:  # the one thing that a healthy run leaves at zero
        expression = expression.removesuffix(" > 0")
    assert wait_for(lambda: stack.prometheus.panel_numbers(expression), title, timeout=60)


def test_the_process_panels_show_workers_only(stack):
    wait_for(lambda: len(stack.prometheus.query("rate(process_cpu_seconds_total[1h])")) == 2, "both targets")
    for title in ("CPU", "Memory"):
        rows = wait_for(partial(stack.prometheus.query, interpolate(dict(QUERIES)[title])), title)
        assert [labels["instance"] for labels, _ in rows] == [f"127.0.0.1:{stack.port}"]


def test_the_alerts_evaluate_and_only_the_right_ones_fire(stack):
    expected = {"MilenaNewLossCode", "MilenaDeadLetters", "MilenaContextMissing"}
    rules = stack.prometheus.rules
    wait_for(lambda: {rule["name"] for rule in rules() if rule["state"] == "firing"} == expected, "three alerts")
    wait_for(lambda: [rule["health"] for rule in rules()] == ["ok"] * len(ALERTS), "every rule's evaluation")


def test_no_prompt_reaches_logs_or_metrics(stack):
    assert len(log_lines(stack.log, "dead letter")) == 5
    assert PROMPT not in stack.log.read_text() + get(stack.port, "/metrics").decode()


def test_the_commands_of_the_compose_file_work_together(kafka, prefix, tmp_path, monkeypatch):
    services = read_yaml("compose.yaml")["services"]
    monkeypatch.setenv("MILENA_KAFKA_BOOTSTRAP_SERVERS", kafka.bootstrap_servers)
    monkeypatch.setenv("MILENA_PREFIX", prefix)
    monkeypatch.setenv("MILENA_CONFIG", str(DEPLOY / "compose/milena.toml"))
    milena(*services["topics"]["command"])

    def hold_both_causes(letters):
        return {letter.headers["__milena.errors.code"] for letter in letters} == {"invalid-json", "loss-denied"}

    with running_worker(tmp_path / "first.log"), running_worker(tmp_path / "second.log"):
        traffic = subprocess.Popen([*MILENA, *services["traffic"]["command"]], stdout=subprocess.DEVNULL)
        try:
            consume(kafka.bootstrap_servers, f"{prefix}.dead-letters", until=hold_both_causes)
            requests = consume(kafka.bootstrap_servers, f"{prefix}.anthropic.requests", count=4)  # two in each round
        finally:
            traffic.kill()
            traffic.wait()
    assert len({request.key for request in requests}) == len(requests)
    assert consume(kafka.bootstrap_servers, f"{prefix}.claude.requests") == [], "samples would be paid for"
