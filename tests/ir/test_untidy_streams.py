"""Streams as compatible servers really send them."""

import json

import pytest

from milena.ir import TranslationError, Translator
from tests.ir.bodies import (
    ANTHROPIC,
    BEDROCK,
    CHAT,
    GEMINI,
    RESPONSES,
    call_chunks,
    chat_answer,
    chat_calls,
    chat_chunk,
    claude_answer,
    claude_events,
    gemini_answer,
    response,
    responses_answer,
    responses_message,
    streamed,
)
from tests.properties.heard import hear_response, hear_stream
from tests.properties.running import parsed


def calls_in(chunks, source=CHAT):
    heard = hear_stream(ANTHROPIC, streamed(source, ANTHROPIC, chunks))
    assert heard.finish == "tool_use"
    return [call[1:] for kind, call in heard.said if kind == "call"]


def text_in(source, chunks):
    heard = hear_stream(CHAT, streamed(source, CHAT, chunks))
    assert heard.finish == "stop"
    return "".join(text for kind, text in heard.said if kind == "text")


@pytest.mark.parametrize(
    "pieces",
    [
        [("read_", ""), ("file", ""), (None, '{"q":"A"}')],
        [("read", ""), ("read_file", ""), ("read_file", '{"q":"A"}')],
        [(None, '{"q":'), ("read_file", '"A"}')],
        [("read_file", '{"q":'), (None, '{"q":"A'), (None, '{"q":"A"}')],
        [("read_file", '{"q":'), (None, '"A"}'), ("read_file", '{"q":"A"}')],
        [("read_file", "{}"), (None, '{"q":'), (None, '"A"}')],
    ],
    ids=["name in pieces", "name so far", "name late", "arguments so far", "all again", "empty first"],
)
def test_one_call_however_it_is_cut(pieces):
    assert calls_in(call_chunks(*((0, "a", *piece) for piece in pieces))) == [("read_file", {"q": "A"})]


def test_a_nested_object_that_begins_like_its_parent_is_no_repeat():
    chunks = call_chunks((0, "a", "f", '{"not":'), (0, None, None, '{"not":1}'), (0, None, None, "}"))
    assert calls_in(chunks) == [("f", {"not": {"not": 1}})]


def test_parallel_calls_that_are_all_repeated_at_the_end():
    pieces = [(0, "a", "f", '{"n":1}'), (1, "b", "f", '{"n":2}')]
    assert calls_in(call_chunks(*pieces, *pieces)) == [("f", {"n": 1}), ("f", {"n": 2})]


def test_calls_with_one_index_and_no_ids():
    assert calls_in(call_chunks((0, None, "f", '{"n":1}'), (0, None, "g", '{"n":2}'))) == [
        ("f", {"n": 1}),
        ("g", {"n": 2}),
    ]


def test_parallel_calls_with_one_id_get_their_own():
    heard = hear_stream(ANTHROPIC, streamed(CHAT, ANTHROPIC, call_chunks((0, "a", "f", "{}"), (1, "a", "f", "{}"))))
    body, _ = response(CHAT, ANTHROPIC, chat_answer(chat_calls("a", "a", name="f"), "tool_calls"))
    assert [call[0] for _, call in heard.said] == [block["id"] for block in body["content"]]
    assert len({block["id"] for block in body["content"]}) == 2


def vertex_pieces(*values, closed=True):
    pieces = [{"name": "f", "willContinue": True}, *({"partialArgs": [each], "willContinue": True} for each in values)]
    chunks = [gemini_answer({"functionCall": piece}, finish=None) for piece in pieces]
    return [*chunks, gemini_answer({"functionCall": {}} if closed else {"text": ""})]


def test_vertexs_partial_arguments_are_assembled():
    chunks = vertex_pieces(
        {"jsonPath": "$.to.name", "stringValue": "An", "willContinue": True},
        {"jsonPath": "$.to.name", "stringValue": "děl"},
        {"jsonPath": "$.lines[0]", "numberValue": 9},
        {"jsonPath": "$.lines[1]", "nullValue": None},
        {"jsonPath": "$['low floor']", "boolValue": False},
    )
    assert calls_in(chunks, GEMINI) == [("f", {"to": {"name": "Anděl"}, "lines": [9, None], "low floor": False})]


def test_partial_arguments_that_never_end_are_no_call():
    heard = hear_stream(
        CHAT, streamed(GEMINI, CHAT, vertex_pieces({"jsonPath": "$.a", "numberValue": 1}, closed=False))
    )
    assert (heard.said, heard.finish) == ([], "length")


def test_a_far_index_in_partial_arguments_is_refused():
    with pytest.raises(TranslationError, match="do not fit together"):
        streamed(GEMINI, CHAT, vertex_pieces({"jsonPath": "$.a[999999999]", "numberValue": 1}))


def test_an_emoji_in_two_chunks_is_joined_even_across_a_restart():
    route = Translator(CHAT, GEMINI)
    stream = route.stream()
    sent = stream.feed(json.dumps(chat_chunk({"content": "Go \ud83d"}))).data
    stream = route.resume(stream.save())
    steps = [stream.feed(json.dumps(chat_chunk({"content": "\ude8b!"}, "stop"))), stream.end()]
    assert hear_stream(GEMINI, parsed(sent + steps[0].data + steps[1].data)).said == [("text", "Go 🚋!")]
    assert "broken-character" not in [loss.code for step in steps for loss in step.losses]


