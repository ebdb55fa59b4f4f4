"""What fuzzing found, each as its smallest case."""

import json

import pytest

from milena.ir import TranslationError, Translator
from tests.properties.heard import hear_stream
from tests.properties.running import parsed, run_stream
from tests.properties.traffic import drawn


def refusal_of(action, *arguments):
    with pytest.raises(TranslationError) as refusal:
        action(*arguments)
    return refusal.value


def test_a_number_that_no_float_holds_is_refused():
    response = b'{"created_at": 1e999, "status": "completed", "output": []}'
    assert refusal_of(Translator("openai-responses", "openai-chat").response, response).path == "response.created_at"
    request = b'{"model": "m", "messages": [{"role": "user", "content": "Hi"}], "temperature": -1e999}'
    assert refusal_of(Translator("openai-chat", "gemini").request, request).path == "request.temperature"


@pytest.mark.parametrize("reloaded", [False, True])
def test_a_delta_for_redacted_thinking_is_refused(reloaded):
    route = Translator("anthropic", "bedrock")
    stream = route.stream()
    stream.feed({"type": "message_start", "message": {}})
    stream.feed(
        {"type": "content_block_start", "index": 0, "content_block": {"type": "redacted_thinking", "data": "x"}}
    )
    stream = route.resume(stream.save()) if reloaded else stream
    delta = {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "Hm."}}
    assert refusal_of(stream.feed, delta).path == "chunks.2"


def test_text_beside_encrypted_reasoning_arrives_as_a_thought_of_its_own():
    detail = {"type": "reasoning.encrypted", "format": "anthropic-claude-v1", "data": "c2VhbA==", "text": "Hm."}
    chunk = {"choices": [{"index": 0, "delta": {"reasoning_details": [detail]}, "finish_reason": "stop"}]}
    heard = hear_stream("anthropic", parsed(run_stream(Translator("openai-chat", "anthropic"), [chunk])[0]))
    assert (heard.said, heard.signatures[-1]) == ([("thought", "Hm.")], "c2VhbA==")


def test_a_state_without_one_of_its_segments_is_refused():
    route = Translator("anthropic", "openai-responses")
    stream, segments = route.stream(), []
    for chunk in drawn("anthropic", 0).chunks[:-2]:
        stream.feed(chunk)
        head, segment = stream.checkpoint()
        segments += [segment] if segment else []
    assert route.resume(head, segments).kept_bytes == stream.kept_bytes
    for wrong in (segments[1:], segments[:-1], segments[::-1], segments * 2):
        assert refusal_of(route.resume, head, wrong).code == "invalid-state"


def test_the_origin_that_an_ir_document_claims_is_not_quoted():
    document = json.loads(Translator("gemini", "ir").request({"contents": [{"parts": [{"text": "Hi"}]}]}).data)
    document["request"]["format"] = "my secret"
    refusal = refusal_of(Translator("ir", "anthropic").request, document)
    assert (refusal.path, "secret" in str(refusal)) == ("request.request.format", False)


def test_a_summary_index_far_below_the_last_starts_no_paragraph():
    delta = {"type": "response.reasoning_summary_text.delta", "output_index": 0, "delta": "Hm."}
    created = {"type": "response.created", "response": {}}
    chunks = [created, delta | {"summary_index": 0}, delta | {"summary_index": -(2**64)}]
    heard = hear_stream("gemini", parsed(run_stream(Translator("openai-responses", "gemini"), chunks)[0]))
    assert heard.said == [("thought", "Hm.Hm.")]


def test_a_capped_temperature_is_spelled_as_the_compiled_core_spells_it():
    request = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "temperature": 2}
    assert b'"temperature":1.0' in Translator("openai-chat", "anthropic").request(request).data
