"""A Responses answer repeats its request's settings, and clients read them there."""

import base64
import json

import pytest
from openai.types.responses import Response

from milena.ir import Call, Context, Options, Translator
from milena.workers.exchanges.convert import Converter
from milena.workers.exchanges.exchange import Exchange, LoggedAnswer
from tests.ir.bodies import (
    ANTHROPIC,
    CHAT,
    CLOSED_SCHEMA,
    RESPONSES,
    chat,
    chat_answer,
    chat_chunk,
    chat_tool,
    claude_answer,
    claude_events,
    folded,
    responses,
    responses_answer,
    responses_message,
)

NULLABLE = {"type": "object", "properties": {"stop": {"type": "string", "nullable": True}}}  # Translation rewrites it.
TOOL = {
    "type": "function",
    "name": "trams/list",
    "description": "Lists trams.",
    "parameters": NULLABLE,
    "strict": False,
}
FORMAT = {"type": "json_schema", "name": "stop", "description": "A stop.", "schema": CLOSED_SCHEMA, "strict": True}
SETTINGS = {
    "instructions": "You work at a depot.",
    "tools": [TOOL],
    "tool_choice": {"type": "function", "name": "trams/list"},
    "parallel_tool_calls": False,
    "text": {"format": FORMAT},
    "reasoning": {"effort": "low", "summary": "auto"},
    "temperature": 0,
    "top_p": 0.4,
    "max_output_tokens": 3000,
    "metadata": {"desk": "north"},
    "prompt_cache_key": "depot",
}
EVENTS = claude_events(({"type": "text", "text": ""}, [{"type": "text_delta", "text": "{}"}], {}))
BACK = Translator(ANTHROPIC, RESPONSES)


def context_of(**members):
    out = Translator(RESPONSES, ANTHROPIC, model="claude-sonnet-4-5", allow_loss="all")
    return out.request(responses(**members)).context


def snapshots(chunks):
    return [event["response"] for event in map(json.loads, chunks) if "response" in event]


def stated(body):
    return {name: body[name] for name in SETTINGS}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("carry", [lambda context: context, Context.encode], ids=["object", "header"])
def test_every_snapshot_states_the_settings(stream, carry):
    call = Call(BACK, carry(context_of(stream=stream, **SETTINGS)))
    for result in call.answer(claude_answer()), call.stream().feed_all(EVENTS):
        if stream:
            bodies = snapshots(result.data)
        else:
            bodies = [json.loads(result.data[0] if isinstance(result.data, list) else result.data)]
        assert [stated(body) for body in bodies] == [SETTINGS] * (3 if stream else 1)
        Response.model_validate(bodies[-1])


def test_a_saved_stream_stores_them_once_and_fails_with_them():
    stream = BACK.stream(context=context_of(**SETTINGS))
    segments = []
    for event in EVENTS[:3]:
        stream.feed(event)
        head, segment = stream.checkpoint()
        segments += [segment] if segment else []
        assert b"depot" not in head
    [failed] = snapshots(BACK.resume(head, segments).end().data)
    assert (failed["status"], stated(failed)) == ("failed", SETTINGS)


def test_members_that_an_answer_must_have_are_filled_in():
    given = {"tools": [{"type": "function", "name": "f"}], "reasoning": {"effort": "low"}, "top_p": None}
    body = json.loads(BACK.response(claude_answer(), context=context_of(text={"verbosity": "low"}, **given)).data)
    assert body["tools"] == [{"type": "function", "name": "f", "description": None, "parameters": None, "strict": None}]
    assert (body["reasoning"], body["top_p"]) == ({"effort": "low", "summary": None}, 1)
    assert body["text"] == {"format": {"type": "text"}, "verbosity": "low"}


def test_an_agents_prompt_stays_out_of_the_header():
    tools = [TOOL | {"name": f"tool_{number}", "description": "Long. " * 400} for number in range(30)]
    large = SETTINGS | {"instructions": "Be brief. " * 3000, "tools": tools, "tool_choice": "auto"}
    context = context_of(**large)
    assert len(context.encode()) < 6000
    for whole in context, context.encode(whole=True):
        assert stated(json.loads(BACK.response(claude_answer(), context=whole).data)) == large
    named = [{"type": "function", "name": tool["name"], "strict": False} for tool in tools]
    brief = json.loads(BACK.response(claude_answer(), context=context.encode()).data)
    for body in brief, *snapshots(BACK.stream(context=context.encode()).feed_all(EVENTS).data):
        assert ("instructions" in body, body["tools"], body["top_p"]) == (False, named, 0.4)


def test_tools_too_many_even_to_name_are_left_out_and_the_rest_is_stated():
    tools = [TOOL | {"name": f"tool_{number:059}"} for number in range(1500)]
    context = context_of(tools=tools, top_p=0.4).encode()
    body = json.loads(BACK.response(claude_answer(), context=context).data)
    assert ("tools" in body, body["top_p"]) == (False, 0.4)


def test_a_large_schema_is_left_out_and_not_called_empty():
    context = context_of(text={"format": FORMAT | {"schema": CLOSED_SCHEMA | {"description": "Long. " * 900}}})
    answer = json.loads(BACK.response(claude_answer(), context=context.encode()).data)
    assert answer["text"]["format"] == {"type": "json_schema", "name": "stop", "strict": True}


def test_a_servers_credentials_are_not_repeated():
    server = {"type": "mcp", "server_label": "depot", "server_url": "https://depot.example/s3cret"}
    context = context_of(tools=[server | {"authorization": "s3cret", "headers": {"X-Key": "s3cret"}}])
    assert b"s3cret" not in base64.urlsafe_b64decode(context.encode()[3:])
    body = json.loads(BACK.response(claude_answer(), context=context).data)
    assert body["tools"] == [{"type": "mcp", "server_label": "depot"}]


def test_a_logged_answer_states_its_translated_request():
    logged = Exchange(
        format=CHAT,
        request=chat(tools=[chat_tool()], top_p=0.4),
        answer=LoggedAnswer(chat_answer(), chunks=[chat_chunk({"content": "Soon."}, "stop")]),
    )
    out = Converter(Options()).translate(logged, RESPONSES).exchange
    for body in json.loads(bytes(out.answer.body)), *snapshots(map(bytes, out.answer.chunks)):
        assert (body["top_p"], body["tools"][0]["name"]) == (0.4, "departures")


def test_a_folded_stream_keeps_what_its_provider_stated():
    done = {"type": "response.completed", "response": responses_answer(responses_message("Soon."), **SETTINGS)}
    assert stated(folded(RESPONSES, RESPONSES, [done])) == SETTINGS


def test_a_number_is_stated_with_its_own_digits():
    context = Translator(RESPONSES, CHAT).request(b'{"model": "m", "input": "?", "top_p": 0.50}').context
    assert b'"top_p":0.50' in Translator(CHAT, RESPONSES).response(chat_answer(), context=context).data