def test_chunks_that_each_have_a_new_id_are_one_answer():
    deltas = [{"role": "assistant", "content": text} for text in ("Vl", "ta", "", "va")]
    chunks = [chat_chunk(delta, id=f"c{n}") for n, delta in enumerate(deltas)] + [chat_chunk({}, "stop", id="z")]
    assert hear_stream(GEMINI, streamed(CHAT, GEMINI, chunks)).said == [("text", "Vltava")]


@pytest.mark.parametrize(
    "delta", [{"type": "text_delta", "text": "", "thinking": "Hm."}, {"type": "thinking_delta", "thinking": "Hm."}]
)
def test_thinking_is_never_joined_into_text(delta):
    text = {"type": "text_delta", "text": "Soon."}
    assert text_in(ANTHROPIC, claude_events(({"type": "text", "text": ""}, [text, delta, text], {}))) == "Soon.Soon."


@pytest.mark.parametrize(("item", "part"), [(0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("last_id", ["msg_1", "changed"])
def test_text_comes_once_wherever_the_numbers_begin(item, part, last_id):
    place, done = {"output_index": item, "content_index": part}, responses_message("Vltava")
    events = [
        {"type": "response.created", "response": responses_answer(status="in_progress")},
        {"type": "response.output_text.delta", **place, "delta": "Vlta"},
        {"type": "response.content_part.done", **place, "part": done["content"][0]},
        {"type": "response.output_item.done", "output_index": item, "item": done},
        {"type": "response.completed", "response": responses_answer(done | {"id": last_id})},
    ]
    assert text_in(RESPONSES, events) == text_in(RESPONSES, events[:2] + events[3:]) == "Vltava"


def test_an_item_that_only_the_last_event_lists_does_not_double_the_text():
    done, thought = responses_message("Vltava"), {"id": "rs_1", "type": "reasoning", "summary": [{"text": "Hm."}]}
    events = [
        {"type": "response.created", "response": responses_answer(status="in_progress")},
        {"type": "response.output_item.done", "output_index": 0, "item": done},
        {"type": "response.completed", "response": responses_answer(thought, done)},
    ]
    assert hear_stream(CHAT, streamed(RESPONSES, CHAT, events)).said == [("thought", "Hm."), ("text", "Vltava")]


@pytest.mark.parametrize("target", [CHAT, ANTHROPIC, GEMINI, BEDROCK])
def test_commentary_is_parted_from_the_answer(target):
    items = [responses_message("Looking", phase="commentary"), responses_message("Soon.", "m2", phase="final_answer")]
    events = [{"type": "response.completed", "response": responses_answer(*items)}]
    buffered = hear_response(target, response(RESPONSES, target, responses_answer(*items))[0])
    assert (
        buffered.said == hear_stream(target, streamed(RESPONSES, target, events)).said == [("text", "Looking\n\nSoon.")]
    )


@pytest.mark.parametrize("target", [CHAT, RESPONSES, GEMINI, BEDROCK])
def test_an_error_before_any_content_is_the_only_event(target):
    overflow = {"type": "error", "error": {"type": "invalid_request_error", "message": "prompt is too long"}}
    stream = Translator(ANTHROPIC, target).stream()
    assert stream.feed(claude_events()[0]).data == []
    step = stream.feed(overflow)
    assert (len(step.data), step.status, step.outcome) == (1, 400, "error")


def test_strip_drops_an_unknown_block_from_a_stream_as_from_an_answer():
    block = {"type": "hologram", "depth": 3}
    stream = Translator(ANTHROPIC, ANTHROPIC, strip=True).stream()
    steps = [stream.feed(event) for event in claude_events((block, [], {}))]
    assert b"hologram" not in b"".join(data for step in steps for data in step.data)
    assert "provider-content" in [loss.code for step in steps for loss in step.losses]
    assert b"hologram" not in Translator(ANTHROPIC, ANTHROPIC, strip=True).response(claude_answer(block)).data


def test_strip_also_holds_by_way_of_the_ir():
    events = claude_events(({"type": "hologram"}, [], {"novelty": "new"}))
    stream = Translator(ANTHROPIC, "ir", strip=True).stream()
    stored = [data for event in events for data in stream.feed(event).data]
    assert b"novelty" not in b"".join(stored) and "hologram" not in json.dumps(streamed("ir", ANTHROPIC, stored))


@pytest.mark.parametrize("target", [CHAT, GEMINI])
def test_keep_alives_are_passed_over(target):
    chunks = [chat_chunk({"content": "Soon."}), chat_chunk({}, "stop"), "[DONE]"]
    padded = [each for chunk in chunks for each in (chunk, b"", b" \n", b": OPENROUTER PROCESSING")]
    assert streamed(CHAT, target, padded) == streamed(CHAT, target, chunks)


@pytest.mark.parametrize("source", [RESPONSES, ANTHROPIC, BEDROCK, "ir"])
@pytest.mark.parametrize("same_format", [False, True])
def test_the_tail_of_a_stream_is_never_complete(source, same_format):
    words = [chat_chunk({"content": text}) for text in ("Do NOT ", "delete the database.")]
    chunks = streamed(CHAT, source, [*words, chat_chunk({}, "stop")])
    # The last event of Responses holds the whole answer.
    for missed in range(2 if source == RESPONSES else 1, len(chunks) - (source == RESPONSES)):
        stream = Translator(source, source if same_format else GEMINI).stream()
        sent = [data for chunk in chunks[missed:] for data in stream.feed(chunk).data]
        assert (stream.outcome, stream.missed_beginning, len(sent)) == ("cut", True, 1)
