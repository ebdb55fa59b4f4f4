"""Tools, schemas and settings are mapped where the target has them, and reported where it does not."""

import json

import pytest

from milena.ir import Translator
from tests.ir.bodies import (
    ANTHROPIC,
    ASK,
    BEDROCK,
    CHAT,
    CLOSED_SCHEMA,
    GEMINI,
    RESPONSES,
    SCHEMA,
    blocks_of,
    chat,
    chat_calls,
    chat_result,
    chat_tool,
    claude,
    claude_answer,
    claude_step,
    folded,
    gemini,
    request,
    response,
    responses,
)


def test_long_names_are_shortened_alike_everywhere_and_stay_apart():
    names = ["mcp__" + "x" * 70 + end for end in "ab"]
    source = claude(
        *claude_step("Soon.", name=names[1]),
        tools=[{"name": name, "input_schema": SCHEMA} for name in names],
        tool_choice={"type": "tool", "name": names[1]},
    )
    body, _ = request(ANTHROPIC, CHAT, source)
    first, second = (tool["function"]["name"] for tool in body["tools"])
    assert first != second and len(second) <= 64
    assert body["messages"][1]["tool_calls"][0]["function"]["name"] == second == body["tool_choice"]["function"]["name"]


def test_custom_and_namespaced_tools_go_out_as_functions_and_come_back_as_they_were():
    group = {
        "type": "namespace",
        "name": "trams",
        "tools": [{"type": "function", "name": "next", "parameters": SCHEMA}],
    }
    late = {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "patch"}]}
    sent = Translator(RESPONSES, ANTHROPIC).request(responses(late, ASK, tools=[group]))
    flat, custom = json.loads(sent.data)["tools"]
    assert list(custom["input_schema"]["properties"]) == ["input"]

    uses = [
        {"type": "tool_use", "id": "a", "name": flat["name"], "input": {"stop": "Anděl"}},
        {"type": "tool_use", "id": "b", "name": custom["name"], "input": {"input": "+ line"}},
    ]
    body, _ = response(ANTHROPIC, RESPONSES, claude_answer(*uses, stop="tool_use"), context=sent.context.encode())
    first, second = body["output"]
    assert (first["name"], first["namespace"], first["arguments"]) == ("next", "trams", '{"stop":"Anděl"}')
    assert (second["type"], second["name"], second["input"]) == ("custom_tool_call", "patch", "+ line")


def test_a_union_at_the_root_becomes_an_object_that_keeps_its_properties():
    union = {"anyOf": [SCHEMA, {"type": "object", "properties": {"line": {"type": "integer"}}}]}
    body, losses = request(CHAT, ANTHROPIC, chat(tools=[chat_tool(schema=union)]))
    schema = body["tools"][0]["input_schema"]
    assert (schema["type"], set(schema["properties"]), "anyOf" in schema) == ("object", {"stop", "line"}, False)
    assert losses["request.tools.0.function.parameters"] == "tool-schema"


def test_openapi_schemas_are_converted_by_position():
    schema = {"type": "OBJECT", "properties": {"type": {"type": "STRING", "enum": ["OBJECT"], "nullable": True}}}
    body, _ = request(GEMINI, CHAT, gemini(tools={"function_declarations": [{"name": "f", "parameters": schema}]}))
    assert body["tools"][0]["function"]["parameters"] == {
        "type": "object",
        "properties": {"type": {"type": ["string", "null"], "enum": ["OBJECT", None]}},
    }


def test_gemini_gets_json_schema_whole_under_a_legal_name():
    body, _ = request(CHAT, GEMINI, chat(tools=[chat_tool("1st", CLOSED_SCHEMA)]))
    [declaration] = body["tools"][0]["functionDeclarations"]
    assert declaration["parametersJsonSchema"] == CLOSED_SCHEMA
    assert declaration["name"].startswith("_1st")


@pytest.mark.parametrize(
    ("schema", "asked", "sent"), [(CLOSED_SCHEMA, True, True), (SCHEMA, True, False), (SCHEMA, None, False)]
)
def test_responses_is_strict_only_when_asked_and_able(schema, asked, sent):
    body, losses = request(ANTHROPIC, RESPONSES, claude(tools=[{"name": "f", "input_schema": schema, "strict": asked}]))
    assert body["tools"][0]["strict"] is sent
    assert ("request.tools.0.strict" in losses) == ((asked and not sent) or False)


def test_an_output_schema_gets_a_name_and_is_strict_if_it_qualifies():
    def sent(schema):
        source = claude(output_config={"format": {"type": "json_schema", "schema": schema}})
        return request(ANTHROPIC, CHAT, source)[0]["response_format"]["json_schema"]

    assert sent(CLOSED_SCHEMA) == {"name": "response", "schema": CLOSED_SCHEMA, "strict": True}
    assert sent(SCHEMA) == {"name": "response", "schema": SCHEMA}


