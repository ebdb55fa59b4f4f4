"""Features that several formats have, each in its own way."""

import json

import pytest

from tests.ir.bodies import (
    ANTHROPIC,
    ASK,
    BEDROCK,
    CHAT,
    GEMINI,
    RESPONSES,
    chat,
    chat_answer,
    chat_chunk,
    claude,
    claude_answer,
    folded,
    gemini,
    gemini_answer,
    material,
    request,
    response,
    responses,
    streamed,
)
from tests.properties.heard import hear_response

LOGPROBS = [
    {
        "token": "Ano",
        "logprob": -0.25,
        "bytes": [65, 110, 111],
        "top_logprobs": [{"token": "Ne", "logprob": -1.5, "bytes": [78, 101]}],
    }
]
SERVER = {"type": "mcp", "server_label": "trams", "server_url": "https://example.com/mcp", "require_approval": "never"}
PNG = "iVBORw0KGgoAAAANSUhEUg=="


@pytest.mark.parametrize(("target", "model"), [(RESPONSES, "gpt-6-luna"), (GEMINI, "gemini-3.8-flash")])
def test_log_probabilities_are_asked_for_and_come_back(target, model):
    there, _ = request(CHAT, target, chat(logprobs=True, top_logprobs=1), model)
    back, _ = request(target, CHAT, there, "gpt-4.1")
    assert (back["logprobs"], back["top_logprobs"]) == (True, 1)

    answer, chunk = chat_answer({"content": "Ano"}), chat_chunk({"content": "Ano"}, "stop")
    answer["choices"][0]["logprobs"] = chunk["choices"][0]["logprobs"] = {"content": LOGPROBS}
    buffered, _ = response(target, CHAT, response(CHAT, target, answer)[0])
    for body in (buffered, folded(target, CHAT, streamed(CHAT, target, [chunk]))):
        assert body["choices"][0]["logprobs"]["content"] == LOGPROBS


@pytest.mark.parametrize(("target", "model"), [(ANTHROPIC, None), (BEDROCK, None), (RESPONSES, "gpt-6.3-astra")])
def test_log_probabilities_that_cannot_be_had_are_material(target, model):
    assert material(CHAT, target, chat(logprobs=True), model) == {"logprobs-unavailable"}
    assert material(CHAT, target, chat(logprobs=False), model) == set()


def test_hosted_tools_become_the_targets_own():
    body = gemini(tools=[{"codeExecution": {}}, {"urlContext": {}}])
    assert [tool["name"] for tool in request(GEMINI, ANTHROPIC, body)[0]["tools"]] == ["code_execution", "web_fetch"]
    assert request(GEMINI, RESPONSES, body)[0]["tools"] == [{"type": "code_interpreter", "container": {"type": "auto"}}]
    assert (material(GEMINI, ANTHROPIC, body), material(GEMINI, RESPONSES, body)) == (set(), {"hosted-tool"})


def test_an_mcp_server_keeps_its_token_and_its_list_of_tools():
    server = SERVER | {"authorization": "t0ken", "allowed_tools": ["lines"]}
    there, _ = request(RESPONSES, ANTHROPIC, responses(tools=[server]))
    assert request(ANTHROPIC, RESPONSES, there)[0]["tools"] == [server]
    sent, _ = request(RESPONSES, GEMINI, responses(tools=[SERVER | {"authorization": "t0ken"}]))
    assert sent["tools"][0]["mcpServers"][0]["streamableHttpTransport"]["headers"] == {"Authorization": "Bearer t0ken"}


@pytest.mark.parametrize(
    ("target", "limit"),
    [
        (ANTHROPIC, {"require_approval": None}),
        (ANTHROPIC, {"headers": {"X-Key": "k"}}),
        (GEMINI, {"allowed_tools": ["lines"]}),
    ],
)
def test_an_mcp_server_is_never_offered_without_its_limits(target, limit):
    body = responses(tools=[SERVER | limit])
    assert material(RESPONSES, target, body) == {"hosted-tool"}
    assert "example.com" not in json.dumps(request(RESPONSES, target, body)[0])


def test_a_search_result_is_a_block_or_text():
    result = {
        "type": "search_result",
        "source": "rivers.md",
        "title": "Rivers",
        "content": [{"type": "text", "text": "430 km"}],
    }
    body = claude({"role": "user", "content": [result]})
    [block] = request(ANTHROPIC, BEDROCK, body)[0]["messages"][0]["content"]
    assert block == {"searchResult": {"source": "rivers.md", "title": "Rivers", "content": [{"text": "430 km"}]}}
    assert (
        request(ANTHROPIC, CHAT, body)[0]["messages"][0]["content"]
        == "Search result: Rivers\nSource: rivers.md\n430 km"
    )


def test_a_compactions_summary_is_history_but_no_part_of_an_answer():
    summary = {"type": "compaction", "content": "The user is in Prague."}
    body = claude({"role": "assistant", "content": [summary]}, ASK)
    assert "The user is in Prague." in request(ANTHROPIC, CHAT, body)[0]["messages"][0]["content"]
    answer, _ = response(ANTHROPIC, CHAT, claude_answer(summary, {"type": "text", "text": "Soon."}))
    assert hear_response(CHAT, answer).said == [("thought", "The user is in Prague."), ("text", "Soon.")]


@pytest.mark.parametrize("caller", [CHAT, RESPONSES])
def test_a_generated_image_arrives_and_can_be_shown_again(caller):
    image = {"inlineData": {"mimeType": "image/png", "data": PNG}}
    answer, _ = response(GEMINI, caller, gemini_answer(image))
    assert PNG in json.dumps(streamed(GEMINI, caller, [gemini_answer(image)]))
    body = chat(ASK, answer["choices"][0]["message"], ASK) if caller == CHAT else responses(ASK, *answer["output"], ASK)
    assert request(caller, GEMINI, body)[0]["contents"][1]["parts"] == [image]


def test_image_generation_is_a_tool_or_a_modality():
    sent, _ = request(RESPONSES, GEMINI, responses(tools=[{"type": "image_generation"}]), "gemini-3.1-flash-image")
    assert sent["generationConfig"] == {"responseModalities": ["TEXT", "IMAGE"]} and "tools" not in sent
    assert request(GEMINI, RESPONSES, sent)[0]["tools"] == [{"type": "image_generation"}]


def test_audio_goes_to_the_models_that_hear_it():
    body = gemini([{"inlineData": {"mimeType": "audio/wav", "data": "UklGRgAA"}}])
    [part] = request(GEMINI, RESPONSES, body, "gpt-audio-mini")[0]["input"][0]["content"]
    assert part == {"type": "input_audio", "audio_url": "data:audio/wav;base64,UklGRgAA"}
    assert material(GEMINI, BEDROCK, body, "mistral.voxtral-small-24b-2507") == set()
    assert material(GEMINI, BEDROCK, body) == {"media"}


def test_tiers_and_speed():
    assert request(CHAT, GEMINI, chat(service_tier="flex"))[0]["serviceTier"] == "flex"
    assert request(GEMINI, BEDROCK, gemini(serviceTier="PRIORITY"))[0]["serviceTier"] == {"type": "priority"}
    assert request(ANTHROPIC, CHAT, claude(speed="fast"))[0]["service_tier"] == "fast"
    assert request(CHAT, ANTHROPIC, chat(service_tier="fast"), "claude-opus-5")[0]["speed"] == "fast"
    assert (
        request(CHAT, ANTHROPIC, chat(service_tier="fast"), "claude-sonnet-5")[1]["request.service_tier"] == "setting"
    )
