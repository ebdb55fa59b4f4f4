"""`--max-dollars`: a run is never billed more, whatever its requests hold."""

import asyncio
import math
from collections import Counter
from pathlib import Path

import pytest
from aiohttp import web

from milena.ir.formats import get_format
from milena.workers.executor.unseen_input import most_unseen_tokens
from tests.support.pipeline import chat_error, provider_table
from tests.topics.samples import chat_request
from tests.workers.files.support import save, user
from tests.workers.transfer.local_runs import (
    A_CALL,
    PRICES,
    answer,
    calls,
    log_of,
    logged,
    run,
)


def test_a_cap_stops_the_run_and_the_next_one_goes_on(provider):
    log_of(*range(30))
    done = run("--to", "a/m,b/m", "--max-dollars", 0.05)
    assert (done.status, provider.dollars, "having spent $0.048" in done.err) == (1, 0.048, True)
    assert Counter(each.status for call in calls() for each in call.answers.values()) == {200: 16, None: 44}
    assert (run("--to", "a/m,b/m", "--max-dollars", 100).status, provider.dollars) == (0, 0.18)
    assert provider.most_open > 5


def test_calls_at_once_do_not_pass_the_cap_when_answers_turn_long(provider):
    log_of(1, 2, 3, *(f"long {number}" for number in range(40)), max_completion_tokens=4000)
    assert run("--to", "a/m", "--max-dollars", 0.5).status == 1
    assert (0.4 < provider.dollars <= 0.5, provider.most_open > 1) == (True, True)


@pytest.mark.parametrize("cap", [0.0005, 0.004, 0.02])
def test_a_lone_long_answer_does_not_pass_the_cap_and_is_not_kept_cut(provider, cap):
    save("in.jsonl", {"request": {"model": "gpt-4.1", "messages": [user("long")]}})
    assert run("--to", "a/m", "--max-dollars", cap).status == 1
    assert (provider.dollars <= cap, calls()[0].answers["a/m"].status) == (True, None)
    assert run("--to", "a/m", "--max-dollars", 1).status == 0
    assert calls()[0].answers["a/m"].usage.output_tokens == 4000


PDF = {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBERi0="}}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0K"}}


@pytest.mark.parametrize(
    ("members", "tokens", "made_under"),
    [
        ({"messages": [user([PDF])]}, 1_000_000, ["--max-dollars", 3]),
        ({"messages": [user([PICTURE] * 3)]}, 140_000, ["--max-dollars", 0.5]),
        ({"messages": [user("News?")], "web_search_options": {}}, 5_000_000, []),
    ],
    ids=["pdf", "pictures", "search"],
)
def test_a_call_that_may_be_billed_far_above_its_size_is_left_for_a_higher_cap(provider, members, tokens, made_under):
    async def bill(call):
        billed = 1000 if call.prompt.isdigit() else tokens
        provider.dollars += (billed * 2 + 100 * 10) / 1e6
        return web.json_response(answer("Yes.", prompt_tokens=billed))

    provider.script = bill
    save("in.jsonl", logged("1"), logged("odd") | {"request": chat_request() | members}, logged("2"))
    done = run("--to", "a/m", "--max-dollars", 0.25)
    assert (done.status, provider.dollars) == (1, 0.006)
    assert "could have passed --max-dollars: 1." in done.err
    assert made_under or run("--to", "a/m", "--max-dollars", 1000).status == 1
    assert (run("--to", "a/m", *made_under).status, provider.calls.total()) == (0, 3)


