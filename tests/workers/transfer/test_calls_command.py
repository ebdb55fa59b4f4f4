"""`milena calls`, on a ledger that the test writes."""

import asyncio
import json
import time
from collections import Counter
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner
from confluent_kafka import Producer

from milena.topics.kafka.sender import TransactionalSender
from milena.topics.ledger import AttemptRecord, CallRecord, Tokens
from milena.workers.cli.calls import command
from milena.workers.transfer import calls_retrying
from milena.workers.transfer.calls_reading import CallFilter, Ledger
from milena.workers.transfer.calls_wording import story
from tests.support.kafka import consume, produce
from tests.topics.samples import chat_request, flags, provision

HOUR = 3600 * 1000


def calls(config, *arguments, status=0):
    result = CliRunner().invoke(command, [*arguments, *map(str, flags(config))], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def parsed(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def utc(milliseconds):
    return datetime.fromtimestamp(milliseconds // 1000, UTC).strftime(f"%Y-%m-%dT%H:%M:%S.{milliseconds % 1000:03}Z")


def write(config, topic, records):
    """Each is a timestamp, a key, a value and headers. They go to partition 0."""
    producer = Producer({"bootstrap.servers": config.kafka.bootstrap_servers, "enable.idempotence": True})
    for timestamp, key, value, headers in records:
        producer.produce(topic, value, key, 0, timestamp=timestamp, headers=headers)
    assert producer.flush(60) == 0


def ended(call_id, at, outcome="answered", **members):
    members = {"caller": "default", "route": "default", "received_at": utc(at)} | members
    return at, call_id, CallRecord(call_id=call_id, outcome=outcome, **members).encode(), {}


@pytest.fixture(scope="module")
def ledger(kafka):
    config, now = provision(kafka.bootstrap_servers, f"calls{time.time_ns()}"), int(time.time() * 1000)
    attempts = [
        AttemptRecord(provider="claude", status=529, cause="overloaded", request_id="req_1"),
        AttemptRecord(provider="local", status=200),
    ]
    paid = {"usage": Tokens(30, 10), "cost_dollars": 0.25, "model": "m"}
    records = [
        (now - 80 * HOUR, "junk", b"no JSON", {}),
        ended("old", now - 72 * HOUR, attempts=attempts, request="in/1/7", **paid),
        ended("second", now - 1, job="night", **paid),
        ended("late", now - 2 * HOUR, **paid),
        ended("first", now - 2, "failed", caller="support", model="\x1b[2J\x9b\n", cost_dollars=0),
        ended("unpriced", now, "cut", caller="support", model="new", repeats="first"),
        ended("unwanted", now, "cancelled", job="night", model="m", cost_dollars=0),
    ]
    write(config, config.ledger_topic, records)
    return config


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ([], "old late first second unpriced unwanted"),
        (["--since", "1h"], "first second unpriced unwanted"),
        (["--since", "2999-01-01"], ""),
        (["--failed"], "first unpriced"),
        (["--job", "night", "--caller", "default"], "second unwanted"),
    ],
)
def test_list_gives_the_calls_that_pass_its_filters_in_order(ledger, filters, expected):
    result = calls(ledger, "list", "--json", *filters)
    assert [line["call_id"] for line in parsed(result)] == expected.split()
    assert ("@0: not a ledger record" in result.stderr) == ("--since" not in filters)


@pytest.mark.parametrize("arguments", [["list"], ["list", "--json"], ["show", "first"], ["spend"]])
def test_a_callers_text_cannot_drive_the_terminal(ledger, arguments):
    printed = calls(ledger, *arguments).stdout
    assert "[2J" in printed and printed.replace("\n", "").isprintable()


def test_show_tells_a_calls_story(ledger):
    told = calls(ledger, "show", "old").stdout
    assert "claude, status 529, overloaded, the provider's request id req_1" in told
    assert "milena tail in --partition 1 --offset 7 -n 1" in told
    assert "unpriced, cut" in calls(ledger, "show", "first").stdout
    assert "has no call night" in calls(ledger, "show", "night", status=1).stderr


def test_show_finds_a_call_by_its_providers_request_id(ledger):
    assert parsed(calls(ledger, "show", "req_1", "--json"))[0]["call_id"] == "old"
    assert "has no call req_" in calls(ledger, "show", "req_", status=1).stderr


@pytest.mark.parametrize(("outcome", "is_callers"), [("rejected", True), ("failed", False)])
def test_a_story_tells_a_callers_budget_from_a_providers_quota(outcome, is_callers):
    call = CallRecord.decode(ended("id", 0, outcome, error="quota")[2])
    assert ("its caller's budget" in "".join(story(call, []))) == is_callers


@pytest.mark.parametrize("mistake", ["night", "5f0c1d7e"])
def test_cancel_refuses_what_can_be_no_calls_id(ledger, mistake):
    assert "use --job NAME" in calls(ledger, "cancel", "5f0c1d7e" * 4, mistake, status=2).stderr


def test_spend_sums_what_is_known_and_counts_what_is_not(ledger):
    names = ("caller", "calls", "failed", "unpriced", "input_tokens", "output_tokens", "cost_dollars")
    expected = [("default", 3, 0, 0, 60, 20, 0.5), ("support", 2, 2, 1, 0, 0, None)]
    got = parsed(calls(ledger, "spend", "--by", "caller", "--since", "1d", "--json"))
    assert got == [dict(zip(names, row, strict=True)) for row in expected]


def test_a_later_releases_record_is_refused(config):
    produce(config.kafka.bootstrap_servers, [(config.ledger_topic, "id", {"version": 2}, {})])
    assert "upgrade Milena" in calls(config, "spend", status=1).stderr


def fail(config, outcomes, topic=None):
    """Writes a request for each of these members of a ledger record, or None for one that is not in the ledger."""
    now, topic = int(time.time() * 1000), topic or f"{config.prefix}.requests"
    headers = {"llm-to": "anthropic,gemini", "llm-call-id": "x", "llm-deadline": "1", "team": "a"}
    write(config, topic, [(now, f"key{n}", json.dumps(chat_request(str(n))), headers) for n in range(len(outcomes))])
    records = [
        ended(f"call{n}", now, **{"outcome": "failed", "request": f"{topic}/0/{n}"} | members)
        for n, members in enumerate(outcomes)
        if members is not None
    ]
    write(config, config.ledger_topic, records)


def repeats(config):
    records = consume(config.kafka.bootstrap_servers, f"{config.prefix}.requests")
    return [record for record in records if "llm-repeats" in record.headers]


def repeated(config):
    return sorted(record.headers["llm-repeats"] for record in repeats(config))


def test_retry_repeats_only_what_failed_and_only_once(config):
    taken = [{}, {"outcome": "cut"}, {"outcome": "timeout", "target": "gemini"}]
    left_out = [{"outcome": "answered"}, {"outcome": "cancelled"}, {"outcome": "rejected", "reason": "loss-denied"}]
    by_its_sender = [{}, {"repeats": "call6"}]
    of_a_stranger = {"repeats": "call0", "caller": "other", "outcome": "answered"}
    fail(config, [*taken, *left_out, *by_its_sender, of_a_stranger, *[None] * 300, {}])
    for _ in range(2):
        calls(config, "retry")
        assert repeated(config) == ["call0", "call1", "call2", "call309"]
    sent = {record.headers["llm-repeats"]: record for record in repeats(config)}
    assert (sent["call2"].key, json.loads(sent["call2"].value)) == (b"key2", chat_request("2"))
    assert sent["call2"].headers == {"llm-to": "gemini", "team": "a", "llm-priority": "batch", "llm-repeats": "call2"}
    assert "Made again: 1\n" in calls(config, "retry", "--again").stderr


def test_retry_sends_no_other_request_for_one_that_is_gone(config):
    elsewhere = [{"received_at": utc(1)}, {"request": f"{config.prefix}.requests/0/99"}, {"request": "foreign/0/0"}]
    fail(config, [*elsewhere, {}])
    said = calls(config, "retry", status=1).stderr
    assert "2, because its request is no longer" in said and "1, because its request's topic is not an input" in said
    assert repeated(config) == ["call3"]


def test_retry_leaves_a_call_whose_senders_own_repeat_has_not_ended(config):
    fail(config, [{}, {}])
    write(config, f"{config.prefix}.requests", [(int(time.time() * 1000), "new", "{}", {"llm-repeats": "call0"})])
    calls(config, "retry")
    assert repeated(config) == ["call0", "call1"]


def test_runs_that_die_or_overlap_repeat_nothing(config, monkeypatch):
    monkeypatch.setattr(calls_retrying, "_CALLS_A_TRANSACTION", 2)
    monkeypatch.setattr(calls_retrying, "_PAUSE_SECONDS", 0.3)
    fail(config, [{}] * 12, config.interactive_topics["default"])
    commit, commits = TransactionalSender.commit, Counter()

    def retry():
        return calls_retrying.Retry(Ledger(config, print), CallFilter()).run()

    async def eventful_commit(sender, records):
        assert sender._writer._timeout_ms == 10_000  # So long does a run that is killed hold up the input.
        commits["all"] += 1
        if commits["all"] == 2:  # It has written its records, and dies with the transaction open.
            monkeypatch.setattr(sender._writer, "_end", dead)
        elif commits["all"] == 4:  # Another run starts and ends just before this one writes.
            await retry()
        await commit(sender, records)

    async def dead(commit):
        raise InterruptedError

    monkeypatch.setattr(TransactionalSender, "commit", eventful_commit)
    with pytest.raises(InterruptedError):
        asyncio.run(retry())
    asyncio.run(retry())
    assert Counter(repeated(config)) == {f"call{n}": 1 for n in range(12)}
