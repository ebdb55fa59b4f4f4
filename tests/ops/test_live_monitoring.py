"""Apache Kafka, a worker and Prometheus, all real, under traffic whose counts are known."""

import contextlib
import json
import math
import signal
import subprocess
import uuid
from collections import Counter
from types import SimpleNamespace

import pytest

from milena.ir import Translator
from tests.ops.prometheus import get, running_prometheus
from tests.ops.support import ALERTS, QUERIES, interpolate, read_yaml, summed
from tests.support.kafka import MILENA, consume, milena, produce, running_worker, wait_for

PROMPT = "a-very-private-prompt"
CLEAN = {"model": "claude-sonnet-4-5", "max_tokens": 64, "messages": [{"role": "user", "content": PROMPT}]}
LOSSY = CLEAN | {"added_tomorrow": PROMPT}
DENIED = CLEAN | {"n": 2}
TO_CLAUDE = {"llm-format": "openai-chat", "llm-to": "anthropic"}
TO_CHAT = {"llm-format": "anthropic", "llm-to": "openai-chat"}
MESSAGE = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-sonnet-4-5", "content": []}
USAGE = {"input_tokens": 11, "output_tokens": 3}
ANSWER = MESSAGE | {"content": [{"type": "text", "text": PROMPT}], "stop_reason": "end_turn", "usage": USAGE}
CHUNKS = [
    {"type": "message_start", "message": MESSAGE | {"usage": USAGE | {"output_tokens": 1}}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": PROMPT}},
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 3}},
    {"type": "message_stop"},
]


@contextlib.contextmanager
def monitored_worker(kafka, tool, folder):
    prefix = f"t{uuid.uuid4().hex[:10]}"
    cluster = ["--bootstrap-servers", kafka.bootstrap_servers, "--prefix", prefix]
    milena("topics", "create", *cluster, "--partitions", 2)
    log = folder / "worker.log"
    with running_worker(log, *cluster) as worker:
        port = int(worker.args[worker.args.index("--metrics-port") + 1])
        with running_prometheus(tool("prometheus"), folder, port) as prometheus:
            yield SimpleNamespace(
                prefix=prefix, cluster=cluster, worker=worker, port=port, prometheus=prometheus, log=log
            )


def log_lines(stack, message, **facts):
    lines = map(json.loads, stack.log.read_text().splitlines())
    return [line for line in lines if line["message"] == message and facts.items() <= line.items()]


def known_traffic(prefix):
    """21 requests, 4 answers, and streams: 3 whole, 1 cut and 1 left open, which repeats a chunk."""
    bodies = [CLEAN] * 10 + [LOSSY] * 6 + [DENIED] * 3 + [f'{{"text": "{PROMPT}'.encode()] * 2
    for number, body in enumerate(bodies):
        yield f"{prefix}.requests", f"request-{number}", body, TO_CLAUDE | {"authorization": PROMPT}
    context = Translator("openai-chat", "anthropic").request(CLEAN | {"stream": True}).context.encode()
    for number in range(4):
        yield f"{prefix}.responses", f"answer-{number}", ANSWER, TO_CHAT | {"llm-kind": "response"}
    for key, numbers in {"a": range(6), "b": range(6), "c": range(6), "cut": range(3), "open": (0, 1, 1)}.items():
        headers = TO_CHAT | {"llm-context": context}
        for seq in numbers:
            yield f"{prefix}.responses", key, CHUNKS[seq], headers | {"llm-kind": "chunk", "llm-seq": str(seq)}
        if key != "open":
            yield f"{prefix}.responses", key, b"", headers | {"llm-kind": "end"}


@pytest.fixture(scope="module")
def stack(kafka, tool, tmp_path_factory):
    with monitored_worker(kafka, tool, tmp_path_factory.mktemp("monitoring")) as stack:
        stack.first_scrape = get(stack.port, "/metrics")
        records = list(known_traffic(stack.prefix))
        produce(kafka.bootstrap_servers, records)
        wait_for(lambda: stack.prometheus.totals("milena_records_total") == {(): len(records)}, "every record's count")
        yield stack


def test_promtool_accepts_the_metrics_before_and_under_traffic(stack, run):
    assert summed(stack.first_scrape, "milena_records_total") == summed(stack.first_scrape, "milena_losses_total") == 0
    for scrape in (stack.first_scrape, get(stack.port, "/metrics")):
        run("promtool", "check", "metrics", input=scrape.decode())


def test_record_counts_equal_what_was_sent(stack):
    totals = stack.prometheus.totals
    assert totals("milena_records_total", "kind", "outcome") == {
        ("request", "clean"): 10,
        ("request", "lossy"): 6,
        ("request", "rejected"): 5,
        ("response", "lossy"): 4,  # they have no context
        ("chunk", "clean"): 23,
        ("chunk", "duplicate"): 1,
        ("end", "clean"): 4,
    }
    assert totals("milena_dead_letters_total", "reason") == {("loss-denied",): 3, ("invalid-json",): 2}
    assert totals("milena_streams_total", "outcome") == {("complete",): 3, ("cut",): 1}
    assert totals("milena_streams_open") == {(): 1}
    assert totals("milena_context_missing_total") == {(): 4}
    assert totals('milena_tokens_total{type="input",model="claude-sonnet-4-5"}')[()] >= 7 * USAGE["input_tokens"]
    assert totals('milena_translate_duration_seconds_count{kind="request"}') == {(): 16}
    wait_for(lambda: stack.prometheus.query("sum(milena_consumer_lag_records) == 0"), "the lag to clear")


