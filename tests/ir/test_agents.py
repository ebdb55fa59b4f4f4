"""What coding agents send: searches for tools, tasks for other agents, and signatures that their clients keep."""

import json

import pytest

from milena.ir import Translator
from tests.ir.bodies import (
    ANTHROPIC,
    ASK,
    BEDROCK,
    CHAT,
    GEMINI,
    MODELS,
    RESPONSES,
    SCHEMA,
    blocks_of,
    chat,
    chat_calls,
    chat_result,
    claude,
    claude_answer,
    claude_events,
    claude_step,
    gemini,
    material,
    request,
    response,
    responses,
    streamed,
)
from tests.properties.running import parsed

DEFERRED = {"name": "fares", "input_schema": SCHEMA, "defer_loading": True}
HOSTED_SEARCH = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
OWN_SEARCH = {"type": "tool_search", "execution": "client", "description": "Find tools.", "parameters": SCHEMA}
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "c2lnbmVk"}


@pytest.mark.parametrize("target", [CHAT, RESPONSES, GEMINI, BEDROCK])
def test_a_tool_that_claude_code_loaded_is_named_and_offered(target):
    tools = [{"name": "departures", "input_schema": SCHEMA}, DEFERRED]
    body = claude(*claude_step([{"type": "tool_reference", "tool_name": "fares"}]), tools=tools)
    sent = Translator(ANTHROPIC, target, model=MODELS[target]).request(body).data
    assert b"The tool fares is now available." in sent and b'"name":"fares"' in sent and b"defer" not in sent


def test_hosted_tool_search_keeps_unused_tools_deferred():
    body = claude(*claude_step("Soon."), tools=[DEFERRED | {"name": "departures"}, DEFERRED, HOSTED_SEARCH])
    tools = request(ANTHROPIC, RESPONSES, body, "gpt-6-luna")[0]["tools"]
    assert [(tool["type"], tool.get("defer_loading")) for tool in tools] == [
        ("function", None),
        ("function", True),
        ("tool_search", None),
    ]
    assert [tool.get("defer_loading") for tool in request(ANTHROPIC, RESPONSES, body, "gpt-4.1")[0]["tools"]] == [
        None,
        None,
    ]
    assert material(ANTHROPIC, GEMINI, body) == set()


@pytest.mark.parametrize("stream", [False, True])
def test_codex_runs_its_own_tool_search_through_claude(stream):
    out = Translator(RESPONSES, ANTHROPIC, model="claude-opus-5")
    first = out.request(responses(tools=[OWN_SEARCH]))
    use = {
        "type": "tool_use",
        "id": "toolu_1",
        "name": json.loads(first.data)["tools"][0]["name"],
        "input": {"stop": "mail"},
    }
    if stream:
        answer = streamed(ANTHROPIC, RESPONSES, claude_events((use, [], {}), stop="tool_use"), context=first.context)[
            -1
        ]["response"]
    else:
        answer, _ = response(ANTHROPIC, RESPONSES, claude_answer(use, stop="tool_use"), context=first.context)
    [call] = answer["output"]
    assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", {"stop": "mail"})

    found = {
        "type": "namespace",
        "name": "mail",
        "tools": [{"type": "function", "name": "send", "defer_loading": True}],
    }
    output = {"type": "tool_search_output", "execution": "client", "call_id": call["call_id"], "tools": [found]}
    second = json.loads(out.request(responses(ASK, call, output, tools=[OWN_SEARCH])).data)
    assert blocks_of(second, "tool_use") == [use]
    assert second["tools"][1]["name"] in blocks_of(second, "tool_result")[0]["content"]


@pytest.mark.parametrize(("task", "lost"), [("Count the trams.", set()), ("gAAAAABpzfWE", {"provider-content"})])
def test_a_sub_agents_task_arrives_unless_it_is_really_encrypted(task, lost):
    item = {
        "type": "agent_message",
        "author": "/lead",
        "content": [{"type": "encrypted_content", "encrypted_content": task}],
    }
    assert material(RESPONSES, ANTHROPIC, responses(item)) == lost
    assert (task in json.dumps(request(RESPONSES, ANTHROPIC, responses(item))[0])) is not bool(lost)


def test_the_last_update_sets_the_effort_and_the_tools():
    tools = {
        "add": [{"definition": {"type": "function", "name": "maps"}}],
        "remove": [{"type": "function", "name": "fares"}],
    }
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}, "tools": tools}
    body = responses(ASK, update, reasoning={"effort": "low"}, tools=[{"type": "function", "name": "fares"}])
    sent = json.loads(Translator(RESPONSES, ANTHROPIC, model="claude-sonnet-5").request(body).data)
    assert (sent["output_config"]["effort"], sent["tools"][1]["name"]) == ("high", "maps")
    assert "fares is no longer available" in sent["messages"][0]["content"][-1]["text"]


@pytest.mark.parametrize("stream", [False, True])
def test_claudes_thinking_survives_a_client_that_keeps_signatures_only_on_calls(stream):
    blocks = [
        THINKING,
        {"type": "text", "text": "Looking."},
        {"type": "tool_use", "id": "toolu_1", "name": "f", "input": {}},
    ]
    answer = claude_answer(*blocks, stop="tool_use")
    back = Translator(ANTHROPIC, GEMINI)
    chunks = parsed(back.response_as_stream(answer).data if stream else [back.response(answer).data])
    kept = [part for chunk in chunks for part in chunk["candidates"][0]["content"]["parts"] if not part.get("thought")]
    result = {"functionResponse": {"id": "toolu_1", "name": "f", "response": {"output": "ok"}}}
    sent, _ = request(GEMINI, ANTHROPIC, gemini([{"text": "Go."}], kept, [result]))
    assert sent["messages"][1]["content"] == blocks


def test_earlier_texts_get_their_phase():
    body = chat(
        ASK, chat_calls("a") | {"content": "Looking."}, chat_result("a"), {"role": "assistant", "content": "Soon."}, ASK
    )
    items = request(CHAT, RESPONSES, body, "gpt-6-luna")[0]["input"]
    assert [item["phase"] for item in items if item.get("role") == "assistant"] == ["commentary", "final_answer"]


@pytest.mark.parametrize("target", [GEMINI, RESPONSES])
@pytest.mark.parametrize(("mode", "searches"), [("auto", True), ("none", False)])
def test_a_hosted_search_alone_goes_without_a_tool_choice(target, mode, searches):
    """Claude Code searches the web in a request of its own. Gemini refuses a choice where there is no function."""
    body = claude(tools=[{"type": "web_search_20250305", "name": "web_search"}], tool_choice={"type": mode})
    sent, _ = request(ANTHROPIC, target, body)
    assert ("tools" in sent, sent.keys() & {"toolConfig", "tool_choice"}) == (searches, set())
    assert not material(ANTHROPIC, target, body)
