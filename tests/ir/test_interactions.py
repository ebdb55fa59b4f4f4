"""What is particular to Gemini's Interactions. The properties and conversations cover all that formats share."""

import json

import pytest

from milena.ir import LossError, TranslationError, Translator, detect_format
from tests.ir.bodies import (
    ANTHROPIC,
    ASK,
    CHAT,
    GEMINI,
    RESPONSES,
    chat,
    chat_answer,
    chat_calls,
    chat_result,
    gemini,
    request,
    response,
    responses,
    streamed,
)
from tests.support.provider.interactions import MODEL, NAME, PLACEHOLDER

QUESTION = {"type": "user_input", "content": [{"type": "text", "text": "When?"}]}
CALL = {"type": "function_call", "id": "a", "name": "departures", "arguments": {}}
RESULT = {"type": "function_result", "call_id": "a", "name": "departures", "result": "Soon."}


def interaction(*steps, status="completed", **members):
    return {"id": "i1", "object": "interaction", "model": MODEL, "status": status, "steps": list(steps), **members}


def says(text, **members):
    return {"type": "model_output", "content": [{"type": "text", "text": text, **members}]}


@pytest.mark.parametrize(
    "members",
    [
        {"system_instruction": "Be brief."},
        {"input": [QUESTION]},
        {"input": {"type": "text", "text": "Hi."}},
        {"tools": [{"type": "google_search"}]},
        {"response_format": {"type": "text", "mime_type": "application/json"}},
    ],
)
def test_a_request_is_not_taken_for_one_of_responses(members):
    body = {"model": MODEL, "input": "Hi."} | members
    assert detect_format(body, "request") == NAME
    with pytest.raises(TranslationError, match="Interactions"):
        Translator(RESPONSES, CHAT).request(body)


@pytest.mark.parametrize(
    ("source", "body", "stored"),
    [(CHAT, chat(), False), (RESPONSES, responses(), False), (RESPONSES, responses(store=True), True)],
)
def test_nothing_is_stored_unasked(source, body, stored):
    assert request(source, NAME, body, MODEL)[0]["store"] is stored


def test_googles_default_to_store_does_not_carry_over():
    assert request(NAME, RESPONSES, {"model": MODEL, "input": "Hi."})[0]["store"] is False


@pytest.mark.parametrize("member", ["previous_interaction_id", "continuation_token", "cached_content"])
def test_what_google_holds_is_provider_state(member):
    with pytest.raises(LossError, match=f"request.{member} .provider-state"):
        Translator(NAME, ANTHROPIC).request({"model": MODEL, "input": "Hi.", member: "held"})


def test_a_signature_does_not_cross_between_googles_two_apis():
    steps = [QUESTION, {"type": "thought", "signature": "c2lnbmVk"}, CALL, RESULT]
    sent, losses = request(NAME, GEMINI, {"model": MODEL, "input": steps})
    assert "c2lnbmVk" not in json.dumps(sent) and losses["request.input.1.signature"] == "signature"

    call = {"functionCall": {"name": "departures"}, "thoughtSignature": "c2lnbmVk"}
    body = gemini([{"text": "When?"}], [call], [{"functionResponse": {"name": "departures", "response": {}}}])
    assert request(GEMINI, NAME, body, MODEL)[0]["input"][1]["signature"] == PLACEHOLDER


def test_only_a_step_with_no_signed_thought_gets_the_placeholder():
    steps = request(CHAT, NAME, chat(ASK, chat_calls("a", "b"), chat_result("a"), chat_result("b")), MODEL)[0]["input"]
    assert [step.get("signature") for step in steps[1:3]] == [PLACEHOLDER, None]

    body = {
        "model": MODEL,
        "input": [QUESTION, {"type": "thought", "signature": "c2lnbmVk"}, says("Hm."), CALL, RESULT],
    }
    assert request(NAME, NAME, body, MODEL) == (body, {})


def test_a_span_counts_bytes_here_and_characters_elsewhere():
    cited = {"type": "url_citation", "url": "https://example.com", "title": "A", "start_index": 11, "end_index": 13}
    answer = response(NAME, CHAT, interaction(says("Příští 22.", annotations=[cited])))[0]
    span = answer["choices"][0]["message"]["annotations"][0]["url_citation"]
    assert span == {"url": "https://example.com", "title": "A", "start_index": 7, "end_index": 9}
    assert response(CHAT, NAME, answer)[0]["steps"] == [says("Příští 22.", annotations=[cited])]


def test_thoughts_and_what_tools_read_are_inside_the_totals():
    usage = {
        "total_input_tokens": 22,
        "total_tool_use_tokens": 129,
        "total_output_tokens": 9,
        "total_thought_tokens": 40,
    }
    counts = response(NAME, CHAT, interaction(says("Soon."), usage=usage))[0]["usage"]
    assert (counts["prompt_tokens"], counts["completion_tokens"], counts["total_tokens"]) == (151, 49, 200)


@pytest.mark.parametrize(
    "status", ["incomplete", "budget_exceeded", "requires_continuation", "in_progress", "cancelled"]
)
def test_an_unfinished_interaction_does_not_pass_for_a_whole_one(status):
    answer = response(NAME, CHAT, interaction(says("Do NOT"), status=status))[0]
    assert answer["choices"][0]["finish_reason"] == "length"


def test_a_filtered_answer_is_incomplete():
    answer, losses = response(CHAT, NAME, chat_answer(finish="content_filter"))
    assert (answer["status"], losses["response.choices.0.finish_reason"]) == ("incomplete", "finish-reason")


def test_a_failed_interaction_is_an_error_with_its_own_cause():
    failed = interaction(status="failed", errors=[{"code": "safety", "message": "The answer was blocked."}])
    result = Translator(NAME, CHAT).response(failed)
    assert (result.status, json.loads(result.data)["error"]["message"]) == (400, "The answer was blocked.")


def test_the_older_layout_is_refused_and_not_read_as_empty():
    with pytest.raises(TranslationError, match="older layout"):
        response(NAME, CHAT, {"status": "completed", "outputs": [{"type": "text", "text": "Soon."}]})


def test_a_call_that_was_cut_before_its_arguments_cannot_be_run():
    call = {"index": 0, "id": "a", "function": {"name": "delete_rows", "arguments": ""}}
    choices = [{"delta": {"tool_calls": [call]}}, {"delta": {}, "finish_reason": "length"}]
    events = streamed(CHAT, NAME, [{"id": "c", "choices": [choice]} for choice in choices])
    assert [event["delta"]["arguments"] for event in events if "delta" in event] == ["{"]
    assert events[-1]["interaction"]["status"] == "incomplete"


def test_a_failed_interaction_has_no_unknown_members():
    failed = interaction(says("So"), status="failed", usage={"total_input_tokens": 3})
    assert response(NAME, CHAT, failed)[1] == {
        "response.id": "bookkeeping",
        "response.model": "bookkeeping",
        "response.steps": "provider-content",
        "response.usage": "metadata",
    }