@pytest.mark.parametrize(
    ("format", "seller", "model", "members", "cap"),
    [
        (
            "anthropic",
            "anthropic",
            "claude-opus-5",
            {"messages": [user("7" * 100_000)], "max_tokens": 200, "cache_control": {"type": "ephemeral", "ttl": "1h"}},
            0.9,
        ),
        (
            "anthropic",
            "anthropic",
            "claude-opus-5",
            {"messages": [user("7" * 100_000)], "max_tokens": 200, "speed": "fast"},
            0.9,
        ),
        (
            "anthropic",
            "anthropic",
            "claude-opus-5",
            {"messages": [user("Hi")], "max_tokens": 9, "fallbacks": [{"model": "other"}]},
            100,
        ),
        ("openai-chat", "openai", "gpt-5", {"messages": [user("7" * 100_000)], "service_tier": "priority"}, 0.2),
        ("openai-responses", "openai", "gpt-5", {"input": "Hi", "multi_agent": {"enabled": True}}, 100),
        ("gemini", "google", "gemini-3.1-pro-preview", {"contents": [{"parts": [{"text": "7" * 500_000}]}]}, 1.5),
        (
            "gemini",
            "google",
            "gemini-embedding-2",
            {"content": {"parts": [{"fileData": {"mimeType": "video/mp4", "fileUri": "files/v"}}]}},
            0.001,
        ),
    ],
    ids=["long cache", "fast", "fallbacks", "priority", "agents", "long context", "embedded video"],
)
def test_a_request_that_asks_for_a_dearer_rate_counts_at_that_rate(provider, format, seller, model, members, cap):
    Path("m.toml").write_text(provider_table("a", provider.url, format, f'price_list = "{seller}"'))
    request = members if format == "gemini" else {"model": model} | members
    save("in.jsonl", {"format": format, "model": model, "request": request})
    done = run("--to", f"a/{model}", "--max-dollars", cap)
    assert (done.status, provider.calls.total(), "--max-dollars" in done.err) == (1, 0, True)


@pytest.mark.parametrize(
    ("format", "tool", "is_hosted"),
    [
        ("gemini", {"computerUse": {}}, False),
        ("gemini", {"functionDeclarations": [], "retrieval": None}, False),
        ("gemini", {"googleMaps": {}}, True),
        ("openai-responses", {"type": "shell", "environment": {"type": "local"}}, False),
        ("openai-responses", {"type": "shell", "environment": {"type": "container_auto"}}, True),
        ("openai-responses", {"type": "file_search", "vector_store_ids": ["v"]}, True),
        ("anthropic", {"type": "bash_20250124", "name": "bash"}, False),
    ],
)
def test_only_a_tool_that_the_provider_runs_has_no_bound(format, tool, is_hosted):
    request = get_format(format).read_request({"tools": [tool], "input": "", "messages": [], "contents": []}, "m")
    assert most_unseen_tokens(request, 1000) == (math.inf if is_hosted else 0)


@pytest.mark.parametrize("start", ["", "<img src=data:image/png;base64,"])
def test_text_of_a_token_for_each_byte_does_not_pass_the_cap(provider, start):
    log_of(start + "7" * 100_000)
    assert (run("--to", "a/m", "--max-dollars", 0.15).status, provider.calls.total()) == (1, 0)


def history_with(arguments):
    """For Gemini, whose arguments are not within a string."""
    use, result = {"name": "f", "args": arguments}, {"name": "f", "response": {}}
    turns = [("user", {"text": "Hi"}), ("model", {"functionCall": use}), ("user", {"functionResponse": result})]
    return {"model": "g", "request": {"contents": [{"role": role, "parts": [part]} for role, part in turns]}}


@pytest.mark.parametrize("arguments", [{}, {"n": 500}, {"max_tokens": 5}])
def test_a_tools_arguments_are_not_taken_for_the_requests_settings(provider, arguments):
    limits = []

    async def gemini(call):
        limits.append(call.body.get("generationConfig", {}).get("maxOutputTokens", 0))
        return web.json_response({"candidates": [{"content": {"parts": [{"text": "Yes."}]}, "finishReason": "STOP"}]})

    provider.script = gemini
    Path("m.toml").write_text(provider_table("g", provider.url, "gemini", PRICES))
    save("in.jsonl", history_with(arguments))
    assert (run("--to", "g/m", "--max-dollars", 0.02).status, [1500 < each < 2000 for each in limits]) == (0, [True])


