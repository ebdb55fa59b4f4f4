"""A history reaches each provider in a form that it accepts, and every repair is reported."""

import json
import re

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from milena.ir import LossError, Translator
from tests.ir.bodies import (
    ANTHROPIC,
    ASK,
    BEDROCK,
    CHAT,
    GEMINI,
    RESPONSES,
    blocks_of,
    chat,
    chat_calls,
    chat_result,
    chat_tool,
    claude,
    claude_answer,
    claude_step,
    gemini,
    request,
    responses,
)

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}


def paired_ids(body):
    calls = [block["id"] for block in blocks_of(body, "tool_use")]
    assert [block["tool_use_id"] for block in blocks_of(body, "tool_result")] == calls
    return calls


def test_illegal_ids_become_legal_and_stay_apart():
    body, losses = request(CHAT, ANTHROPIC, chat(ASK, chat_calls("a.1", "a:1"), chat_result("a.1"), chat_result("a:1")))
    ids = paired_ids(body)
    assert len(set(ids)) == 2 and all(re.fullmatch(r"[\w-]+", each) for each in ids)
    assert losses["request.messages.1.tool_calls.1.id"] == "tool-id"


def test_an_id_used_in_two_turns_pairs_with_the_nearest_call():
    turns = [ASK, chat_calls("0"), chat_result("0", "first"), chat_calls("0"), chat_result("0", "second")]
    body, _ = request(CHAT, ANTHROPIC, chat(*turns))
    assert len(set(paired_ids(body))) == 2
    assert [block["content"] for block in blocks_of(body, "tool_result")] == ["first", "second"]


@pytest.mark.parametrize(("model", "pattern"), [("gpt-5", r".{1,40}"), ("mistral-large", r"[A-Za-z0-9]{9}")])
def test_ids_fit_the_model(model, pattern):
    call = {"type": "function_call", "call_id": "x" * 60, "name": "departures", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "x" * 60, "output": "Soon."}
    body, _ = request(RESPONSES, CHAT, responses(ASK, call, output), model)
    assert re.fullmatch(pattern, body["messages"][2]["tool_call_id"])
    assert body["messages"][1]["tool_calls"][0]["id"] == body["messages"][2]["tool_call_id"]


def test_empty_text_and_empty_arguments_are_not_sent_to_claude():
    body, losses = request(CHAT, ANTHROPIC, chat(ASK, chat_calls("a", arguments=""), chat_result("a"), max_tokens=9))
    assert body["messages"][1]["content"] == [{"type": "tool_use", "id": "a", "name": "departures", "input": {}}]
    assert losses == {}


def test_arguments_keep_their_digits():
    arguments = '{"price":1.10,"count":123456789012345678901234567890}'
    from_chat = chat(ASK, chat_calls("a", arguments=arguments), chat_result("a"))
    there = Translator(CHAT, ANTHROPIC).request(from_chat).data
    back = json.loads(Translator(ANTHROPIC, CHAT).request(there).data)
    assert back["messages"][1]["tool_calls"][0]["function"]["arguments"] == arguments


def test_a_call_without_a_result_gets_one_and_a_stray_result_becomes_text():
    body, losses = request(CHAT, ANTHROPIC, chat(ASK, chat_calls("a"), chat_result("gone", "Line 22."), ASK))
    assert paired_ids(body) == ["a"]
    assert "Line 22." in [block["text"] for block in blocks_of(body, "text")]
    assert losses["request.messages.1.tool_calls.0"] == "tool-result-missing"
    assert losses["request.messages.2"] == "tool-result-orphaned"


def test_items_of_one_turn_become_one_message_with_its_results_after_it():
    calls = [{"type": "function_call", "call_id": n, "name": "departures", "arguments": "{}"} for n in "ab"]
    outputs = [{"type": "function_call_output", "call_id": n, "output": n} for n in "ab"]
    body, _ = request(RESPONSES, CHAT, responses(ASK, *calls, {"role": "assistant", "content": "Looking."}, *outputs))
    assert [message["role"] for message in body["messages"]] == ["user", "assistant", "tool", "tool"]
    assert body["messages"][1]["content"] == "Looking."


