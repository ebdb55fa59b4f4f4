"""Stop sequences and JSON mode, for models that lack them."""

import json
import random
from itertools import pairwise

import pytest

from milena.ir import Translator
from tests.ir.bodies import (
    ANTHROPIC,
    BEDROCK,
    CHAT,
    CLOSED_SCHEMA,
    GEMINI,
    MODELS,
    RESPONSES,
    chat,
    chat_answer,
    chat_chunk,
    chat_tool,
    claude,
    codes,
    gemini,
    material,
    response,
)
from tests.properties.heard import hear_response, hear_stream
from tests.properties.running import parsed
from tests.support.provider import WIRES
from tests.support.provider.talk import Answer, Call, Text, Usage

JSON_MODE = {"response_format": {"type": "json_object"}}


def context_for(source, target, body, model=None):
    return Translator(source, target, model=model or MODELS[target]).request(body).context


def answers(provider, caller, context, parts, finish="stop", split=list):
    """What the caller hears, alike whether the answer is buffered, replayed, streamed, or resumed at each chunk."""
    context.usage = True
    wire, route = WIRES[provider], Translator(provider, caller)
    answer = Answer("a1", wire.MODEL, parts, finish, Usage(9, 4))
    result = route.response(wire.write_response(answer), context=context.encode())
    heard = [hear_response(caller, json.loads(result.data)) if result.status == 200 else None]
    runs = [route.response_as_stream(wire.write_response(answer), context=context).data]
    for restarts in (False, True):
        stream, sent = route.stream(context=context.encode()), []
        for chunk in wire.write_stream(answer, split):
            stream = route.resume(stream.save()) if restarts else stream
            sent += stream.feed(chunk).data
        runs.append(sent + stream.end().data)
    for sent in runs:
        streamed = hear_stream(caller, parsed(sent))
        assert not (streamed.failed and streamed.said)
        heard.append(None if streamed.failed else streamed)
    assert all(each == heard[0] for each in heard)
    return heard[0]


def test_the_answer_is_cut_where_a_model_would_have_stopped():
    rng = random.Random(1)
    for _ in range(150):
        stops = ["".join(rng.choices("ab\n", k=rng.randint(1, 4))) for _ in range(rng.randint(1, 3))]
        text = "x" + "".join(rng.choices("ab\nx", k=20))
        cuts = [0, *sorted(rng.sample(range(1, 21), 5)), 21]
        context = context_for(ANTHROPIC, RESPONSES, claude(stop_sequences=stops))
        heard = answers(
            RESPONSES,
            ANTHROPIC,
            context,
            [Text(text)],
            split=lambda text, cuts=cuts: [text[a:b] for a, b in pairwise(cuts)],
        )
        ends = [(end, -len(stop)) for end in range(22) for stop in stops if text[:end].endswith(stop)]
        assert heard.said == [("text", text[: sum(min(ends))] if ends else text)]
        assert heard.finish == ("stop_sequence" if ends else "end_turn")
        assert heard.usage == {"input_tokens": 9, "output_tokens": 4}


@pytest.mark.parametrize("provider", [CHAT, RESPONSES])
def test_nothing_after_the_stop_arrives_and_the_ending_is_normal(provider):
    context = context_for(CHAT, provider, chat(stop="END"), "gpt-6-luna")
    heard = answers(provider, CHAT, context, [Text("One END two"), Call("c", "delete", {})], "length")
    assert (heard.said, heard.finish) == ([("text", "One ")], "stop")


def test_a_sequence_may_span_two_blocks():
    context = context_for(CHAT, ANTHROPIC, chat(stop=["\n\n"]))
    assert answers(ANTHROPIC, CHAT, context, [Text("One\n"), Text("\nTwo")]).said == [("text", "One")]


def test_what_only_looked_like_a_sequence_comes_before_the_call():
    context = context_for(CHAT, RESPONSES, chat(stop="END"))
    heard = answers(RESPONSES, CHAT, context, [Text("THE EN"), Call("c", "f", {})], "calls")
    assert heard.said == [("text", "THE EN"), ("call", ("c", "f", {}))]


def test_text_is_not_held_back_longer_than_needed():
    stream = Translator(CHAT, ANTHROPIC).stream(context=context_for(ANTHROPIC, CHAT, claude(stop_sequences=["END"])))
    sent = [stream.feed(chat_chunk({"content": text})).data for text in ("The E", "N", "VOY")]
    assert [[json.loads(data)["delta"]["text"] for data in step[-1:]] for step in sent] == [["The "], [], ["ENVOY"]]


def test_only_the_sequences_that_the_target_refuses_are_emulated():
    result = Translator(ANTHROPIC, CHAT, model="gpt-4.1").request(claude(stop_sequences=[*"abcdef"]))
    assert (json.loads(result.data)["stop"], result.context.stop) == ([*"abcd"], [*"ef"])
    assert material(CHAT, RESPONSES, chat(stop=["x" * 300])) == {"output-constraint"}


def test_a_logged_answer_is_not_cut_again():
    context = context_for(CHAT, RESPONSES, chat(stop="oo"))
    assert response(CHAT, RESPONSES, chat_answer(), context=context)[0]["output"][0]["content"][0]["text"] == "Soon."


@pytest.mark.parametrize("provider", [ANTHROPIC, BEDROCK])
@pytest.mark.parametrize(
    ("said", "handed_over"),
    [
        ('{"line": 22}', '{"line": 22}'),
        ('```json\n{"line": "```"}\n```\n', '{"line": "```"}'),
        ('I cannot. An answer would be {"line": 1}.', None),
        ('{"line": 22} Enjoy!', None),
        ("[22]", None),
        ('{"line": ', None),
    ],
)
def test_only_json_is_handed_over(provider, said, handed_over):
    result = Translator(CHAT, provider, model=MODELS[provider]).request(chat(**JSON_MODE))
    assert b"one JSON object" in result.data and codes(result)["request.response_format"] == "emulated"
    heard = answers(provider, CHAT, result.context, [Text(said)])
    assert (heard and heard.said) == (handed_over and [("text", handed_over)])


def test_geminis_json_mode_allows_any_value():
    context = context_for(GEMINI, ANTHROPIC, gemini(generationConfig={"responseMimeType": "application/json"}))
    assert answers(ANTHROPIC, GEMINI, context, [Text("[22]")]).said == [("text", "[22]")]


def test_json_that_the_limit_cut_ends_as_cut():
    heard = answers(ANTHROPIC, CHAT, context_for(CHAT, ANTHROPIC, chat(**JSON_MODE)), [Text('{"li')], "length")
    assert (heard.said, heard.finish) == ([("text", '{"li')], "length")


def test_calls_pass_in_json_mode_without_the_prose_beside_them():
    context = context_for(CHAT, ANTHROPIC, chat(**JSON_MODE, tools=[chat_tool("f")]))
    heard = answers(ANTHROPIC, CHAT, context, [Text("Let me look."), Call("c", "f", {})], "calls")
    assert (heard.said, heard.finish) == ([("call", ("c", "f", {}))], "tool_calls")


def test_a_schema_that_cannot_be_enforced_is_material_and_asked_for_in_words():
    body = chat(response_format={"type": "json_schema", "json_schema": {"name": "r", "schema": CLOSED_SCHEMA}})
    result = Translator(CHAT, ANTHROPIC, model="claude-3-5-haiku", allow_loss="output-constraint").request(body)
    assert '"required":["stop"]' in json.loads(result.data)["system"] and result.context.json
    assert material(CHAT, ANTHROPIC, body, "claude-3-5-haiku") == {"output-constraint"}
