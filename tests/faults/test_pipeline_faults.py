"""The short form of the pipeline's fault run, and that its verdict can fail."""

import pytest

from milena.topics.ledger import CallRecord, Tokens
from tests.faults.pipeline.books import audit
from tests.faults.pipeline.events import judge_events
from tests.faults.pipeline.run import KINDS, plan, run
from tests.faults.pipeline.verdict import gather, judge
from tests.support.billing_provider import Charge, answer_to, prompt_of
from tests.support.kafka import Record
from tests.topics.samples import chat_response
from tests.workers.translator.traffic import encode

CALL = prompt_of(1)
RIGHT, WRONG, ERROR = answer_to(CALL), "Something else.", None


@pytest.mark.kafka
@pytest.mark.slow
@pytest.mark.end_to_end
def test_every_kind_of_fault_once_ends_each_call_once_and_bills_none_twice(tmp_path, caplog):
    caplog.set_level("CRITICAL", "aiokafka")  # It logs each connection that a stopped broker refuses.
    shorter = "kafka.session.timeout.ms = 6000\nkafka.request.timeout.ms = 10000"
    figures, violations = run(tmp_path, seed=0, calls=1200, events=300, faults=KINDS, longest=3, settings=shorter)
    assert not violations
    assert figures["calls"] >= 1500
    assert figures["events"] >= 300
    assert figures["dollars in the ledger"] == pytest.approx(figures["dollars billed"])
    assert figures["dollars billed"] > 0


def test_a_plan_follows_from_its_seed_and_has_every_kind_before_any_comes_again():
    faults = [str(fault) for step in plan(3, 100, 12) for fault in step]
    assert len(faults) == 100
    assert len(set(faults[:KINDS])) == KINDS
    assert any({"executor", "broker"} <= {fault.part for fault in step} for step in plan(3, 100, 12))
    assert plan(3, 100, 12) == plan(3, 100, 12) != plan(4, 100, 12)


@pytest.mark.parametrize(
    ("endings", "charges", "violations"),
    [
        ([(RIGHT, 51)], [("a", 50)], []),
        ([], [("a", 50)], ["no ending"]),
        ([(RIGHT, 51), (RIGHT, 52)], [("a", 50)], ["second ending"]),
        ([(WRONG, 51)], [("a", 50)], ["wrong text"]),
        ([(ERROR, 110)], [], ["batch error"]),
        ([(ERROR, 110)], [("a", 99.8)], []),
        ([(ERROR, 110)], [("b", 99.8)], ["batch error"]),
        ([(RIGHT, 111)], [("a", 99.8), ("b", 110)], []),
        ([(RIGHT, 111)], [("a", 99.8), ("b", 109), ("b", 110)], ["second bill"]),
        ([(RIGHT, 111)], [("a", 50), ("b", 110)], ["second bill"]),
        ([(RIGHT, 99.9)], [("a", 99), ("b", 110)], ["second bill"]),
    ],
)
def test_only_the_crash_of_the_executor_that_had_a_call_under_way_excuses_anything(endings, charges, violations):
    def answer(text, at):
        body, kind = (chat_response({"content": text}), "response") if text else ({"error": {}}, "error")
        return Record("out", 0, 0, b"key", encode(body), {"llm-kind": kind}, 1000 * at)

    request = Record("in", 0, 0, b"key", CALL.encode(), {})
    bill = [Charge(CALL, key, at, at + 0.5) for key, at in charges]
    calls = gather([request], [answer(*ending) for ending in endings], bill, {CALL})
    assert judge(calls, crashes=[("a", 100, 100)])[1] == [(CALL, what) for what in violations]


@pytest.mark.parametrize(
    ("records", "charges", "violations"),
    [
        ([("answered", 9, 0.5)], 1, []),
        ([("answered", 9, 0.5)], 2, []),
        ([], 1, ["no record"]),
        ([("answered", 9, 0.5), ("failed", 0, 0)], 1, ["second record"]),
        ([("answered", 8, 0.5)], 1, ["wrong record"]),
        ([("answered", 9, None)], 1, ["wrong record"]),
        ([("answered", 9, 1.5)], 2, ["wrong record"]),
        ([("cut", 9, 0.5)], 1, ["wrong record"]),
    ],
)
def test_the_ledger_may_fall_short_of_the_bill_only_for_a_charge_that_bought_no_answer(records, charges, violations):
    def written(outcome, tokens, dollars):
        record = CallRecord(call_id="c", caller="d", route="d", outcome=outcome, received_at="", request="in/0/0")
        record.usage, record.cost_dollars = Tokens(tokens, 0), dollars
        return Record("calls", 0, 0, b"c", record.encode(), {})

    requests = [Record("in", 0, 0, b"key", CALL.encode(), {})]
    answer = Record("out", 0, 0, b"key", encode(chat_response({"content": RIGHT})), {"llm-kind": "response"})
    calls = gather(requests, [answer], [Charge(CALL, "a", 0, 1, (9, 0, 0.5))] * charges, {CALL})
    assert audit(requests, [written(*each) for each in records], calls)[1] == [(CALL, what) for what in violations]


@pytest.mark.parametrize(
    ("came", "result", "requests", "violations"),
    [
        ("12", RIGHT, 2, []),
        ("2", RIGHT, 2, ["lost"]),
        ("112", RIGHT, 2, ["repeated"]),
        ("21", RIGHT, 2, ["out of order"]),
        ("12", WRONG, 2, ["wrong result"]),
        ("12", RIGHT, 3, ["asked again"]),
    ],
)
def test_the_verdict_on_events_can_fail(came, result, requests, violations):
    def records(numbers, **results):
        values = {"1": encode({"calls": [CALL, CALL], "asks": True, **results}), "2": None}
        return [Record("events", 0, 0, b"key", values[number], {"number": number}) for number in numbers]

    asked = [Record("in", 0, 0, b"key", CALL.encode(), {})] * requests
    found = judge_events(records("12"), records(came, first=RIGHT, second=result), asked)
    assert [what for _, what in found] == violations
