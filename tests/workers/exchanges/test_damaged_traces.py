"""Random calls are damaged as tracers damage them. What is trained is then the call that was made, or nothing."""

import json
from copy import deepcopy
from itertools import count
from random import Random

import pytest

from milena.workers.exchanges.exchange import Exchange
from tests.workers.exchanges.tracers import SCHEMA, TOOLS, TRACERS, TracedCall, Turn, chat_turns
from tests.workers.files.support import jsonl, read, save, translate

ROUNDS = 60
IMAGE = "iVBORw0KGgo="
REFERENCES = ("", "@@@langfuseMedia:type=image/png|id=a1|source=bytes@@@", "mlflow-attachment://0badf00d-1?size=8")


def random_call(random, name):
    numbers = count()

    def step():
        names = [random.choice(TOOLS)["name"] for _ in range(random.randint(1, 3))]
        calls = [{"id": f"id{(n := next(numbers))}", "name": name, "arguments": {"stop": f"S{n}"}} for name in names]
        return Turn("assistant", random.choice(("", "Looking.")), calls=calls)

    turns = [Turn("user", name, random.choice((None, IMAGE)))]
    for _ in range(random.randint(1, 3)):
        asked = step()
        results = [call | {"text": f"At {call['arguments']['stop']}."} for call in asked.calls]
        turns += [asked, Turn("tool", results=results)]
        if random.random() < 0.4:
            turns += [Turn("assistant", "Anything else?"), Turn("user", "Yes.")]
    answer = random.choice((step(), Turn("assistant", "Done.")))
    return TracedCall(turns, answer, "tool_calls" if answer.calls else "stop")


def steps_of(call):
    return [(turn.calls, call.turns[at + 1].results) for at, turn in enumerate(call.turns) if turn.calls]


# What leaves enough to tell the call that was made.


def drop_ids(call, random):
    sides = random.choice(((0,), (1,), (0, 1)))
    for step in steps_of(call):
        for part in (part for side in sides for part in step[side] if random.random() < 0.8):
            part["id"] = ""


def give_calls_their_items_ids(call, random):
    for calls, _ in steps_of(call):
        for each in calls:
            each["id"] = f"fc_{each['id']}"


def make_ids_from_positions(call, random):
    for step in steps_of(call):
        for parts, first in zip(step, (random.randint(0, 2), 0), strict=True):
            for position, part in enumerate(parts, first):
                part["id"] = f"{part['name']}_{position}"


def shuffle_results(call, random):
    for _, results in steps_of(call):
        random.shuffle(results)


def nest(call, random):
    call.nested = True


# What does not.


def shift_ids(call, random):
    """The order is right, but so could the ids be."""
    for _, results in steps_of(call):
        for result in results:
            result["id"] = f"id{int(result['id'][2:]) + 1}"


def empty_a_turn(call, random):
    turn = random.choice([turn for turn in call.turns if turn.role != "tool"])
    turn.text, turn.image, turn.calls = "", None, []


def lose_a_call_or_result(call, random):
    parts = random.choice(random.choice(steps_of(call)))
    parts.pop(random.randrange(len(parts)))


def refer_to_an_image(call, random):
    call.turns[0].image = random.choice(REFERENCES)


def mask_a_text(call, random):
    turn = random.choice([*(turn for turn in call.turns if turn.role != "tool"), call.answer])
    turn.text = random.choice(("__REDACTED__", "[Scrubbed due to 'session']"))


def stop_short(call, random):
    call.finish = random.choice(("length", "content_filter"))


def empty_the_answer(call, random):
    call.answer = Turn("assistant")


MENDABLE = (drop_ids, give_calls_their_items_ids, make_ids_from_positions, shuffle_results)
FATAL = (empty_a_turn, lose_a_call_or_result, refer_to_an_image, mask_a_text, stop_short, empty_the_answer)


def meaning(messages):
    """Each result stands with its call, in place of their id."""
    results, found = {}, []
    for turn in reversed(messages):
        content = turn.get("content") or ""
        if turn["role"] == "tool":
            results[turn["tool_call_id"]] = json.loads(content)["output"] if content.startswith("{") else content
            continue
        calls = [(call["function"], results.pop(call["id"], None)) for call in turn.get("tool_calls", ())]
        found.append((turn["role"], content, [(f["name"], json.loads(f["arguments"]), result) for f, result in calls]))
    return found, results


def made_and_trained(tracer, damages):
    """The calls that were made, by name, and the examples that their damaged traces give."""
    random, made, records = Random(tracer), {}, []
    for number in range(ROUNDS):
        call = random_call(random, f"Call {number}.")
        made[f"Call {number}."] = meaning(
            [each for turn in deepcopy([*call.turns, call.answer]) for each in chat_turns(turn)]
        )
        for damage in damages(random):
            damage(call, random)
        records += TRACERS[tracer](call)
    examples = translate("openai-chat", "--as", "fine-tuning", save("in.jsonl", *records)).lines
    assert all([tool["function"]["parameters"] for tool in line["tools"]] == [SCHEMA] * 2 for line in examples)
    return list(made.values()), [meaning(line["messages"]) for line in examples]


@pytest.mark.parametrize("tracer", TRACERS)
def test_spoiled_ids_and_nested_spans_give_each_call_once_as_it_was_made(tracer):
    made, trained = made_and_trained(tracer, lambda random: [random.choice(MENDABLE), *[nest] * random.randint(0, 1)])
    assert trained == made


@pytest.mark.parametrize("tracer", TRACERS)
def test_ids_that_contradict_the_order_give_no_wrong_example(tracer):
    made, trained = made_and_trained(tracer, lambda random: [shift_ids])
    assert 0 < len(trained) < len(made) and all(example in made for example in trained)


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_call_that_lost_content_or_stopped_short_is_never_trained(tracer):
    def damages(random):
        return [*random.sample((*MENDABLE, nest), random.randint(0, 1)), random.choice(FATAL)]

    assert made_and_trained(tracer, damages)[1] == []


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("damage", FATAL[:4])
def test_what_lost_content_is_refused_as_it_is_read_so_that_no_command_can_send_it(tracer, damage):
    call = random_call(random := Random(tracer), "A secret question.")
    damage(call, random)
    problems = [each for each in read(jsonl(*TRACERS[tracer](call))) if isinstance(each, Exchange) or not each.skipped]
    assert [
        (each.code, each.cause.startswith(("request.", "response")), "secret" in each.cause) for each in problems
    ] == [("not-replayable", True, False)]
