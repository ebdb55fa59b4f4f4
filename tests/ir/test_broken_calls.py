"""A call that is cut, malformed or withdrawn never reaches a caller as one that can be run."""

import pytest

from milena.ir import Translator
from tests.ir.bodies import (
    ANTHROPIC,
    BEDROCK,
    CHAT,
    GEMINI,
    RESPONSES,
    call_chunks,
    chat_answer,
    chat_calls,
    claude_answer,
    claude_events,
    folded,
    response,
    responses,
    responses_answer,
    streamed,
)
from tests.properties.heard import hear_response, hear_stream
from tests.properties.running import parsed

CUT = '{"where": "id = 7'
NORMAL = ("stop", "tool_calls", "end_turn", "tool_use", "STOP", ("completed", None))
USE = {"type": "tool_use", "id": "toolu_1", "name": "delete_rows", "input": {}}


def runnable(heard):
    return [call[2] for kind, call in heard.said if kind == "call" and isinstance(call[2], dict)]


def arguments(text):
    return {"type": "input_json_delta", "partial_json": text}


@pytest.mark.parametrize("target", [RESPONSES, ANTHROPIC, GEMINI, BEDROCK])
@pytest.mark.parametrize("text", [CUT, "[7]", '"id = 7"', '{"a": 1}{"a": 1}'])
@pytest.mark.parametrize("finish", ["tool_calls", "stop", "length"])
def test_broken_arguments_in_every_shape_of_answer(target, text, finish):
    answer = chat_answer(chat_calls("a", name="delete_rows", arguments=text), finish)
    chunks = call_chunks((0, "a", "delete_rows", text), finish=finish)
    body, losses = response(CHAT, target, answer)
    assert losses["response.choices.0.message.tool_calls.0"] == "broken-call"
    replayed = parsed(Translator(CHAT, target).response_as_stream(answer).data)
    for heard in (
        hear_response(target, body),
        hear_response(target, folded(CHAT, target, chunks)),
        hear_stream(target, replayed),
        hear_stream(target, streamed(CHAT, target, chunks)),
    ):
        assert runnable(heard) == [] and heard.finish not in NORMAL
        assert heard.failed or heard.finish


def test_the_whole_calls_beside_a_broken_one_are_delivered():
    message = chat_calls("a", arguments='{"stop":"Anděl"}')
    message["tool_calls"] += chat_calls("b", arguments=CUT)["tool_calls"]
    heard = hear_response(GEMINI, response(CHAT, GEMINI, chat_answer(message, "tool_calls"))[0])
    assert (runnable(heard), heard.finish) == ([{"stop": "Anděl"}], "MALFORMED_FUNCTION_CALL")


def test_a_block_of_broken_arguments_is_never_closed_under_a_normal_ending():
    """Claude's SDK repairs cut JSON, and agents run a call as soon as its block closes."""
    events = streamed(CHAT, ANTHROPIC, call_chunks((0, "a", "delete_rows", CUT)))
    assert [event["type"] for event in events][-2:] == ["content_block_delta", "error"]


@pytest.mark.parametrize("target", [CHAT, RESPONSES, GEMINI, BEDROCK])
@pytest.mark.parametrize("deltas", [[], [arguments(CUT)], [arguments('{"where": "1 = 1"}')]])
@pytest.mark.parametrize("by_way_of_ir", [False, True])
def test_a_withdrawn_call(target, deltas, by_way_of_ir):
    reply = ({"type": "text", "text": "I will not."}, [], {})
    events, source = claude_events((USE, deltas, {"incomplete": True}), reply), ANTHROPIC
    if by_way_of_ir:
        events, source = streamed(ANTHROPIC, "ir", events), "ir"
    heard = hear_stream(target, streamed(source, target, events))
    assert heard.failed or (runnable(heard) == [] and heard.finish not in (*NORMAL, None))


@pytest.mark.parametrize("target", [CHAT, RESPONSES, GEMINI, BEDROCK])
@pytest.mark.parametrize("stop", ["max_tokens", "schema_enforcement_failed"])
@pytest.mark.parametrize("given", [{}, {"table": "trams"}])
def test_a_call_that_claude_did_not_finish_is_left_out(target, stop, given):
    heard = hear_response(target, response(ANTHROPIC, target, claude_answer(USE | {"input": given}, stop=stop))[0])
    assert heard.said == [] and heard.finish not in NORMAL


@pytest.mark.parametrize(("stop", "calls"), [("tool_use", [{}]), ("max_tokens", [])])
def test_the_ending_decides_what_a_streamed_call_without_arguments_is(stop, calls):
    assert runnable(hear_stream(GEMINI, streamed(ANTHROPIC, GEMINI, claude_events((USE, [], {}), stop=stop)))) == calls


def test_an_incomplete_item_is_not_delivered():
    item = {"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"a":1}', "status": "incomplete"}
    heard = hear_response(CHAT, response(RESPONSES, CHAT, responses_answer(item))[0])
    assert (heard.said, heard.finish) == ([], "length")


def test_cut_arguments_never_become_a_custom_tools_input():
    asked = responses(tools=[{"type": "custom", "name": "shell"}])
    context = Translator(RESPONSES, CHAT, model="house").request(asked).context
    answer = chat_answer(chat_calls("a", name="shell", arguments='{"input": "rm -rf /'), "tool_calls")
    body, _ = response(CHAT, RESPONSES, answer, context=context)
    assert (body["output"], body["status"]) == ([], "incomplete")
