"""What today's models refuse, and what they are sent in its place."""

import json

import pytest

from milena.ir import Translator
from tests.ir.bodies import (
    ANTHROPIC,
    BEDROCK,
    CHAT,
    CLOSED_SCHEMA,
    GEMINI,
    RESPONSES,
    SCHEMA,
    blocks_of,
    chat,
    chat_tool,
    claude,
    claude_step,
    material,
    request,
    responses,
)

TOOLS = [{"name": "f", "input_schema": SCHEMA}]
PNG, JPEG = "iVBORw0KGgoAAAANSUhEUg==", "/9j/4AAQSkZJRgABAQAAAQ=="
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}


def failed_step(content):
    *turns, last = claude_step(content)
    last["content"][0]["is_error"] = True
    return claude(*turns, last)


@pytest.mark.parametrize("source", [ANTHROPIC, CHAT])
@pytest.mark.parametrize(("model", "effort"), [("gpt-6-luna", "none"), ("gpt-5.4", None), ("gpt-5.5", None)])
def test_tools_on_chat_switch_reasoning_off_where_they_must(source, model, effort):
    body = claude(tools=TOOLS) if source == ANTHROPIC else chat(tools=[chat_tool()])
    assert request(source, CHAT, body, model)[0].get("reasoning_effort") == effort


@pytest.mark.parametrize("model", ["gpt-6.3-astra", "gpt-7", "gpt-unheard-of"])
def test_a_model_that_always_reasons_takes_tools_only_in_responses(model):
    assert material(ANTHROPIC, CHAT, claude(tools=TOOLS), model) == {"tool-limit"}
    assert material(ANTHROPIC, RESPONSES, claude(tools=TOOLS), model) == set()


@pytest.mark.parametrize(
    ("model", "thinking", "kept"),
    [
        ("gpt-6-luna", "disabled", True),
        ("gpt-6-luna", None, False),
        ("gpt-5.4", None, True),
        ("gpt-6-astra", "disabled", False),
    ],
)
def test_a_temperature_goes_only_without_reasoning(model, thinking, kept):
    body = claude(temperature=0.2, thinking=thinking and {"type": thinking})
    assert ("temperature" in request(ANTHROPIC, RESPONSES, body, model)[0]) is kept


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        ("claude-opus-5", "disabled"),
        ("claude-sonnet-5-5", "between_tools"),
        ("claude-opus-5-6", None),
        ("claude-opus-6", None),
    ],
)
def test_each_claude_is_told_not_to_think_in_its_own_way(model, kind):
    sent, _ = request(RESPONSES, ANTHROPIC, responses(reasoning={"effort": "none", "summary": "auto"}), model)
    assert sent.get("thinking") == (kind and {"type": kind})


@pytest.mark.parametrize("target", [ANTHROPIC, BEDROCK])
@pytest.mark.parametrize(
    ("model", "refuses"),
    [("claude-opus-5-6", True), ("us.anthropic.claude-sonnet-5-5-v1:0", True), ("us.anthropic.claude-sonnet-5", False)],
)
def test_the_newest_claudes_cannot_be_forced_to_call(target, model, refuses):
    body = chat(tools=[chat_tool()], tool_choice="required")
    assert material(CHAT, target, body, model) == ({"tool-choice"} if refuses else set())


def test_deepseek_stops_thinking_for_a_forced_tool():
    sent, _ = request(ANTHROPIC, CHAT, claude(tools=TOOLS, tool_choice={"type": "any"}), "deepseek-v4-pro")
    assert (sent["thinking"], sent["tool_choice"]) == ({"type": "disabled"}, "required")


def test_claudes_limits_on_strict_tools():
    tools = [chat_tool(f"t{n}", CLOSED_SCHEMA, strict=True) for n in range(22)]
    assert [tool.get("strict") for tool in request(CHAT, ANTHROPIC, chat(tools=tools))[0]["tools"]] == [True] * 20 + [
        None
    ] * 2
    unions = CLOSED_SCHEMA | {"properties": {"stop": {"type": ["string", "null"]}}}
    tools = [chat_tool(f"t{n}", unions, strict=True) for n in range(17)]
    assert sum("strict" in tool for tool in request(CHAT, ANTHROPIC, chat(tools=tools))[0]["tools"]) == 16


