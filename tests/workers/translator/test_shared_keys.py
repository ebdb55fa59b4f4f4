"""Tails, retries and keep-alives: a piece of an answer never passes for the whole, and no two answers are joined."""

import random

import pytest

from tests.workers.translator.offline_worker import OfflineWorker
from tests.workers.translator.outputs import by_key, heard
from tests.workers.translator.traffic import (
    anthropic_message,
    anthropic_stream,
    bedrock_stream,
    chat_stream,
    stream_records,
)

FROM_CHAT = {"llm-format": "openai-chat", "llm-to": "openai-chat"}
FROM_ANTHROPIC = FROM_CHAT | {"llm-format": "anthropic"}
FROM_BEDROCK = FROM_CHAT | {"llm-format": "bedrock"}
WARNING = stream_records("s", chat_stream("s", ["Do NOT ", "delete the database."]), FROM_CHAT, numbered=False)
YES, NO = ["Yes, ", "you may ", "pay it."], ["No, ", "do not ", "send money."]

restarts = pytest.mark.parametrize("restarting", [False, True], ids=["one worker", "a worker a record"])


def bedrock(pieces, **options):
    return stream_records("s", bedrock_stream(pieces), FROM_BEDROCK, **options)


def heard_by(worker):
    return heard(by_key(worker.answers())["s"])


def crowd_out(worker):
    """As many other answers, and as much time, as make a worker forget a stream that ended well."""
    worker.send(*((f"other {number}", anthropic_message(), FROM_ANTHROPIC) for number in range(5001)))
    worker.fall_silent(24 * 3600)
    worker.restart()


def test_a_failed_stream_is_remembered_until_its_sender_ends_it():
    worker = OfflineWorker().send(*WARNING[:2])
    worker.fall_silent(300)
    crowd_out(worker)
    worker.send(*WARNING[2:])
    assert heard_by(worker) == [("timeout", "Do NOT ")]
    worker.fall_silent(1000)
    assert worker.stored == {}


@pytest.mark.parametrize("streamed", [True, False])
def test_the_tail_of_an_attempt_that_was_retried_stays_out_however_late(streamed):
    headers = FROM_CHAT | {"llm-attempt": "1"}
    if streamed:
        retry = stream_records("s", chat_stream("r", ["Keep it."]), headers, numbered=False)
    else:
        retry = [("s", anthropic_message(), headers | FROM_ANTHROPIC)]
    worker = OfflineWorker().send(*WARNING[:2], *retry)
    crowd_out(worker)
    worker.send(*WARNING[2:])
    assert not any(b"delete" in record.value for record in worker.answers())


def test_the_tail_of_an_answer_that_found_its_key_in_use_stays_out_however_late():
    worker = OfflineWorker().send(*bedrock(YES)[:2], *WARNING[:2], *bedrock(YES)[2:])
    crowd_out(worker)
    worker.send(*WARNING[2:])
    assert heard_by(worker) == [("complete", "".join(YES))]
    worker.fall_silent(1000)
    assert worker.stored == {}


def test_a_stream_without_its_formats_opening_event_has_a_gap():
    records = stream_records("s", anthropic_stream("s", ["delete it."])[1:], FROM_ANTHROPIC, numbered=False)
    worker = OfflineWorker().send(*records)
    assert (heard_by(worker), worker.reasons[0]) == ([("gap", "")], "gap")


@restarts
def test_a_retry_with_the_same_first_chunk_is_not_spliced_on(restarting):
    worker = OfflineWorker().send(*bedrock(YES)[:3], *bedrock(NO), restarting=restarting)
    assert heard_by(worker) == [("cut", "Yes, you may "), ("complete", "No, do not send money.")]


@restarts
def test_each_answer_under_a_conversations_key_is_heard(restarting):
    turns = [YES, NO, NO[:2], [*NO[:2], "ask."]]
    worker = OfflineWorker().send(*(record for turn in turns for record in bedrock(turn)), restarting=restarting)
    assert (heard_by(worker), worker.reasons) == ([("complete", "".join(turn)) for turn in turns], [])
    assert list(worker.stored) == [b"hs"]


@restarts
def test_a_retry_goes_on_where_the_same_chunks_had_timed_out(restarting):
    worker = OfflineWorker().send(*bedrock(YES)[:2])
    worker.fall_silent(300)
    worker.send(*bedrock(YES), restarting=restarting)
    assert heard_by(worker) == [("timeout", "Yes, "), ("complete", "Yes, you may pay it.")]


def test_a_retry_whose_first_chunk_is_lost_is_not_spliced_on():
    assert heard_by(OfflineWorker().send(*bedrock(YES)[:3], *bedrock(NO)[1:])) == [("gap", "Yes, you may ")]


def test_unnumbered_answers_that_follow_each_other_under_one_key_are_both_heard():
    worker = OfflineWorker().send(*bedrock(YES, numbered=False), *bedrock(NO, numbered=False))
    assert heard_by(worker) == [("complete", "".join(YES)), ("complete", "".join(NO))]


def test_an_unnumbered_retry_is_not_spliced_on():
    worker = OfflineWorker().send(*bedrock(YES, numbered=False)[:3], *bedrock(NO, numbered=False))
    assert ("complete", "Yes, you may No, do not send money.") not in heard_by(worker)
    assert heard_by(worker)[0][0] != "complete"


def test_an_answer_that_differs_only_after_all_that_can_be_held_ends_in_an_error():
    same = ["x" * 50_000] * 30
    worker = OfflineWorker().send(*bedrock([*same, "yes"]), *bedrock([*same, "no"]))
    assert [outcome for outcome, _ in heard_by(worker)] == ["complete", "gap"]


@pytest.mark.parametrize("seed", range(40))
def test_whatever_two_answers_share_the_last_is_heard_whole_and_nothing_else_is_complete(seed):
    chance = random.Random(seed)
    shared = [f"{number} " for number in range(chance.randrange(12))]
    first, second = ([*shared, *(f"{name}{n} " for n in range(chance.randrange(1, 9)))] for name in "ab")
    repeated = bedrock(second)[: chance.randrange(1, len(second))] if len(second) > 1 else []
    records = [*bedrock(first)[: chance.randrange(1, len(first) + 6)], *repeated, *bedrock(second)]
    answers = heard_by(OfflineWorker().send(*records, restarting=seed % 2))
    assert answers[-1] == ("complete", "".join(second))
    assert all(outcome == "cut" or text == "".join(first) for outcome, text in answers[:-1])


@restarts
@pytest.mark.parametrize("numbered", [True, False])
@pytest.mark.parametrize("headers", [FROM_ANTHROPIC, {"llm-to": "openai-chat"}], ids=["named", "detected"])
def test_keep_alives_anywhere_in_a_stream_change_nothing(headers, numbered, restarting):
    keep_alives = [None, b"", b" \r\n", b": keep-alive"]
    chunks = [value for chunk in anthropic_stream("s", YES) for value in (*keep_alives, chunk)] + keep_alives
    worker = OfflineWorker().send(*stream_records("s", chunks, headers, numbered), restarting=restarting)
    assert (heard_by(worker), worker.reasons) == ([("complete", "".join(YES))], [])
