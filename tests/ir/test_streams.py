"""What real servers put into streams."""

import json

import pytest

from milena.ir import TranslationError, Translator
from tests.ir.bodies import (
    ANTHROPIC,
    BEDROCK,
    CHAT,
    GEMINI,
    MODELS,
    RESPONSES,
    chat,
    chat_chunk,
    claude_answer,
    folded,
    gemini_answer,
    streamed,
)

CLAUDE_START = {"type": "message_start", "message": {**claude_answer(stop=None), "content": []}}
FINISH = chat_chunk({}, "tool_calls")


def fragment(arguments, name=None, **members):
    function = {"name": name, "arguments": arguments} if name else {"arguments": arguments}
    return chat_chunk({"tool_calls": [{**members, "function": function}]})


def inputs(chunks):
    return [(block["id"], block["input"]) for block in folded(CHAT, ANTHROPIC, chunks)["content"]]


def test_interleaved_calls_come_out_one_after_another():
    chunks = [
        fragment('{"n":', "f", index=0, id="a"),
        fragment('{"n":', "f", index=1, id="b"),
        fragment("2}", index=1),
        fragment("1}", index=0),
        FINISH,
    ]
    assert inputs(chunks) == [("a", {"n": 1}), ("b", {"n": 2})]
    indexes = [event["index"] for event in streamed(CHAT, ANTHROPIC, chunks) if "index" in event]
    assert indexes == sorted(indexes)


@pytest.mark.parametrize("index", [{}, {"index": 0}], ids=["no index", "always 0"])
def test_a_new_id_is_a_new_call(index):
    chunks = [fragment('{"n":', "f", id="a", **index), fragment("1}", **index), fragment("", "f", id="b", **index)]
    assert inputs([*chunks, FINISH]) == [("a", {"n": 1}), ("b", {})]


def test_gemini_gets_a_call_whole():
    out = streamed(CHAT, GEMINI, [fragment('{"n":', "f", index=0, id="a"), fragment("1}", index=0), FINISH])
    parts = [part for chunk in out for part in chunk["candidates"][0]["content"]["parts"]]
    assert [part["functionCall"]["args"] for part in parts if "functionCall" in part] == [{"n": 1}]


def test_calls_are_numbered_from_zero_and_a_later_stop_is_a_tool_stop():
    call = {"functionCall": {"name": "f", "args": {}}}
    chunks = [gemini_answer({"text": "Looking."}, call, finish=None), gemini_answer(call, finish=None), gemini_answer()]
    choices = [chunk["choices"][0] for chunk in streamed(GEMINI, CHAT, chunks)[:-1]]
    assert [call["index"] for choice in choices for call in choice["delta"].get("tool_calls", ())] == [0, 0, 1, 1]
    assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["tool_calls"]


def test_nothing_but_the_end_ends_a_stream():
    def usage(count):
        return {"prompt_tokens": 5, "completion_tokens": count}

    chunks = [
        chat_chunk(),
        chat_chunk({"content": "So"}, "", usage=usage(1)),
        chat_chunk({"content": ""}),
        chat_chunk({"content": "on."}, "stop"),
        chat_chunk(usage=usage(2)),
        "[DONE]",
    ]
    out = streamed(CHAT, ANTHROPIC, chunks)
    assert [event["type"].removeprefix("content_block_") for event in out] == [
        *("message_start", "start", "delta", "delta", "stop", "message_delta", "message_stop")
    ]
    assert out[-2]["usage"]["output_tokens"] == 2


def test_claudes_counts_are_running_totals():
    ending = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 9}}
    usage = streamed(ANTHROPIC, CHAT, [CLAUDE_START, ending, {"type": "message_stop"}])[-2]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (5, 9)


@pytest.mark.parametrize("wanted", [True, False])
def test_a_chat_caller_gets_usage_only_if_it_asked(wanted):
    context = Translator(CHAT, ANTHROPIC).request(chat(stream=True, stream_options={"include_usage": wanted})).context
    out = Translator(ANTHROPIC, CHAT).response_as_stream(claude_answer(), context=context).data
    assert any(b'"usage"' in chunk for chunk in out) == wanted


