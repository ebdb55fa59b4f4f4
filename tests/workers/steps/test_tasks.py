"""A step's tasks, on topics in memory."""

import json
import random
import time
from collections import defaultdict
from pathlib import Path

import pytest

from milena.topics.exceptions import SetupError
from milena.topics.kafka.records import Partition, hash_key
from milena.topics.kafka.transactional import GroupOffset
from milena.topics.reports import original_headers
from milena.workers.steps import queues, stored
from milena.workers.translator.driver.changelog_topic import StaleChangelog
from tests.workers.steps.simulation import Simulation, step_table

ANSWERS = "milena.steps.triage.answers"
NUMBER = "schema = {type = 'object', properties = {n = {type = 'integer', minimum = 5}}, required = ['n']}"
EMBEDDINGS = 'operation = "embeddings"'


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    made = []

    def make(toml=None, **cluster):
        made.append(Simulation(tmp_path, monkeypatch, toml or step_table(), **cluster))
        return made[-1]

    yield make
    made[0].close()


def send(simulation, *events, partition=None):
    """Each event is its key and its text."""
    for key, text in events:
        simulation.produce("tickets", key, {"text": text}, partition=partition)
    return simulation.settle()


def texts(simulation, topic="triaged"):
    return [value and value["text"] for value in simulation.values(topic)]


def by_key(records):
    found = defaultdict(list)
    for record in records:
        found[record.key].append(record.value and json.loads(record.value))
    return found