def test_gemini_gets_parallel_results_in_one_turn_by_name_and_as_strings():
    turns = [ASK, chat_calls("a", "b"), chat_result("a", '{"$ref": "#/x"}'), chat_result("b")]
    body, losses = request(CHAT, GEMINI, chat(*turns))
    first, second = (part["functionResponse"] for part in body["contents"][2]["parts"])
    assert first == {"id": "a", "name": "departures", "response": {"output": '{"$ref": "#/x"}'}}
    assert second["id"] == "b"
    assert body["contents"][1]["parts"][0]["thoughtSignature"] == "skip_thought_signature_validator"
    assert losses == {"request.messages.1.tool_calls.0": "signature-placeholder"}


def test_gemini_calls_without_ids_pair_by_name_and_then_by_order():
    calls = [{"function_call": {"name": name, "args": {"n": n}}} for n, name in enumerate(["f", "g", "f"])]
    results = [{"function_response": {"name": name, "response": {"output": n}}} for n, name in ["1g", "0f", "2f"]]
    body, _ = request(GEMINI, CHAT, gemini([{"text": "Go."}], calls, results))
    answers = {message["tool_call_id"]: message["content"] for message in body["messages"][2:]}
    assert [answers[call["id"]] for call in body["messages"][1]["tool_calls"]] == ["0", "1", "2"]


@pytest.mark.parametrize(("target", "member"), [(GEMINI, "contents"), (BEDROCK, "messages"), (ANTHROPIC, "messages")])
def test_a_history_opens_with_the_user(target, member):
    body, losses = request(CHAT, target, chat(chat_calls("a"), chat_result("a"), tools=[chat_tool()]))
    assert body[member][0]["role"] == "user"
    assert losses["request.messages.0"] == "turn-order"


@pytest.mark.parametrize(("model", "last"), [("claude-sonnet-4-5", "assistant"), ("claude-sonnet-4-6", "user")])
def test_only_some_claudes_continue_a_last_turn(model, last):
    body, losses = request(CHAT, ANTHROPIC, chat(ASK, {"role": "assistant", "content": "In"}), model)
    assert body["messages"][-1]["role"] == last
    assert losses["request.messages.1"] == "turn-order"


def test_a_late_system_message_keeps_its_place():
    source = claude(ASK, {"role": "system", "content": "It is night."}, system="Be brief.")
    body, _ = request(ANTHROPIC, RESPONSES, source)
    assert (body["instructions"], body["input"][1]) == (
        "Be brief.",
        {"type": "message", "role": "system", "content": "It is night."},
    )
    body, losses = request(ANTHROPIC, GEMINI, source)
    assert body["contents"][1] == {"role": "user", "parts": [{"text": "It is night."}]}
    assert losses == {"request.messages.1": "system-position"}


def test_instructions_and_developer_messages_are_system_text_in_order():
    body, _ = request(
        RESPONSES, ANTHROPIC, responses({"role": "developer", "content": "Two."}, ASK, instructions="One.")
    )
    assert [block["text"] for block in body["system"]] == ["One.", "Two."]


def test_the_billing_line_stays_with_anthropic():
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    body, losses = request(ANTHROPIC, CHAT, claude(system=system))
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}
    assert losses == {"request.system.0": "billing-line"}


def test_assistant_text_is_never_input_text():
    said = {"role": "assistant", "content": [{"type": "text", "text": text} for text in ("One.", "Two.")]}
    body, _ = request(ANTHROPIC, RESPONSES, claude(ASK, said, ASK))
    assert [item["content"] for item in body["input"][1:3]] == ["One.", "Two."]


def test_media_in_a_result_moves_after_it_for_chat_and_stays_for_responses():
    source = claude(*claude_step([IMAGE, PDF], after=[{"type": "text", "text": "And this."}]))
    body, losses = request(ANTHROPIC, CHAT, source)
    assert [message["role"] for message in body["messages"]] == ["user", "assistant", "tool", "user", "user"]
    assert [part["type"] for part in body["messages"][3]["content"]] == ["image_url", "file"]
    assert set(losses.values()) == {"media-reshaped"}
    body, losses = request(ANTHROPIC, RESPONSES, source)
    assert body["input"][2]["output"][1]["filename"] == "document.pdf"
    assert losses == {}