@pytest.mark.parametrize("deltas", [[], ['{"n"'], ['{"n"', ":1}"]], ids=["none", "some", "all"])
def test_a_snapshot_adds_only_what_the_deltas_did_not(deltas):
    item = {"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"n":1}'}
    events = [
        {"type": "response.created", "response": {"id": "r1", "model": "m"}},
        {"type": "response.output_item.added", "output_index": 0, "item": {**item, "arguments": ""}},
        *({"type": "response.function_call_arguments.delta", "output_index": 0, "delta": text} for text in deltas),
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": {"id": "r1", "status": "completed", "output": [item]}},
    ]
    [call] = folded(RESPONSES, CHAT, events)["choices"][0]["message"]["tool_calls"]
    assert call["function"]["arguments"] == '{"n":1}'


def test_responses_announces_and_closes_each_item():
    out = streamed(CHAT, RESPONSES, [chat_chunk({"content": "Soon."}, "stop")])
    assert [event["type"].removeprefix("response.") for event in out] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    assert [event["sequence_number"] for event in out] == list(range(9))
    assert out[-1]["response"]["output"] == [out[-2]["item"]]


@pytest.mark.parametrize("target", MODELS)
def test_an_error_after_a_200_ends_the_stream_in_an_error(target):
    stream = Translator(ANTHROPIC, target).stream()
    stream.feed(CLAUDE_START)
    last = stream.feed({"type": "error", "error": {"type": "overloaded_error", "message": "Too busy."}})
    assert last.outcome == "error" and b"Too busy." in last.data[-1]
    assert stream.end().data == []


def test_a_chunk_after_the_end_is_refused():
    stream = Translator(CHAT, ANTHROPIC).stream()
    stream.feed(chat_chunk({"content": "Soon."}, "stop"))
    stream.feed("[DONE]")
    with pytest.raises(TranslationError, match=r"chunks\.2: a chunk came after"):
        stream.feed(chat_chunk({"content": "More."}))


def test_a_kind_of_loss_is_reported_at_its_first_chunk_alone():
    stream = Translator(CHAT, ANTHROPIC).stream()
    steps = [stream.feed(chat_chunk({"content": "a"}, **extra)) for extra in ({}, {"new": 1}, {"new": 2})]
    assert [[loss.path for loss in step.losses] for step in steps] == [[], ["chunks.1.new"], []]


def test_kept_content_is_capped():
    stream = Translator(CHAT, RESPONSES, max_kept_bytes=100).stream()
    with pytest.raises(TranslationError, match="more than 100 bytes"):
        for _ in range(11):
            stream.feed(chat_chunk({"content": "0123456789"}))
    assert json.loads(stream.abort("Too long.").data[-1])["type"] == "response.failed"


def test_the_head_of_the_state_does_not_grow_with_the_calls():
    stream, sizes = Translator(CHAT, RESPONSES).stream(), []
    for index in range(100, 300):
        stream.feed(fragment("{}", "f", index=index, id=f"call_{index}"))
        sizes.append(len(stream.checkpoint()[0]))
    assert sizes[-1] < sizes[50] + 20


@pytest.mark.parametrize("source", [CHAT, RESPONSES, ANTHROPIC, BEDROCK])
def test_a_second_answer_is_not_spliced_onto_the_first(source):
    def chunks(answer_id):
        answer = Translator(ANTHROPIC, "ir").response(claude_answer() | {"id": answer_id}).data
        return Translator("ir", source).response_as_stream(answer).data

    first = chunks("one")
    cut = next(index for index, chunk in enumerate(first) if b"Soon." in chunk) + 1
    with pytest.raises(TranslationError, match="a second answer begins"):
        streamed(source, GEMINI, first[:cut] + chunks("two"))


def test_a_server_may_give_each_chunk_an_id_of_its_own():
    deltas = [{}, {"content": "So"}, {}, {"content": "on."}]
    chunks = [chat_chunk({"role": "assistant", **delta}, id=f"c{n}") for n, delta in enumerate(deltas)]
    assert folded(CHAT, ANTHROPIC, [*chunks, chat_chunk({}, "stop")])["content"][0]["text"] == "Soon."


def test_text_that_only_its_closing_event_holds_arrives():
    events = [
        {"type": "response.created", "response": {}},
        {"type": "response.output_text.delta", "output_index": 0, "delta": "So"},
        {"type": "response.output_text.done", "output_index": 0, "text": "Soon."},
        {"type": "response.completed", "response": {"status": "completed"}},
    ]
    assert folded(RESPONSES, ANTHROPIC, events)["content"][0]["text"] == "Soon."
