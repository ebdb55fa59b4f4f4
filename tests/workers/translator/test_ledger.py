"""Each call gets one record in the ledger, however it ends. The answers are those of an executor of one's own."""

import asyncio
import json
import pkgutil
from functools import partial

import pytest

from milena.ir import Translator
from milena.topics.attempts import Account, AttemptRecord, Tokens
from milena.topics.contract import call_id
from milena.topics.dead_letters import StoredDeadLetter, _original
from milena.topics.kafka.reader import TopicRecord
from milena.topics.ledger import CallRecord
from milena.topics.reports import ReportError
from milena.workers.calls.ledger import add_attempt
from milena.workers.monitoring.ledger_metrics import MAX_GROUPS, LedgerMetrics
from milena.workers.monitoring.metrics import Metrics
from tests.deploy.support import samples, summed
from tests.workers.translator.offline_worker import OfflineWorker
from tests.workers.translator.traffic import anthropic_message, anthropic_stream, chat_request, stream_records

TOML = """
[providers.claude]
format = "anthropic"
base_url = "http://127.0.0.1:1"
prices."*" = {input = 5e5, output = 1e6, web_searches = 5000}
[providers.spare]
format = "anthropic"
base_url = "http://127.0.0.1:1"
prices.priced = {input = 1e5, output = 0}
[models]
assistant = ["claude/opus", "spare/priced"]
"""
SENT_AT = 1_798_880_400_123
SECRET = "Is the ferry running today?"
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": SECRET}}
AUDIO = [{"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}]
CHUNKS = anthropic_stream("s", ["It ", "is."])

restarts = pytest.mark.parametrize("restarting", [False, True], ids=["one worker", "a worker a record"])


@pytest.fixture
def worker(tmp_path):
    (tmp_path / "m.toml").write_text(TOML)

    def make(topic="milena.responses", **options):
        made = OfflineWorker(tmp_path / "m.toml", topic=topic, **options)
        made.timestamp = SENT_AT if topic == "milena.requests" else SENT_AT + 900
        return made

    return make


@pytest.fixture
def ask(worker):
    """Gives the one header that an executor must copy."""

    def make(headers=(), to="claude", **members):
        headers = {"llm-format": "openai-chat", **dict(headers)}
        sent = worker("milena.requests").send(("k", chat_request(SECRET, **{"model": "assistant"} | members), headers))
        assert not ledger(sent)
        return {"llm-context": sent.requests(to)[0].headers["llm-context"]}

    return make


def ledger(worker):
    return [CallRecord.decode(record.value) for record in worker.written["milena.calls"]]


def only_record(worker):
    (record,) = ledger(worker)
    return record


def account(*attempts, outcome=None):
    return {"llm-account": Account(list(attempts), outcome).encode()}


tried = partial(AttemptRecord, provider="claude", model="opus")


def test_an_answered_call_has_all_its_facts_and_no_payload(worker, ask):
    copied = ask({"llm-job": "night", "llm-repeats": "abc", "llm-deadline": "9" * 13}, seed=1)
    served = worker().send(("k", anthropic_message(SECRET), copied))
    (written,), (answer,) = served.written["milena.calls"], served.answers()
    name = answer.headers["llm-call-id"]
    assert (written.key.decode(), written.headers) == (name, {"llm-call-id": name})
    usage = {"input_tokens": 12, "output_tokens": 3}
    assert json.loads(written.value) == {
        "version": 1,
        "call_id": name,
        "caller": "default",
        "route": "default",
        "job": "night",
        "priority": "interactive",
        "operation": "chat",
        "format": "openai-chat",
        "model": "assistant",
        "provider": "claude",
        "provider_model": "opus",
        "outcome": "answered",
        "status": 200,
        "error": None,
        "reason": None,
        "usage": usage,
        "cost_dollars": 9,
        "losses": ["setting"],
        "attempts": [{"provider": "claude", "model": "opus", "status": 200, "usage": usage, "cost_dollars": 9}],
        "received_at": "2027-01-02T09:00:00.123Z",
        "first_token_ms": None,
        "total_ms": 900,
        "target": None,
        "repeats": "abc",
        "request": "milena.requests/0/0",
        "answer": "milena.responses/0/0",
    }


def test_a_record_of_a_later_release_is_refused():
    with pytest.raises(ReportError, match="upgrade Milena"):
        CallRecord.decode(b'{"version": 2}')


@restarts
@pytest.mark.parametrize("is_wanted_whole", [False, True])
@pytest.mark.parametrize(
    ("chunks", "outcome", "error", "output_tokens"),
    [
        (CHUNKS, "answered", None, 2),
        (CHUNKS[:3], "cut", "server", 3),
        ([*CHUNKS[:3], OVERLOADED], "failed", "overloaded", 3),
    ],
)
def test_a_stream_costs_what_was_reported_however_it_ends(
    worker, ask, restarting, is_wanted_whole, chunks, outcome, error, output_tokens
):
    records = stream_records("k", chunks, ask(stream=not is_wanted_whole))
    served = worker().send(*records[:2], restarting=restarting)
    served.timestamp += 100
    record = only_record(served.send(*records[2:], *records[-1:], restarting=restarting))
    assert (record.outcome, record.error, record.priority) == (outcome, error, "batch")
    assert (record.usage, record.cost_dollars) == (Tokens(12, output_tokens), 6 + output_tokens)
    assert (record.first_token_ms, record.total_ms) == (900, 1000)
    assert (record.status == 200) == (outcome == "answered" or not is_wanted_whole)


@restarts
def test_what_a_stream_bills_beside_its_tokens_outlasts_a_restart(worker, ask, restarting):
    searched = json.loads(CHUNKS[-2])
    searched["usage"]["server_tool_use"] = {"web_search_requests": 2}
    records = stream_records("k", [*CHUNKS[:-2], searched, CHUNKS[-1]], ask(stream=True))
    assert only_record(worker().send(*records, restarting=restarting)).cost_dollars == 8 + 10


def test_a_silent_stream_times_out(worker, ask):
    served = worker().send(*stream_records("k", CHUNKS[:3], ask(stream=True), end=False))
    assert not ledger(served)
    served.fall_silent(301)
    assert (only_record(served).outcome, only_record(served).cost_dollars) == ("timeout", 9)


@pytest.mark.parametrize(
    ("value", "headers", "expected"),
    [
        (OVERLOADED, {"llm-status": "529"}, ("failed", "overloaded", None, 0)),
        (b"{", {"llm-format": "anthropic"}, ("failed", "server", "invalid-json", None)),
        (b"", {"llm-kind": "end", "llm-outcome": "cut"}, ("cut", "server", None, None)),
        (OVERLOADED, {"llm-status": "400"} | account(outcome="cancelled"), ("cancelled", None, None, 0)),
        (anthropic_message(), {"llm-account": "nonsense"}, ("answered", None, None, 9)),
        (
            anthropic_message() | {"usage": {"input_tokens": 10**30, "output_tokens": 1}},
            {},
            ("answered", None, None, None),
        ),
    ],
)
def test_a_cost_is_zero_only_if_nobody_can_have_billed(worker, ask, value, headers, expected):
    served = worker().send(("k", value, ask() | headers))
    record = only_record(served)
    assert (record.outcome, record.error, record.reason, record.cost_dollars) == expected
    assert SECRET.encode() not in served.written["milena.calls"][0].value


@pytest.mark.parametrize(("outcome", "errors"), [("failed", 1), ("cancelled", 0), ("rejected", 0)])
def test_only_a_providers_own_error_is_counted_as_one(worker, ask, outcome, errors):
    served = worker().send(("k", OVERLOADED, ask() | {"llm-status": "400"} | account(outcome=outcome)))
    assert sum(served.committed_stats[0].provider_errors.values()) == errors


def test_a_model_with_no_price_has_tokens_and_no_cost(worker, ask):
    record = only_record(worker().send(("k", anthropic_message(), ask({"llm-to": "spare/other"}, to="spare"))))
    assert (record.usage, record.cost_dollars) == (Tokens(12, 3), None)


def test_an_answer_that_a_helper_process_translates_is_recorded(worker, ask):
    served = worker().send(("k", anthropic_message("x" * 1_100_000), ask()))
    assert (served.heavy_records, only_record(served).outcome, len(served.committed_stats[0].calls)) == (
        1,
        "answered",
        1,
    )


def test_a_count_of_tokens_is_free(worker):
    counting = {"llm-format": "anthropic", "llm-operation": "count_tokens"}
    body = {"model": "assistant", "messages": [{"role": "user", "content": "Hi"}]}
    (request,) = worker("milena.requests").send(("k", body, counting)).requests("claude")
    copied = {name: request.headers[name] for name in ("llm-context", "llm-format")}
    record = only_record(worker().send(("k", {"input_tokens": 8}, copied)))
    assert (record.operation, record.outcome, record.usage, record.cost_dollars) == (
        "count_tokens",
        "answered",
        None,
        0,
    )


@restarts
def test_a_failover_is_one_call_with_all_its_attempts(worker, ask, restarting):
    billed = tried(status=200, cause="server", usage=Tokens(5, 0), cost_dollars=5)
    attempts = [tried(status=529, cause="overloaded", request_id="req_1", ms=41), billed]
    headers = ask() | {"llm-kind": "failover", "llm-fallbacks": "spare/priced"} | account(*attempts, outcome="failed")
    failover = ("k", chat_request(model="assistant"), headers)
    served = worker().send(failover, failover, restarting=restarting)
    (request,) = served.requests("spare")
    assert not ledger(served) and "llm-account" not in request.headers
    record = only_record(served.send(("k", anthropic_message(), {"llm-context": request.headers["llm-context"]})))
    assert (record.provider, record.attempts[:2], record.attempts[2].provider) == ("spare", attempts, "spare")
    assert (record.usage, record.cost_dollars) == (Tokens(17, 3), 6.2)


def test_a_failover_that_nobody_can_take_ends_its_call(worker, ask):
    refused = tried(status=529, cause="overloaded")
    failure = {
        "llm-kind": "failover",
        "llm-format": "anthropic",
        "llm-failure": json.dumps(OVERLOADED),
        "llm-status": "529",
    }
    record = only_record(worker().send(("k", chat_request(), ask() | failure | account(refused, outcome="failed"))))
    assert (record.outcome, record.attempts, record.cost_dollars) == ("failed", [refused], 0)


@restarts
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_retry_takes_over_the_stream_that_it_cuts(worker, ask, restarting, is_streamed):
    copied = ask(stream=True)
    again = copied | {"llm-attempt": "2"}
    retry = stream_records("k", CHUNKS, again) if is_streamed else [("k", anthropic_message(), again)]
    first = stream_records("k", CHUNKS[:3], copied | {"llm-attempt": "1"}, end=False)
    served = worker().send(*first, *retry, restarting=restarting)
    served.fall_silent(1000)
    record = only_record(served)
    assert (record.outcome, len(record.attempts), record.usage.input_tokens) == ("answered", 2, 24)


@restarts
@pytest.mark.parametrize("first", ["answer", "error", "cut stream"])
@pytest.mark.parametrize("second", ["answer", "error", "cut stream"])
def test_a_second_ending_gets_no_second_record(worker, ask, restarting, first, second):
    copied = ask()

    def ending(kind, attempt):
        headers = copied | {"llm-attempt": attempt}
        if kind == "cut stream":
            return stream_records("k", CHUNKS[:3], headers)
        return [
            ("k", anthropic_message(), headers)
            if kind == "answer"
            else ("k", OVERLOADED, headers | {"llm-status": "529"})
        ]

    assert len(ledger(worker().send(*ending(first, "1"), *ending(second, "2"), restarting=restarting))) == 1


def replayed(worker, **overrides):
    """Its dead letters, as `milena dead-letters replay` sends them back."""
    for offset, (letter, cause) in enumerate(
        zip(worker.written["milena.dead-letters"], worker.dead_letters, strict=True)
    ):
        headers = tuple((name, value.encode()) for name, value in letter.headers.items())
        stored = StoredDeadLetter(
            TopicRecord(letter.topic, 0, offset, 0, letter.key, letter.value, headers), cause, False
        )
        record = asyncio.run(_original(worker.config, stored, overrides))
        yield record.key.decode(), record.value, dict(record.headers)


BILLED = tried(status=200, usage=Tokens(5, 0), cost_dollars=5)
FAILOVER = {"llm-kind": "failover", "llm-fallbacks": "spare/priced"} | account(BILLED, outcome="failed")


@pytest.mark.parametrize("is_remembered", [False, True])
@pytest.mark.parametrize("kind", ["response", "error", "chunk", "end"])
def test_nor_does_an_answer_that_is_replayed_from_the_dead_letters(worker, ask, kind, is_remembered):
    spoilt = {"llm-stream": "perhaps"}
    copied = ask() | account(BILLED, outcome="answered")
    records = stream_records("k", CHUNKS[:3], copied)
    if kind in ("chunk", "end"):
        records[0 if kind == "chunk" else -1][2].update(spoilt)
    else:
        records = [
            ("k", anthropic_message() if kind == "response" else OVERLOADED, copied | spoilt | {"llm-kind": kind})
        ]
    first = worker().send(*records)
    later = worker(stored=first.stored if is_remembered else None).send(*replayed(first, **{"llm-stream": b"false"}))
    later.fall_silent(1000)
    assert (first.reasons, only_record(first).cost_dollars, ledger(later)) == (["bad-header"], 5, [])
    assert only_record(first).reason == "bad-header"  # So `milena calls retry` leaves it out.


@pytest.mark.parametrize("is_streamed", [False, True])
def test_an_answer_whose_context_could_not_be_read_gets_its_record_when_it_is_replayed(worker, ask, is_streamed):
    newer = {"llm-context": "v9.e30", "llm-call-id": "c"}
    first = worker().send(*stream_records("k", CHUNKS, newer) if is_streamed else [("k", anthropic_message(), newer)])
    later = worker().send(*replayed(first, **{"llm-context": ask()["llm-context"].encode()}))
    assert (ledger(first), only_record(later).outcome) == ([], "answered")


@pytest.mark.parametrize("is_remembered", [False, True])
def test_a_replayed_failover_is_a_new_call_with_none_of_the_first_ones_cost(worker, ask, is_remembered):
    closed = {"milena.spare.requests": 0, "milena.claude.requests": 0}
    first = worker(limits=closed).send(("k", chat_request(model="assistant"), ask({"llm-job": "night"}) | FAILOVER))
    later = worker(stored=first.stored if is_remembered else None).send(*replayed(first))
    (request,) = later.requests("spare")
    later.send(("k", anthropic_message(), {"llm-context": request.headers["llm-context"]}))
    failed, answered = only_record(first), only_record(later)
    assert (failed.cost_dollars, failed.reason) == (5, "unknown-topic")
    assert (answered.cost_dollars, len(answered.attempts), answered.job) == (1.2, 1, "night")
    assert failed.call_id != answered.call_id == request.headers["llm-call-id"]


def test_a_replayed_request_is_a_new_call(worker):
    headers = {"llm-format": "openai-chat", "llm-to": "claude", "llm-call-id": call_id("default", b"k")}
    first = worker("milena.requests", limits={"milena.claude.requests": 0}).send(("k", chat_request(), headers))
    (request,) = worker("milena.requests").send(*replayed(first)).requests("claude")
    assert headers["llm-call-id"] == only_record(first).call_id != request.headers["llm-call-id"]


def test_a_failover_whose_route_was_unknown_is_the_same_call_when_it_is_replayed(worker, tmp_path):
    (tmp_path / "new.toml").write_text(TOML + "[routes.new]\nrequests = 'new.requests'")
    asked = OfflineWorker(tmp_path / "new.toml", topic="new.requests").send(
        ("k", chat_request(model="assistant"), {"llm-format": "openai-chat"})
    )
    sent = asked.requests("claude")[0].headers
    old = worker()
    old.timestamp = 1
    old.send(("k", chat_request(model="assistant"), {"llm-context": sent["llm-context"]} | FAILOVER))
    later = OfflineWorker(tmp_path / "new.toml").send(*replayed(old))
    later.send(("k", anthropic_message(), {"llm-context": later.requests("spare")[0].headers["llm-context"]}))
    assert (old.reasons, ledger(old)) == (["unknown-route"], [])
    assert (only_record(later).call_id, only_record(later).cost_dollars) == (sent["llm-call-id"], 6.2)


@restarts
@pytest.mark.parametrize("does_end_come", [True, False])
def test_a_stream_that_the_worker_ends_waits_for_its_executors_account(worker, ask, restarting, does_end_come):
    refused, billed = tried(status=503), tried(status=200, usage=Tokens(12, 40), cost_dollars=92)
    *chunks, end = stream_records("k", [*CHUNKS[:3], b"{", *CHUNKS[3:]], ask(stream=True))
    chunks[0][2].update(account(refused))
    end[2].update(account(refused, billed, outcome="answered"))
    served = worker().send(*chunks, restarting=restarting)
    assert not ledger(served)
    served.send(*[end] * (2 * does_end_come), restarting=restarting).fall_silent(301)
    served.fall_silent(1000)
    record = only_record(served)
    assert (record.outcome, record.reason, record.attempts[0]) == ("failed", "invalid-json", refused)
    assert record.cost_dollars == (92 if does_end_come else 9)


@pytest.mark.parametrize(
    ("body", "headers", "expected"),
    [
        (chat_request(AUDIO), {"llm-to": "claude"}, [(None, "loss-denied")]),
        (
            chat_request(AUDIO),
            {"llm-to": "claude/a,claude/b,anthropic"},
            [("claude/a", "loss-denied"), ("claude/b", "loss-denied")],
        ),
        (chat_request(), {}, [(None, "no-target")]),
        (b"{", {}, [(None, "invalid-json")]),
        (chat_request(), {"llm-to": "claude", "llm-job": "x" * 257}, [(None, "bad-header")]),
        (chat_request(AUDIO), {"llm-to": "anthropic", "llm-reply-partition": "1"}, [(None, "loss-denied")]),
        (chat_request(AUDIO), {"llm-to": "anthropic"}, []),
        (chat_request(AUDIO), {"llm-to": "claude", "llm-execute": "false"}, []),
    ],
)
def test_a_rejected_request_is_a_call_unless_it_was_only_to_be_translated(worker, body, headers, expected):
    served = worker("milena.requests").send(("k", body, {"llm-format": "openai-chat"} | headers))
    records = ledger(served)
    assert [(record.target, record.reason) for record in records] == expected
    assert {record.call_id for record in records} <= {answer.headers.get("llm-call-id") for answer in served.answers()}
    for record in records:
        assert (record.outcome, record.status, record.provider, record.cost_dollars) == ("rejected", 400, None, 0)


def test_no_provider_gets_a_call_whose_context_is_too_long_to_tell_its_caller(worker):
    request = ("k", chat_request(model="m" * 800_000), {"llm-format": "openai-chat", "llm-to": "claude/opus"})
    served = worker("milena.requests").send(request)
    assert (len(served.requests("claude")), served.reasons) == (0, ["too-large"])
    assert (only_record(served).outcome, served.answers()[0].headers["llm-status"]) == ("rejected", "413")


def break_once(monkeypatch, name):
    real, faults = pkgutil.resolve_name(f"milena.workers.{name}"), [ZeroDivisionError()]

    def broken(*arguments):
        if faults:
            raise faults.pop()
        return real(*arguments)

    monkeypatch.setattr(f"milena.workers.{name}", broken)


@pytest.mark.uncompiled
@pytest.mark.parametrize(
    ("fault", "to", "forwarded"),
    [
        ("translator.routing.choices_by_target", "claude", 0),
        ("translator.whole_records._for_each_target", "claude/a,claude/b", 0),
        ("translator.publisher.Publisher.report_losses", "claude", 1),
        ("translator.publisher.Publisher.report_losses", "claude/a,claude/b", 1),
    ],
)
def test_after_a_fault_in_milena_each_call_of_a_request_goes_on_or_ends_once(worker, monkeypatch, fault, to, forwarded):
    break_once(monkeypatch, fault)
    served = worker("milena.requests").send(("k", chat_request(seed=1), {"llm-format": "openai-chat", "llm-to": to}))
    ended = len(to.split(",")) - forwarded
    assert (len(served.requests("claude")), len(served.answers()), len(ledger(served))) == (forwarded, ended, ended)
    assert served.reasons == ["internal-error"] * bool(ended)


@pytest.mark.uncompiled
@pytest.mark.parametrize(
    ("fault", "is_streamed", "outcome", "cost"),
    [
        ("translator.partition.resolve_routing", False, "failed", 92),
        ("translator.partition.resolve_routing", True, "failed", 92),
        ("translator.whole_records.count_request_losses", False, "failed", 92),
        ("translator.whole_records.ending_in_result", False, "answered", 92),
        ("calls.ledger.cost_in_dollars", False, "answered", None),
        ("calls.ledger.cost_in_dollars", True, "answered", None),
    ],
)
def test_after_a_fault_in_milena_an_answer_has_one_ending_and_its_record(
    worker, ask, monkeypatch, fault, is_streamed, outcome, cost
):
    copied = ask() | (account(tried(status=200, cost_dollars=cost), outcome="answered") if cost else {})
    break_once(monkeypatch, fault)
    served = worker().send(
        *stream_records("k", CHUNKS, copied) if is_streamed else [("k", anthropic_message(), copied)]
    )
    (answer,), record = served.answers(), only_record(served)
    assert (answer.headers["llm-kind"] == "response") == (outcome == "answered")
    assert (record.outcome, record.cost_dollars) == (outcome, cost)


@pytest.mark.uncompiled
@pytest.mark.parametrize("kind", ["request", "failover", "response", "chunk"])
def test_a_fault_in_reading_its_headers_leaves_no_call_without_an_ending(worker, ask, monkeypatch, kind):
    records = {
        "request": [("k", chat_request(), {"llm-format": "openai-chat", "llm-to": "claude"})],
        "failover": [("k", chat_request(), ask() | FAILOVER)],
        "response": [("k", anthropic_message(), ask())],
        "chunk": stream_records("k", CHUNKS, ask()),
    }
    break_once(monkeypatch, "translator.partition.receive")
    served = worker("milena.requests" if kind == "request" else "milena.responses").send(*records[kind])
    assert [answer.headers["llm-kind"] for answer in served.answers()] == ["error"]
    assert served.reasons == [only_record(served).reason] == ["internal-error"]


def test_a_failover_with_a_header_that_only_requests_have_wrong_still_ends(worker, ask):
    served = worker().send(("k", chat_request(), ask() | FAILOVER | {"llm-deadline": "soon"}))
    assert (len(served.answers()), only_record(served).reason, only_record(served).cost_dollars) == (1, "bad-header", 5)


def test_only_an_executors_answer_to_a_call_is_recorded(worker, ask):
    own = Translator("openai-chat", "anthropic").request(chat_request()).context.encode()
    assert not ledger(worker().send(("k", anthropic_message(), {"llm-context": own})))
    assert not ledger(worker().send(("k", anthropic_message(), ask({"llm-execute": "false"}))))
    assert not ledger(worker("milena.requests").send(("k", anthropic_message(), ask() | {"llm-kind": "response"})))


def test_calls_of_release_0_2_get_ids_of_their_own(worker):
    context = "v1.eyJmb3JtYXQiOiJvcGVuYWktY2hhdCIsInByb3ZpZGVyX21vZGVsIjoibSIsImxvc3NlcyI6WyJzZXR0aW5nIl0sInByb3ZpZGVyIjoiY2xhdWRlIiwiYnJhbmNoIjoiY2xhdWRlL20iLCJyZXBseV9wYXJ0aXRpb24iOjJ9"  # noqa: E501
    one, other = ledger(worker().send(*[("k", anthropic_message(), {"llm-context": context})] * 2))
    assert one.call_id != other.call_id
    assert (one.caller, one.provider, one.cost_dollars, one.total_ms) == ("default", "claude", 9, None)


def test_records_wait_for_a_topic_that_is_missing(worker, ask):
    answers = [(key, anthropic_message("x" * size), ask()) for key, size in (("a", 1), ("b", 1_100_000))]
    before = worker(limits={"milena.calls": 0}).send(*answers, *stream_records("c", CHUNKS, ask()), restarting=True)
    assert (len(before.answers()), before.reasons, ledger(before), before.states.unwritten_records) == (3, [], [], 3)
    after = worker(stored=before.stored).send()
    after.restart()
    after.send()
    assert (len({record.answer for record in ledger(after)}), len(ledger(after)), after.states.unwritten_records) == (
        3,
        3,
        0,
    )


def test_a_long_wait_has_a_short_list_that_still_counts_every_attempt():
    attempts = []
    for number in range(1000):
        add_attempt(
            attempts, tried(status=(503, None)[number % 2], ms=1, usage=Tokens(1, 0) if number == 500 else None)
        )
    assert len(attempts) <= 17
    assert [sum(each.times for each in attempts), sum(each.ms for each in attempts)] == [1000, 1000]
    assert [each.times for each in attempts if each.usage] == [1]


def scrape_of(worker, *batches):
    metrics = Metrics(["default"], [], ledger=LedgerMetrics(worker.config))
    for stats in batches:
        metrics.committed(stats, 0.1)
    return asyncio.run(metrics.render())


def test_the_metrics_are_the_ledgers_sums_and_start_at_zero(worker, ask):
    served = worker().send(
        ("a", anthropic_message(), ask()),
        *stream_records("b", CHUNKS[:3], ask(stream=True)),
        ("c", anthropic_message(), ask({"llm-to": "spare/new"}, to="spare")),
        ("d", OVERLOADED, ask() | {"llm-status": "529"}),
    )
    scrape, opus = scrape_of(served, *served.committed_stats), {"gen_ai_request_model": "opus", "caller": "default"}
    counts = [
        summed(scrape, "milena_calls_total", outcome=outcome, **opus) for outcome in ("answered", "cut", "failed")
    ]
    assert counts == [1, 1, 1]
    assert summed(scrape, "milena_cost_dollars_total") == sum(each.cost_dollars or 0 for each in ledger(served)) == 18
    assert summed(scrape, "milena_call_tokens_total", type="input") == 36
    assert summed(scrape, "milena_unpriced_calls_total", gen_ai_request_model="new") == 1
    assert summed(scrape, "milena_call_duration_seconds_sum", **opus) == 0.9
    assert summed(scrape, "milena_call_first_token_seconds_count") == 1

    def series(text):
        return {(each.name, *each.labels.values()) for each in samples(text) if opus.items() <= each.labels.items()}

    assert series(scrape) == series(scrape_of(served))


def test_traffic_cannot_add_series_without_bound(worker, ask):
    served = worker().send(("a", anthropic_message(), ask()))
    record, stats = only_record(served), served.committed_stats[0]
    stats.calls = [CallRecord.decode(record.encode()) for _ in range(3000)]
    for number, each in enumerate(stats.calls):
        each.caller, each.provider_model = f"caller-{number % 60}", f"model-{number // 60}"
    scrape = scrape_of(served, stats)
    assert summed(scrape, "milena_calls_total") == 3000
    assert len([each for each in samples(scrape) if each.name == "milena_cost_dollars_total"]) <= MAX_GROUPS + 1