@pytest.mark.parametrize(
    ("choice", "sent"),
    [("none", {"type": "none"}), ("required", {"type": "any", "disable_parallel_tool_use": True})],
)
def test_the_ban_on_parallel_calls_goes_only_where_claude_has_it(choice, sent):
    body, _ = request(CHAT, ANTHROPIC, chat(tools=[chat_tool()], tool_choice=choice, parallel_tool_calls=False))
    assert body["tool_choice"] == sent


def test_tool_settings_go_with_the_last_tool():
    body, _ = request(RESPONSES, CHAT, responses(tools=[], tool_choice="auto", parallel_tool_calls=False))
    assert body.keys() == {"model", "messages"}


def test_bedrock_forbids_calls_by_offering_no_tools_unless_the_history_needs_them():
    body, losses = request(CHAT, BEDROCK, chat(tools=[chat_tool()], tool_choice="none"))
    assert "toolConfig" not in body and losses["request.tool_choice"] == "setting"
    source = chat(ASK, chat_calls("a"), chat_result("a"), tools=[chat_tool()], tool_choice="none")
    body, losses = request(CHAT, BEDROCK, source)
    assert body["toolConfig"]["tools"] and losses["request.tool_choice"] == "tool-choice"


def test_hosted_search_is_mapped_or_is_a_material_loss_but_never_a_function():
    source = claude(tools=[{"type": "web_search_20250305", "name": "web_search", "allowed_domains": ["example.com"]}])
    assert request(ANTHROPIC, RESPONSES, source)[0]["tools"] == [
        {"type": "web_search", "filters": {"allowed_domains": ["example.com"]}}
    ]
    body, losses = request(ANTHROPIC, CHAT, source)
    assert "tools" not in body and losses == {"request.tools.0": "hosted-tool"}


@pytest.mark.parametrize(
    ("model", "members", "thinking"),
    [
        ("claude-sonnet-4-5", {"max_tokens": 32000}, {"type": "enabled", "budget_tokens": 16384}),
        ("claude-sonnet-4-5", {"max_tokens": 2000}, {"type": "enabled", "budget_tokens": 1500}),
        ("claude-sonnet-4-5", {"max_tokens": 1000}, None),
        ("claude-sonnet-4-5", {"tools": [chat_tool()], "tool_choice": "required"}, None),
        ("claude-opus-4-7", {}, {"type": "adaptive"}),
    ],
)
def test_an_effort_becomes_the_thinking_that_this_claude_takes(model, members, thinking):
    body, _ = request(CHAT, ANTHROPIC, chat(reasoning_effort="high", temperature=0.2, **members), model)
    assert body.get("thinking") == thinking
    assert ("temperature" in body) == (thinking is None)


def test_thinking_is_off_where_a_tool_loop_lost_its_signed_block():
    body, losses = request(CHAT, ANTHROPIC, chat(ASK, chat_calls("a"), chat_result("a"), reasoning_effort="low"))
    assert "thinking" not in body and not blocks_of(body, "thinking")
    assert losses["request.reasoning_effort"] == "reasoning-setting"


def test_numbers_and_ids_move_into_the_targets_range():
    body, losses = request(ANTHROPIC, RESPONSES, claude(max_tokens=1, metadata={"user_id": "u" * 150}))
    assert (body["max_output_tokens"], len(body["safety_identifier"])) == (16, 64)
    assert losses == {"request.max_tokens": "max-tokens", "request.metadata.user_id": "metadata"}


def test_a_whole_float_is_an_integer():
    assert request(CHAT, ANTHROPIC, chat(max_tokens=300.0))[0]["max_tokens"] == 300


def test_the_wish_to_cache_becomes_a_marker():
    assert "cache_control" not in request(CHAT, ANTHROPIC, chat())[0]
    assert request(CHAT, ANTHROPIC, chat(), auto_cache=True)[0]["cache_control"] == {"type": "ephemeral"}
    body, _ = request(CHAT, ANTHROPIC, chat(prompt_cache_retention="24h"))
    assert body["cache_control"] == {"type": "ephemeral", "ttl": "1h"}


def test_a_marker_becomes_a_cache_point():
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    body, losses = request(ANTHROPIC, BEDROCK, claude(system=system))
    assert body["system"] == [{"text": "Be brief."}, {"cachePoint": {"type": "default", "ttl": "1h"}}]
    assert losses == {}


def test_a_chat_stream_is_asked_for_its_usage():
    assert request(ANTHROPIC, CHAT, claude(stream=True))[0]["stream_options"] == {"include_usage": True}
    assert "stream_options" not in request(ANTHROPIC, CHAT, claude())[0]


@pytest.mark.parametrize(
    ("profile", "version", "streams"),
    [("claude-bedrock", "bedrock-2023-05-31", None), ("claude-vertex", "vertex-2023-10-16", True)],
)
def test_a_cloud_takes_a_version_in_place_of_the_model(profile, version, streams):
    result = Translator(CHAT, ANTHROPIC, model="claude-sonnet-4-5", profile=profile).request(chat(stream=True))
    body = json.loads(result.data)
    assert (body["anthropic_version"], body.get("stream"), "model" in body) == (version, streams, False)
    assert (result.model, result.stream) == ("claude-sonnet-4-5", True)