def test_loss_counts_equal_what_was_sent_and_what_was_reported(stack, kafka):
    counted = stack.prometheus.totals("milena_losses_total", "code", "severity")
    assert counted == {
        ("unknown-member", "advisory"): 6,
        ("extra-choices", "material"): 3,
        ("context-missing", "advisory"): 4,
    }
    reports = consume(kafka.bootstrap_servers, f"{stack.prefix}.losses", count=13)
    assert counted == Counter((loss["code"], loss["severity"]) for report in reports for loss in report.json["losses"])


@pytest.mark.parametrize(("title", "expression"), QUERIES, ids=[title for title, _ in QUERIES])
def test_every_panel_gets_data(stack, title, expression):
    # Without its fallback for quiet times, which would give data whatever the query.
    measured = expression.partition(" or ")[0]
    if "milena_produce_errors_total" in measured:  # the one thing that a healthy run leaves at zero
        measured = measured.replace(" > 0", "")

    def numbers(query):
        return [value for _, value in stack.prometheus.query(interpolate(query)) if math.isfinite(value)]

    assert wait_for(lambda: numbers(measured), title, timeout=60)
    assert numbers(expression)


def test_the_alerts_evaluate_and_only_the_right_ones_fire(stack):
    expected = {"MilenaNewLossCode", "MilenaDeadLetters", "MilenaContextMissing"}

    def rules():
        return [rule for group in stack.prometheus.api("rules")["groups"] for rule in group["rules"]]

    wait_for(lambda: {rule["name"] for rule in rules() if rule["state"] == "firing"} == expected, "three alerts")
    wait_for(lambda: [rule["health"] for rule in rules()] == ["ok"] * len(ALERTS), "every rule's evaluation")


def test_no_prompt_reaches_logs_or_metrics(stack):
    assert len(log_lines(stack, "dead letter")) == 5
    assert PROMPT not in stack.log.read_text() + get(stack.port, "/metrics").decode()


def test_from_an_alert_to_the_record_and_its_replay(kafka, tool, tmp_path):
    """The walk in docs/operations.md."""
    with monitored_worker(kafka, tool, tmp_path) as stack:
        bodies = [CLEAN, CLEAN, DENIED, CLEAN]
        produce(kafka.bootstrap_servers, [(f"{stack.prefix}.requests", "key", body, TO_CLAUDE) for body in bodies])
        [alert] = wait_for(lambda: stack.prometheus.alerts("MilenaNewLossCode"), "the alert")
        [sample] = log_lines(stack, "loss sample", code=alert["code"], source=alert["source"])
        place = ["--partition", sample["partition"], "--offset", sample["offset"], "-n", 1]
        line = milena("tail", sample["topic"], *place, *stack.cluster).stdout
        assert json.loads(line)["request"] == DENIED

        refused = milena("translate", "--to", alert["target"], "-", input=line, check=False)
        assert refused.returncode == 1 and alert["code"] in refused.stderr
        allowed = milena("translate", "--to", alert["target"], "--allow-loss", alert["code"], "-", input=line)
        stack.worker.send_signal(signal.SIGTERM)
        assert stack.worker.wait(60) == 0

    policy = tmp_path / "milena.toml"
    policy.write_text(f'[routes.default]\nallow_loss = ["{alert["code"]}"]\n')
    with running_worker(stack.log, *stack.cluster, "--config", policy):
        assert alert["code"] in milena("dead-letters", "list", "--code", "loss-denied", *stack.cluster).stdout
        milena("dead-letters", "replay", "--code", "loss-denied", *stack.cluster)
        delivered = consume(kafka.bootstrap_servers, f"{stack.prefix}.anthropic.requests", count=len(bodies))
    assert delivered[-1].json == json.loads(allowed.stdout)["request"]


def test_the_commands_of_the_compose_file_work_together(kafka, prefix, tmp_path, monkeypatch):
    services = read_yaml("compose.yaml")["services"]
    monkeypatch.setenv("MILENA_KAFKA_BOOTSTRAP_SERVERS", kafka.bootstrap_servers)
    monkeypatch.setenv("MILENA_PREFIX", prefix)
    milena(*services["topics"]["command"])
    with running_worker(tmp_path / "first.log"), running_worker(tmp_path / "second.log"):
        traffic = subprocess.Popen([*MILENA, *services["traffic"]["command"]], stdout=subprocess.DEVNULL)
        try:
            letters = consume(kafka.bootstrap_servers, f"{prefix}.dead-letters", count=4)  # two in each round
            requests = consume(kafka.bootstrap_servers, f"{prefix}.anthropic.requests", count=4)
        finally:
            traffic.kill()
            traffic.wait()
    assert {letter.headers["__milena.errors.code"] for letter in letters} == {"invalid-json", "loss-denied"}
    assert len({request.key for request in requests}) == len(requests)
