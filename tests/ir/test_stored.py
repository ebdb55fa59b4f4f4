"""What users stored with a release opens whole in every later one. Add a file for a new version; never edit one."""

import json
from pathlib import Path

import pytest

from milena.ir import Translator
from tests.ir.bodies import ANTHROPIC, ASK, CHAT, MODELS, RESPONSES, chat, claude_answer, folded, request, response


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").glob("*.json")), ids=lambda path: path.stem)
def stored(request):
    return json.loads(request.param.read_bytes())


def test_ir_documents(stored):
    assert [sample["kind"] for sample in stored["ir"]] == ["request", "response", "error"]
    for sample in stored["ir"]:
        result = getattr(Translator("ir", sample["format"]), sample["kind"])(sample["stored"])
        assert (json.loads(result.data), result.losses) == (sample["source"], [])


def test_ir_events(stored):
    answer = folded("ir", CHAT, stored["events"])
    [choice] = answer["choices"]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("Hm.", "Soon.")
    assert (choice["finish_reason"], answer["usage"]["total_tokens"]) == ("stop", 7)


def test_a_context(stored):
    use = {"type": "tool_use", "id": "a", "name": "patch", "input": {"input": "+ line"}}
    answer = claude_answer(use, stop="tool_use") | {"model": "claude-sonnet-4-5"}
    body, _ = response(ANTHROPIC, RESPONSES, answer, context=stored["context"])
    assert (body["model"], body["output"][0]["type"], body["output"][0]["input"]) == ("m", "custom_tool_call", "+ line")


def test_a_wrapped_signature(stored):
    details = [{"type": "reasoning.encrypted", "data": stored["signature"]}]
    body, _ = request(
        CHAT, ANTHROPIC, chat(ASK, {"role": "assistant", "content": "Soon.", "reasoning_details": details}, ASK)
    )
    assert body["messages"][1]["content"] == [
        {"type": "thinking", "thinking": "The tram, then.", "signature": "c2lnbmVk"},
        {"type": "text", "text": "Soon."},
    ]


@pytest.mark.parametrize("whole", [True, False], ids=["saved", "checkpointed"])
def test_streams_under_way(stored, whole):
    assert (
        {state["source"] for state in stored["states"]} == {state["target"] for state in stored["states"]} == {*MODELS}
    )
    for state in stored["states"]:
        head, segments = (state["whole"], []) if whole else (state["head"], state["segments"])
        stream = Translator(state["source"], state["target"]).resume(head.encode(), map(str.encode, segments))
        steps = [*map(stream.feed, state["to_come"]), stream.end()]
        chunks = state["sent"] + [data for step in steps for data in step.data]
        [choice] = folded(state["target"], CHAT, chunks)["choices"]
        message = choice["message"]
        assert (message["reasoning_content"], message["content"]) == ("The tram, then.", "Line 22 runs.")
        assert (message["tool_calls"][0]["function"]["arguments"], choice["finish_reason"]) == (
            '{"stop":"Anděl"}',
            "tool_calls",
        )