def test_a_new_model_in_the_same_format_gets_its_own_member_for_the_limit():
    body, _ = request(CHAT, CHAT, chat(max_tokens=50, min_p=0.1), "gpt-5")
    assert body == chat(max_completion_tokens=50, min_p=0.1, model="gpt-5")


def with_output(schema):
    return chat(response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}})


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"type": "object", "properties": {"counts": {"type": "object", "additionalProperties": {"type": "integer"}}}},
        {"type": "object", "properties": {"next": {"$ref": "#"}}},
        {**SCHEMA, "$defs": {"a": {"items": {"$ref": "#/$defs/b"}}, "b": {"items": {"$ref": "#/$defs/a"}}}},
    ],
    ids=["any object", "map", "recursive root", "recursive definitions"],
)
def test_an_output_schema_that_claude_cannot_enforce_is_a_material_loss(schema):
    body, losses = request(CHAT, ANTHROPIC, with_output(schema))
    assert "output_config" not in body and losses["request.response_format"] == "output-constraint"


def test_bounds_that_claude_refuses_move_to_the_description():
    body, _ = request(CHAT, ANTHROPIC, with_output({"properties": {"stops": {"type": "array", "minItems": 3}}}))
    stops = body["output_config"]["format"]["schema"]["properties"]["stops"]
    assert stops == {"type": "array", "description": '{"minItems":3}'}


def test_openai_takes_only_an_object_as_output_and_no_array_without_items():
    config = {"responseMimeType": "application/json", "responseSchema": {"type": "ARRAY"}}
    assert set(request(GEMINI, CHAT, gemini(generationConfig=config))[1].values()) == {"output-constraint"}
    tool = {"name": "f", "input_schema": {"properties": {"stops": {"type": "array"}}}}
    body, _ = request(ANTHROPIC, RESPONSES, claude(tools=[tool]))
    assert body["tools"][0]["parameters"]["properties"]["stops"] == {"type": "array", "items": {}}


def test_json_mode_gets_the_word_where_openai_looks_for_it():
    body, _ = request(GEMINI, CHAT, gemini(generationConfig={"responseMimeType": "application/json"}))
    assert body["messages"][0]["content"] == "Answer in JSON."
    source = chat({"role": "system", "content": "Use JSON."}, ASK, response_format={"type": "json_object"})
    body, _ = request(CHAT, RESPONSES, source)
    assert (body["instructions"], body["input"][0]["content"]) == ("Use JSON.", "Answer in JSON.")


@pytest.mark.parametrize(("given", "sent"), [(["\n"], None), (["\n", "END"], ["END"])])
def test_claude_takes_no_blank_stop_sequence(given, sent):
    body, losses = request(CHAT, ANTHROPIC, chat(stop=given))
    assert (body.get("stop_sequences"), losses["request.stop"]) == (sent, "emulated")


def test_tools_that_the_target_would_refuse_are_a_material_loss():
    body, losses = request(
        ANTHROPIC, CHAT, claude(tools=[{"name": f"t{n}", "input_schema": SCHEMA} for n in range(129)])
    )
    assert (len(body["tools"]), losses) == (128, {"request.tools.128": "tool-limit"})
    _, losses = request(CHAT, ANTHROPIC, chat(tools=[chat_tool(schema={"properties": {"$filter": {}}})]))
    assert losses["request.tools.0"] == "tool-limit"


def test_edits_that_clear_thinking_go_with_the_thinking():
    edits = [{"type": "clear_thinking_20251015"}, {"type": "clear_tool_uses_20250919"}]
    source = claude(thinking={"type": "enabled", "budget_tokens": 2000}, context_management={"edits": edits})
    assert request(ANTHROPIC, ANTHROPIC, source)[0]["context_management"]["edits"] == edits
    body, losses = request(ANTHROPIC, ANTHROPIC, source, "claude-3-5-haiku-latest")
    assert body["context_management"]["edits"] == edits[1:] and "request.context_management.edits.0" in losses


def test_a_new_model_in_the_same_format_keeps_what_that_format_takes():
    assert request(ANTHROPIC, ANTHROPIC, claude(metadata={"user_id": "u" * 150}))[1] == {}
    dynamic = gemini(generationConfig={"thinkingConfig": {"thinkingBudget": -1}})
    assert request(GEMINI, GEMINI, dynamic, "gemini-2.5-pro") == (dynamic, {})


def test_a_caller_of_the_old_functions_gets_a_function_call():
    context = Translator(CHAT, ANTHROPIC).request(chat(functions=[{"name": "next", "parameters": SCHEMA}])).context
    answer = claude_answer({"type": "tool_use", "id": "a", "name": "next", "input": {}}, stop="tool_use")
    [choice] = response(ANTHROPIC, CHAT, answer, context=context)[0]["choices"]
    assert (choice["message"]["function_call"], choice["finish_reason"]) == (
        {"name": "next", "arguments": "{}"},
        "function_call",
    )
    chunks = Translator(ANTHROPIC, CHAT).response_as_stream(answer, context=context).data
    assert folded(CHAT, ANTHROPIC, chunks)["content"][0]["name"] == "next" and b'"function_call"' in chunks[-2]