@pytest.mark.parametrize("model", ["gpt-5", "unknown"])
def test_calls_at_once_do_not_pass_the_cap_with_a_models_longest_answers(provider, model):
    async def think(call):
        tokens = call.body.get("max_completion_tokens", 128_000) if call.prompt.startswith("long") else 100
        provider.dollars += tokens * 10 / 1e6
        await asyncio.sleep(0.05)
        return web.json_response(answer("Done.", tokens))

    provider.script = think
    Path("m.toml").write_text(provider_table("a", provider.url, more=PRICES.replace("{ m =", f"{{ {model} =")))
    prompts = ["first", *(f"long {number}" for number in range(10))]
    save("in.jsonl", *({"request": {"model": "gpt-5", "messages": [user(each)]}} for each in prompts))
    assert (run("--to", f"a/{model}", "--max-dollars", 3).status, 2 < provider.dollars <= 3) == (1, True)


@pytest.mark.parametrize(
    ("status", "message"),
    [(400, "max_tokens is too large."), (400, "The maximum context length is 8192."), (422, "No.")],
)
def test_a_model_that_refuses_the_added_limit_is_asked_with_a_lower_one(provider, status, message):
    async def strict(call):
        if call.body.get("max_completion_tokens", call.body.get("max_tokens", 0)) > 8192:
            return chat_error(status, message, "invalid_request_error")
        return web.json_response(answer("Yes."))

    provider.script = strict
    save("in.jsonl", *({"request": {"model": "gpt-4.1", "messages": [user(str(each))]}} for each in range(30)))
    assert run("--to", "a/m", "--max-dollars", 1).status == 0
    assert {call.answers["a/m"].cost_dollars for call in calls()} == {A_CALL}


def test_calls_that_are_billed_and_then_lost_count_for_the_most_that_they_can_cost(provider):
    async def break_off(call):
        provider.dollars += (1000 * 2 + min(8000, call.body["max_completion_tokens"]) * 10) / 1e6
        response = web.StreamResponse(headers={"Content-Length": "1000"})
        await response.prepare(call.request)
        call.request.transport.close()
        return response

    provider.script = break_off
    log_of(*range(10), max_completion_tokens=8000)
    done = run("--to", "a/m", "--max-dollars", 0.2)
    assert (0.1 < provider.dollars <= 0.2, "having spent up to $0.2" in done.err) == (True, True)


def test_a_server_that_takes_no_limit_gets_no_call_that_needs_one(provider):
    async def strict(call):
        return chat_error(400, "max_tokens is not supported.", "invalid_request_error")

    provider.script = strict
    save("in.jsonl", logged("one") | {"request": {"model": "gpt-4.1", "messages": [user("one")]}})
    assert "could have passed --max-dollars: 1." in run("--to", "a/m", "--max-dollars", 0.02).err


@pytest.mark.parametrize(
    "message", ["No.", "The maximum context length is 8192 tokens. Lower max_tokens or the prompt."]
)
def test_a_request_that_is_refused_under_any_limit_has_failed(provider, message):
    async def refuse(call):
        return chat_error(400, message, "invalid_request_error")

    provider.script = refuse
    save("in.jsonl", {"request": {"model": "gpt-4.1", "messages": [user("bad")]}})
    run("--to", "a/m", "--max-dollars", 1)
    assert [call.answers["a/m"].status for call in calls()] == [400]


def test_an_answer_with_no_counts_is_taken_to_have_cost_the_most(provider):
    async def reason_unseen(call):
        provider.dollars += (20 * 2 + call.body["max_completion_tokens"] * 10) / 1e6
        return web.json_response(answer("Yes.") | {"usage": None})

    provider.script = reason_unseen
    log_of(*range(20), max_completion_tokens=8000)
    assert "having spent up to" in run("--to", "a/m", "--max-dollars", 0.2).err
    assert 0.1 < provider.dollars <= 0.2