def test_an_old_draft_of_json_schema_is_rewritten():
    old = {"at": {"type": "array", "items": [{"type": "number"}]}, "n": {"minimum": 0, "exclusiveMinimum": True}}
    sent, _ = request(CHAT, ANTHROPIC, chat(tools=[chat_tool(schema={"type": "object", "properties": old})]))
    new = {"at": {"type": "array", "prefixItems": [{"type": "number"}]}, "n": {"exclusiveMinimum": 0}}
    assert sent["tools"][0]["input_schema"]["properties"] == new


def test_a_unicode_pattern_is_described_for_openai():
    schema = {"type": "object", "properties": {"k": {"type": "string", "pattern": r"\p{L}+"}}}
    sent, _ = request(ANTHROPIC, RESPONSES, claude(tools=[{"name": "f", "input_schema": schema}]))
    assert sent["tools"][0]["parameters"]["properties"]["k"].keys() == {"type", "description"}


@pytest.mark.parametrize(
    ("content", "text"), [("3 rows", "Error: 3 rows"), ("", "Error: the tool call failed."), ("Error 7", "Error 7")]
)
def test_a_failed_result_says_so_where_it_cannot_be_flagged(content, text):
    assert request(ANTHROPIC, CHAT, failed_step(content))[0]["messages"][-1]["content"] == text
    assert request(ANTHROPIC, RESPONSES, failed_step(content))[0]["input"][-1]["output"] == text
    sent, _ = request(ANTHROPIC, BEDROCK, failed_step(content), "us.meta.llama4-scout-17b-instruct-v1:0")
    assert sent["messages"][-1]["content"] == [{"toolResult": {"toolUseId": "toolu_1", "content": [{"text": text}]}}]


def test_claude_gets_a_failed_result_with_text_alone():
    result, image = request(ANTHROPIC, BEDROCK, failed_step([IMAGE]))[0]["messages"][-1]["content"]
    assert result["toolResult"]["status"] == "error" and [*result["toolResult"]["content"][0]] == ["text"]
    assert image["image"]["source"]["bytes"] == PNG


def test_an_image_gets_the_type_of_its_bytes():
    body = chat(
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{JPEG}"}}]}
    )
    assert blocks_of(request(CHAT, ANTHROPIC, body)[0], "image")[0]["source"]["media_type"] == "image/jpeg"


@pytest.mark.parametrize(
    ("target", "model"), [(BEDROCK, "mistral.mistral-large-2407-v1:0"), (CHAT, "mistral-large-latest")]
)
def test_the_assistant_speaks_between_results_and_the_user(target, model):
    sent, _ = request(
        ANTHROPIC, target, claude(*claude_step("Soon.", after=[{"type": "text", "text": "Go on."}])), model
    )
    assert [message["role"] for message in sent["messages"][-2:]] == ["assistant", "user"]
    assert "Go on." in json.dumps(sent["messages"][-1])


def test_a_cache_point_moves_past_a_document_that_is_no_pdf():
    source = {"type": "text", "media_type": "text/plain", "data": "Notes."}
    document = {"type": "document", "source": source, "cache_control": {"type": "ephemeral"}}
    sent, _ = request(
        ANTHROPIC, BEDROCK, claude({"role": "user", "content": [document, {"type": "text", "text": "Read."}]})
    )
    assert [next(iter(block)) for block in sent["messages"][0]["content"]] == ["document", "text", "cachePoint"]


@pytest.mark.parametrize(("profile", "flag"), [(None, {"includeServerSideToolInvocations": True}), ("vertex", None)])
def test_search_beside_functions_on_gemini(profile, flag):
    body = claude(tools=[*TOOLS, {"type": "web_search_20250305", "name": "web_search"}])
    sent, _ = request(ANTHROPIC, GEMINI, body, "gemini-unheard-of", profile=profile)
    assert (len(sent["tools"]), sent.get("toolConfig")) == (2, flag)


def test_perplexity_takes_no_tools_and_no_json_mode():
    assert material(ANTHROPIC, CHAT, claude(tools=TOOLS), "sonar-pro") == {"tool-limit"}
    result = Translator(CHAT, CHAT, model="sonar-pro").request(chat(response_format={"type": "json_object"}))
    assert "response_format" not in json.loads(result.data) and result.context.json == "object"


def test_many_references_to_one_definition_are_merged_once():
    definition = {"properties": {f"p{n}": {"type": "string"} for n in range(10_000)}}
    schema = {"anyOf": [{"$ref": "#/$defs/big"}] * 10_000, "$defs": {"big": definition}}
    sent, _ = request(CHAT, RESPONSES, chat(tools=[chat_tool(schema=schema)]))
    assert sent["tools"][0]["parameters"]["properties"] == definition["properties"]