@pytest.mark.parametrize("seed", range(4))
def test_chained_steps_give_each_event_once_and_in_order_through_crashes_and_growing_topics(simulate, seed):
    chance = random.Random(seed)
    toml = step_table(more="when = 'event.n % 5'\nevents_in_hand = 20")
    toml += step_table("embed", "triaged", "done", EMBEDDINGS + "\nevents_per_call = 4")
    toml += step_table("beside", "tickets", "other")
    simulation = simulate(toml, widths={"tickets": 5, "triaged": 3})
    expected, beside, sent = defaultdict(list), defaultdict(list), 0
    while sent < 250:
        for _ in range(chance.randrange(6)):
            key, event, sent = f"k{chance.randrange(12)}".encode(), {"n": sent, "text": f"t{sent}"}, sent + 1
            is_tombstone = chance.random() < 0.1
            simulation.produce("tickets", key, None if is_tombstone else event)
            result = {"triage": event["text"].upper()} if event["n"] % 5 else {}
            expected[key].append(None if is_tombstone else event | result | {"embed": [len(event["text"])]})
            beside[key].append(None if is_tombstone else event | {"beside": event["text"].upper()})
        for call in chance.sample(simulation.calls, len(simulation.calls) // 3):
            for _ in range(chance.choice((1, 1, 2))):
                call.answer()
        simulation.turn(chance.choice((1, 500, 1 << 20)), chance.choice((1, 7)), commits=chance.random() > 0.15)
        if 100 < sent < 110 and simulation.widths["done"] == 2:
            own = ["milena.changelog", *simulation.config.steps_by_answers]
            simulation.widths.update(dict.fromkeys([*own, "triaged", "done"], 7))
            simulation.crash()
    simulation.answer_all()

    assert by_key(simulation.records("done")) == expected
    assert by_key(simulation.records("other")) == beside
    assert set(simulation.asked.values()) == {1}
    assert not simulation.letters
    assert not simulation.steps.table.data
    assert {(load.events, load.bytes) for load in simulation.steps.table.loads.values()} == {(0, 0)}
    assert {key[:1] for entries in simulation.changelog.values() for key in entries} == {b"i", b"s"}
    for number in range(5):
        assert simulation.group["tickets", number].offset == len(simulation.logs["tickets", number])


def test_calls_of_one_key_run_together_and_a_slow_key_holds_up_no_other(simulate):
    simulation = send(simulate(), ("a", "1"), ("a", "2"), ("b", "3"), (None, "4"), (None, "5"), partition=0)
    for text in "235":
        simulation.call(text).answer()
    assert texts(simulation.settle()) == ["3", "5"]
    assert simulation.group["tickets", 0].offset == 0
    assert texts(simulation.answer_all()) == ["3", "5", "1", "2", "4"]


def test_an_output_keeps_its_key_and_headers_which_steer_nothing_and_goes_where_java_puts_its_key(simulate):
    simulation = simulate(widths={"triaged": 7})
    headers = {"llm-to": "gemini", "llm-reply-partition": "1", "llm-caller": "boss", "trace": "t"}
    simulation.produce("tickets", "key", {"text": "hi"}, headers, partition=0)
    assert simulation.settle().calls[0].headers == {
        "llm-format": b"ir",
        "llm-operation": b"chat",
        "llm-to": b"local/m",
        "llm-job": b"triage",
        "llm-reply-partition": b"0",
    }
    (output,) = simulation.answer_all().logs["triaged", hash_key(b"key") % 7]
    assert (output.key, output.packed_headers) == (b"key", simulation.records("tickets")[0].packed_headers)


@pytest.mark.parametrize("bound", ["events", "bytes"])
def test_at_the_bound_events_stay_in_kafka_and_answers_go_on(simulate, monkeypatch, bound):
    monkeypatch.setattr(queues, "BYTES_IN_HAND", 40 if bound == "bytes" else 1 << 20)
    simulation = simulate(step_table(more="events_in_hand = 3" if bound == "events" else ""))
    send(simulation, *((f"k{number}", str(number)) for number in range(9)))
    assert len(simulation.calls) == 3
    simulation.calls[1].answer()
    assert (len(texts(simulation.settle())), len(simulation.calls)) == (1, 3)
    assert len(texts(simulation.answer_all())) == 9


@pytest.mark.parametrize("bound", ["events", "bytes"])
@pytest.mark.parametrize("other_partition", [1, 2])
def test_a_hot_key_behind_a_slow_event_leaves_room_for_other_partitions(simulate, monkeypatch, bound, other_partition):
    monkeypatch.setattr(queues, "BYTES_IN_HAND", 1000 if bound == "bytes" else 1 << 20)
    simulation = simulate(step_table(more="events_in_hand = 40" if bound == "events" else ""), widths={"tickets": 3})
    send(simulation, ("cold", "y")).calls[0].answer("k")
    send(simulation, *(("hot", str(number)) for number in range(60)), partition=0)
    for call in simulation.calls[1:]:
        call.answer("k")
    assert "x" in [call.text for call in send(simulation, ("cold", "x"), partition=other_partition).calls]


@pytest.mark.parametrize("operation", ["chat", "embeddings"])
def test_room_is_kept_for_the_results_that_will_wait_for_their_turn(simulate, monkeypatch, operation):
    monkeypatch.setattr(queues, "BYTES_IN_HAND", 500_000)
    simulation = simulate(step_table(more=f'operation = "{operation}"'))
    if operation == "chat":  # Only an answer shows how long they are.
        send(simulation, ("a", "first")).calls[0].answer("x" * 20_000)
    send(simulation, *(("a", str(number)) for number in range(50)))
    assert 15 < sum(len(call.texts) for call in simulation.calls) < 25
    before = simulation.asked.total()
    send(simulation, *((f"k{number}", "alone") for number in range(50)), partition=1 - hash_key(b"a") % 2)
    assert simulation.asked.total() == before + 50


def test_a_backlog_shares_the_room_with_the_other_partitions(simulate):
    simulation = simulate(step_table(more="events_in_hand = 40"))
    for partition, letter in enumerate("ab"):
        send(simulation, *((letter, f"{letter}{number}") for number in range(150)), partition=partition)
    for _ in range(80):
        simulation.calls[0].answer()
        simulation.turn()
    assert 15 < sum(call.text[0] == "b" for call in simulation.calls) < 25


def test_a_long_queue_is_written_over_several_transactions(simulate):
    simulation = send(simulate(), *(("a", str(number)) for number in range(30)))
    for call in simulation.calls[1:]:
        call.answer()
    simulation.settle().calls[0].answer()
    simulation.turn(room=600)
    assert 0 < len(texts(simulation)) < 30
    simulation.crash()
    assert texts(simulation.settle()) == [str(number) for number in range(30)]


def test_a_failed_event_is_one_dead_letter_as_it_came_and_its_key_goes_on(simulate):
    simulation = simulate()
    for value in (b"[1]", b"", {"other": 1}, {"text": "refused"}, {"text": "forbidden"}, {"text": "good"}):
        simulation.produce("tickets", "a", value, {"trace": "t"})
    simulation.settle().call("good").answer()
    simulation.call("refused").fail(400)
    simulation.call("forbidden").fail(403, **{"llm-rejected": "not-allowed"})
    assert texts(simulation.settle()) == ["good"]
    codes = ["not-an-object", "invalid-json", "missing-member", "provider-refused", "not-allowed"]
    assert [(letter.code, letter.route, letter.offset) for letter in simulation.letters] == [
        (code, "triage", offset) for offset, code in enumerate(codes)
    ]
    assert ["the cause" in letter.message for letter in simulation.letters[3:]] == [False, True]
    for letter, event in zip(simulation.records("milena.dead-letters"), simulation.records("tickets"), strict=False):
        assert (letter.key, letter.value, original_headers(letter.headers)) == (event.key, event.value, event.headers)


def test_repairs_are_counted_across_a_crash_and_keep_the_events_place(simulate):
    simulation = send(simulate(step_table(more=NUMBER)), ("a", "mended"), ("a", "hopeless"), ("a", "good"))
    simulation.call("good").answer('{"n": 5}')
    for mended in ('{"n": 1}', '{"n": 2}', '{"n": 6}'):
        simulation.call("mended").answer(mended)
        simulation.call("hopeless").answer('{"n": 1}')
        simulation.settle().crash()
    assert [value["triage"] for value in simulation.values()] == [{"n": 6}, {"n": 5}]
    assert ([letter.code for letter in simulation.letters], simulation.counts["repairs"]) == (["answer-invalid"], 4)


def test_a_refused_batch_is_halved_until_the_event_at_fault_is_alone(simulate):
    simulation = send(simulate(step_table(more=EMBEDDINGS)), *(("a", text) for text in "abcXefg"))
    assert [call.texts for call in simulation.calls] == [list("abcXefg")]
    while simulation.calls:
        call = simulation.calls[-1]
        call.fail(400) if "X" in call.texts else call.answer()
        simulation.settle().crash()
    assert texts(simulation) == list("abcefg")
    assert [letter.offset for letter in simulation.letters] == [3]


def test_a_cancelled_batch_is_not_asked_for_again(simulate):
    simulation = send(simulate(step_table(more=EMBEDDINGS)), ("a", "1"), ("a", "2"))
    simulation.calls[0].fail(400, **{"llm-rejected": "cancelled"})
    assert ([letter.code for letter in simulation.settle().letters], simulation.calls) == (["cancelled"] * 2, [])


def test_an_answer_that_was_cut_on_its_way_is_asked_for_again_as_a_repair(simulate):
    simulation = send(simulate(step_table(more="repairs = 1")), ("a", "1"))
    for _ in range(2):
        simulation.call("1").fail(500, **{"llm-outcome": "cut"})
        simulation.settle()
    assert ([letter.code for letter in simulation.letters], simulation.counts["repairs"]) == (["answer-cut"], 1)


@pytest.mark.parametrize(
    ("small_topic", "size", "code", "calls"),
    [
        ("triaged", 9000, "output-too-large", 0),
        ("triaged", 5000, "output-too-large", 1),
        ("milena.steps.triage.requests", 9000, "too-large", 0),
        ("milena.changelog", 9000, "too-large", 0),
    ],
)
def test_what_is_too_large_is_a_dead_letter_and_is_not_paid_for_if_that_is_known(
    simulate, small_topic, size, code, calls
):
    simulation = send(simulate(limits={small_topic: 8000}), ("a", "x" * size), ("a", "small")).answer_all()
    assert (texts(simulation), [letter.code for letter in simulation.letters]) == (["small"], [code])
    assert simulation.asked.total() == calls + 1


def test_a_compacted_output_keeps_each_key_in_its_partition_and_takes_no_event_without_one(simulate):
    keys = [f"k{number}" for number in range(8)]
    simulation = send(simulate(compacted=["triaged"]), *((key, "old") for key in [*keys, None])).answer_all()
    simulation.widths["triaged"] = 5
    simulation.crash()
    send(simulation, *((key, "new") for key in keys)).answer_all()
    assert sum(len(simulation.logs["triaged", number]) for number in range(2)) == 16
    assert [letter.code for letter in simulation.letters] == ["missing-key"]


def test_events_wait_while_their_output_is_missing(simulate):
    simulation = send(simulate(), ("a", "1"))
    simulation.limits["triaged"] = 0
    send(simulation, ("a", "2")).answer_all()
    assert (texts(simulation), simulation.letters, simulation.asked.total()) == ([], [], 1)
    del simulation.limits["triaged"]
    assert texts(simulation.answer_all()) == ["1", "2"]


def test_an_added_partition_waits_for_the_events_that_its_keys_left_behind(simulate):
    simulation = send(simulate(), ("a", "before"), partition=0)
    simulation.widths["tickets"] = 4
    send(simulation, ("a", "after"), partition=3)
    simulation.crash()
    assert [call.text for call in simulation.settle().calls] == ["before"]
    assert texts(simulation.answer_all()) == ["before", "after"]


@pytest.mark.parametrize("owners_of_the_second", [2, 3])
def test_steps_that_share_an_input_each_wait_only_for_their_own_events_when_it_grows(simulate, owners_of_the_second):
    simulation = simulate(widths={"tickets": 3}).settle()
    simulation.widths.update(dict.fromkeys(["milena.changelog", "milena.steps.slow.answers"], owners_of_the_second))
    simulation.configure(step_table() + step_table("slow", output="slowly"))
    send(simulation, ("a", "before"), partition=2)
    next(call for call in simulation.calls if call.step == "triage").answer()
    simulation.settle().widths["tickets"] = 6
    send(simulation, ("a", "after"), partition=5).crash()
    calls = [(call.step, call.text) for call in simulation.settle().calls]
    assert calls == [("slow", "before"), ("triage", "after")]
    assert texts(simulation.answer_all(), "slowly") == ["before", "after"]


@pytest.mark.parametrize("more", ["", EMBEDDINGS + "\nevents_per_call = 1"])
def test_a_renamed_step_goes_on_where_it_was_also_if_the_name_comes_back(simulate, more):
    simulation = simulate(step_table(more=more))
    for turn, name in enumerate(["sort", "triage", "third"]):
        for partition in range(2):
            send(simulation, *((f"k{partition}", f"{turn}{partition}{each}") for each in "abc"), partition=partition)
            simulation.call(f"{turn}{partition}a").answer()
            simulation.call(f"{turn}{partition}c").answer()
        simulation.turn(room=1)
        simulation.configure(step_table(name, more=more))
        simulation.turn(commits=False)
        simulation.turn(room=1)
        simulation.crash()
        assert {call.text for call in simulation.settle().calls} == {f"{turn}0b", f"{turn}1b"}
        simulation.answer_all()
    assert simulation.asked.total() == 18
    for key, values in by_key(simulation.records("triaged")).items():
        assert [value["text"] for value in values] == [f"{turn}{key[1:].decode()}{x}" for turn in "012" for x in "abc"]
    assert {topic for (topic, _), entries in simulation.changelog.items() if entries} == {"milena.steps.third.answers"}


def test_a_step_that_is_renamed_twice_keeps_the_calls_of_both_names(simulate):
    simulation = send(simulate(), ("a", "1"))
    simulation.configure(step_table("sort"))
    send(simulation, ("a", "2")).configure(step_table("third"))
    assert texts(send(simulation, ("a", "3")).answer_all()) == ["1", "2", "3"]
    assert simulation.asked == {("triage", "1"): 1, ("sort", "2"): 1, ("third", "3"): 1}


@pytest.mark.parametrize("has_moved", [False, True])
def test_a_renamed_step_gives_up_its_calls_if_its_former_topics_have_been_deleted(simulate, has_moved):
    simulation = send(simulate(), ("a", "1"))
    if has_moved:
        simulation.configure(step_table("sort"))
        simulation.settle()
    simulation.widths[ANSWERS], simulation.calls = 0, []
    simulation.configure(step_table("sort"))
    assert texts(send(simulation, ("a", "2")).answer_all()) == ["2"]
    assert [letter.code for letter in simulation.letters] == ["no-answer"]
    assert simulation.asked == {("triage", "1"): 1, ("sort", "2"): 1}


def test_a_step_that_is_paused_finishes_its_events_and_is_renamed_with_no_second_call(simulate):
    simulation = send(simulate(), ("a", "1"))
    simulation.configure(step_table(more="events_in_hand = 0"))
    assert texts(send(simulation, ("a", "2")).answer_all()) == ["1"]
    simulation.configure(step_table("sort"))
    assert texts(simulation.settle().answer_all()) == ["1", "2"]
    assert simulation.asked.total() == 2


def test_a_renamed_step_must_have_a_task_for_each_share_of_its_input(simulate):
    simulation = simulate(widths={"milena.steps.sort.answers": 1}).settle()
    with pytest.raises(SetupError, match=r"sort\.answers needs 2 partitions"):
        simulation.configure(step_table("sort"))


def test_events_in_hand_outlast_their_steps_removal_and_follow_its_edits(simulate):
    simulation = send(simulate(), ("a", "1"), ("a", "2"))
    simulation.call("2").answer()
    simulation.settle().configure(step_table("another", "elsewhere", "nowhere"))
    simulation.settle().configure(step_table(source="moved", output="newer", more=EMBEDDINGS))
    simulation.produce("moved", "b", {"text": "333"}, partition=1)
    simulation.produce("tickets", "a", {"text": "unread"})
    assert by_key(simulation.answer_all().records("newer")) == {
        b"a": [{"text": "1", "triage": [1]}, {"text": "2", "triage": "2"}],
        b"b": [{"text": "333", "triage": [3]}],
    }


def test_a_new_step_starts_at_the_beginning_of_a_shared_input_or_where_an_operator_says(simulate):
    simulation = send(simulate(), ("a", "1"), ("a", "2"), partition=1).answer_all()
    simulation.configure(step_table() + step_table("second", output="seconds"))
    assert texts(simulation.answer_all(), "seconds") == ["1", "2"]
    simulation.group["tickets", 1] = GroupOffset(1, "")
    simulation.configure(step_table("third", output="thirds"))
    assert texts(simulation.answer_all(), "thirds") == ["2"]


def test_an_event_whose_answer_cannot_come_is_given_up(simulate, monkeypatch):
    simulation = send(simulate(), ("a", "lost"), ("a", "next"))
    simulation.call("next").answer()
    now, moment = time.time(), time.monotonic()

    def letters_after(days):
        monkeypatch.setattr(time, "time", lambda: now + days * 24 * 3600)
        monkeypatch.setattr(time, "monotonic", lambda: moment + days * 24 * 3600)
        return [letter.code for letter in simulation.settle().letters]

    for days, letters in ((7.9, []), (8.1, ["no-answer"])):
        assert not letters_after(days)  # The answers have not been read up to this time.
        for task in simulation.tasks:
            task.cursor.advance(*[task.cursor.position] * 3, time.monotonic())
        assert letters_after(days + 0.01) == letters
    assert texts(simulation) == ["next"]


def test_a_changelog_that_is_behind_the_groups_offset_is_not_believed(simulate):
    simulation = simulate().settle()
    earlier = dict(simulation.changelog[ANSWERS, 0])
    send(simulation, ("a", "1"), partition=0)
    simulation.changelog[ANSWERS, 0] = earlier
    with pytest.raises(StaleChangelog):
        simulation.crash()


def test_a_step_whose_changelog_is_lost_goes_on_from_the_groups_offsets(simulate):
    simulation = send(simulate(), ("a", "1"), partition=1).answer_all()
    simulation.changelog.clear()
    simulation.crash()
    assert texts(send(simulation, ("a", "2"), partition=1).answer_all()) == ["1", "2"]


def test_the_state_that_version_1_stored_is_finished(simulate):
    sample = json.loads(Path(__file__).with_name("changelog-v1.json").read_text())
    simulation = simulate()
    simulation.changelog[ANSWERS, 0] = {bytes.fromhex(key): bytes.fromhex(value) for key, value in sample.items()}
    for text in ("first", "second", None, "unread"):
        simulation.produce("tickets", "a", text and {"text": text}, partition=0)
    simulation.produce(ANSWERS, "the answer that has been read", b"", partition=0)
    simulation.crash()
    (unread,) = simulation.settle().calls
    unread.answer()
    unread.key, unread.text = next(stored.read_events(simulation.changelog[ANSWERS, 0])).call.key, "first"
    unread.answer()
    results = [value and value["triage"] for value in simulation.settle().values()]
    assert results == ["FIRST", "SECOND", None, "UNREAD"]


def test_the_state_of_a_later_release_is_refused():
    with pytest.raises(SetupError, match="version 2"):
        stored.read_position({b"it/0": b"\2"}, Partition("t", 0))