def test_a_data_url_becomes_inline_data():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    body, _ = request(CHAT, ANTHROPIC, chat({"role": "user", "content": [picture]}))
    assert body["messages"][0]["content"] == [IMAGE]


def test_bedrock_documents_get_legal_unique_names_and_a_text():
    body, losses = request(ANTHROPIC, BEDROCK, claude({"role": "user", "content": [{**PDF, "title": "a.pdf"}] * 2}))
    first, second, text = body["messages"][0]["content"]
    assert (first["document"]["name"], second["document"]["name"]) == ("a pdf", "a pdf (2)")
    assert "text" in text
    assert losses["request.messages.0.content.1.title"] == "media-detail"


def test_only_the_thought_flag_marks_reasoning():
    said = [{"text": "Hm.", "thought": True}, {"text": "Soon.", "thoughtSignature": "c2ln"}]
    body, losses = request(GEMINI, CHAT, gemini([{"text": "When?"}], said, [{"text": "Thanks."}]))
    assert body["messages"][1] == {"role": "assistant", "content": "Soon."}
    assert sorted(losses.values()) == ["reasoning", "signature"]


def test_deepseek_gets_reasoning_back_beside_its_calls():
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": ""}
    body, _ = request(ANTHROPIC, CHAT, claude(*claude_step("Soon.", before=[thinking])), "deepseek-reasoner")
    assert (body["messages"][1]["reasoning_content"], body["messages"][1]["content"]) == ("Hm.", None)


def test_claudes_signatures_stay_valid_between_anthropic_and_bedrock():
    signed = [
        {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"},
        {"type": "redacted_thinking", "data": "aGlkZGVu"},
    ]
    there, _ = request(ANTHROPIC, BEDROCK, claude(*claude_step("Soon.", before=signed)))
    assert there["messages"][1]["content"][0] == {
        "reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "c2ln"}}
    }
    back, _ = request(BEDROCK, ANTHROPIC, there)
    assert back["messages"][1]["content"][:2] == signed
    for_nova, losses = request(ANTHROPIC, BEDROCK, claude(*claude_step("Soon.", before=signed)), "amazon.nova-pro-v1:0")
    assert "c2ln" not in json.dumps(for_nova)
    assert losses["request.messages.1.content.0.signature"] == "signature"


def test_a_signature_in_a_litellm_id_goes_to_gemini_alone():
    source = chat(ASK, chat_calls("a__thought__c2ln"), chat_result("a__thought__c2ln"))
    assert request(CHAT, GEMINI, source)[0]["contents"][1]["parts"][0]["thoughtSignature"] == "c2ln"
    assert "c2ln" not in json.dumps(request(CHAT, RESPONSES, source)[0])


def test_a_turn_whose_content_is_under_an_unknown_name_is_a_material_loss():
    with pytest.raises(LossError, match=r"request\.messages\.0 \(provider-content\)"):
        Translator(CHAT, ANTHROPIC).request(chat({"role": "user", "contents": "When?"}))


@pytest.mark.parametrize("as_stream", [False, True])
def test_thinking_between_calls_keeps_its_place_through_chat(as_stream):
    blocks = [
        block
        for name in "ab"
        for block in (
            {"type": "thinking", "thinking": f"Now {name}.", "signature": f"c2ln{name}"},
            {"type": "tool_use", "id": name, "name": "departures", "input": {}},
        )
    ]
    answer, back = claude_answer(*blocks, stop="tool_use"), Translator(ANTHROPIC, CHAT)
    if as_stream:
        state = ChatCompletionStreamState()
        for chunk in back.response_as_stream(answer).data[:-1]:
            state.handle_chunk(ChatCompletionChunk.model_validate_json(chunk))
        message = state.current_completion_snapshot.choices[0].message.model_dump(exclude_none=True)
    else:
        message = json.loads(back.response(answer).data)["choices"][0]["message"]
    body, _ = request(CHAT, ANTHROPIC, chat(ASK, message, chat_result("a"), chat_result("b")))
    assert body["messages"][1]["content"] == blocks
