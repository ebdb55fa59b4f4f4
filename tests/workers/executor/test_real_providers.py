"""What passes between an SDK and a provider beside the bodies, through the gateway, a worker and an executor."""

import asyncio
import json
from collections import defaultdict

import anthropic
import openai
import pytest
from aiohttp import web

from tests.support.pipeline import Pipeline, Scripted, chat_error, provider_table, sse
from tests.topics.samples import anthropic_message, chat_chunks, chat_request, chat_response, chat_text

PATIENCE = 4  # seconds, of the worker and of the gateway
THREADS = "message-threads-2026-08-12"
seen = defaultdict(list)


async def script(call):
    name = call.request.path.split("/")[1]
    seen[name].append(call)
    if name == "claude":
        if "thread" in call.body and THREADS not in call.request.headers.get("anthropic-beta", ""):
            return chat_error(400, "thread: Extra inputs are not permitted", "invalid_request_error")
        message = anthropic_message("Done.")
        if call.prompt == "Add.":
            use = {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {"a": 1, "b": 2}}
            message |= {"content": [use], "stop_reason": "tool_use"}
        return web.json_response(message, headers={"request-id": "req_claude"})
    if name == "empty":
        return web.json_response(chat_response({}) | {"choices": []}, headers={"x-request-id": "req_empty"})
    if name == "strict":
        if "stream_options" in call.body:
            return chat_error(400, 'json: unknown field "stream_options"', "invalid_request_error")
        return web.Response(body=b"".join(map(sse, chat_chunks("Done."))), content_type="text/event-stream")
    if name == "account":
        if b"gAAAA" in call.data:
            error = {"message": "The encrypted content gAAA...== could not be verified."}
            return web.json_response({"error": error | {"code": "invalid_encrypted_content"}}, status=400)
        output = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
        return web.json_response({"id": "resp_1", "object": "response", "status": "completed", "output": [output]})
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "x-request-id": "req_chat"})
    await response.prepare(call.request)
    first, *rest = chat_chunks("Let me ", "think.")
    await response.write(sse(first))
    for _ in range(20 * PATIENCE):
        await asyncio.sleep(0.1)
        await response.write(b": processing\n\n")
    await response.write(b"".join(map(sse, rest)))
    return response


@pytest.fixture(scope="module")
def pipeline(kafka, tmp_path_factory):
    formats = {"claude": "anthropic", "account": "openai-responses"}
    formats |= dict.fromkeys(("empty", "pensive", "strict"), "openai-chat")
    with Scripted(script) as server:
        toml = f"idle_timeout = {PATIENCE}\n[gateway]\ntimeout = {PATIENCE}\n"
        toml += "".join(provider_table(name, f"{server.url}/{name}", api) for name, api in formats.items())
        toml += '[models]\nsturdy = ["empty/a", "claude/claude-opus-5"]\n'
        toml += "".join(f'{name} = "{name}/m"\n' for name in formats)
        with Pipeline(kafka, tmp_path_factory.mktemp("providers"), toml, partitions=1) as pipeline:
            gateway = pipeline.start_gateway()
            pipeline.start_all("worker", "execute")
            url = gateway.ready().url
            pipeline.use(lambda client: client.call(chat_request(), to="claude"))
            pipeline.claude = anthropic.Anthropic(base_url=url, api_key="dummy")
            pipeline.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="dummy")
            yield pipeline


def test_an_empty_answer_fails_over_with_the_callers_betas_and_the_request_id_comes_back(pipeline):
    answer = pipeline.claude.beta.messages.with_raw_response.create(
        model="sturdy", max_tokens=9, messages=[{"role": "user", "content": "Hi"}], betas=["one", "two"]
    )
    assert (answer.parse().content[0].text, answer.headers["llm-provider-request-id"]) == ("Done.", "req_claude")
    assert [call.request.headers.get("anthropic-beta") for call in seen["empty"]] == [None]
    assert seen["claude"][-1].request.headers["anthropic-beta"] == "one,two"


def test_a_server_that_refuses_to_be_asked_for_usage_still_streams(pipeline):
    create, asked = pipeline.openai.chat.completions.create, chat_request(model="strict")
    assert chat_text([chunk.to_dict() for chunk in create(**asked, stream=True)]) == "Done."
    with pipeline.claude.messages.stream(model="strict", max_tokens=9, messages=asked["messages"]) as stream:
        assert stream.get_final_text() == "Done."
    with pytest.raises(openai.BadRequestError, match="stream_options"):
        create(**asked, stream=True, stream_options={"include_usage": True})


def test_the_tool_runner_keeps_its_thread(pipeline):
    @anthropic.beta_tool
    def add(a: int, b: int) -> str:
        """Add two numbers."""
        return str(a + b)

    seen["claude"].clear()
    runner = pipeline.claude.beta.messages.tool_runner(
        model="claude", max_tokens=9, tools=[add], messages=[{"role": "user", "content": "Add."}]
    )
    assert runner.until_done().content[0].text == "Done."
    assert ["thread" in call.body for call in seen["claude"]] == [True, True]
    assert seen["claude"][1].body["messages"][-1]["content"][0]["content"] == "3"


def test_comments_keep_a_stream_alive_and_reach_no_caller(pipeline):
    def through_gateway():
        with pipeline.openai.chat.completions.create(**chat_request(model="pensive"), stream=True) as stream:
            return chat_text([chunk.to_dict() for chunk in stream]), stream.response.headers["llm-provider-request-id"]

    async def through_client(client):
        chunks = [chunk async for chunk in client.stream(chat_request(), to="pensive", timeout=PATIENCE)]
        return chat_text([chunk.json() for chunk in chunks]), chunks[0].request_id

    both = pipeline.use(lambda client: asyncio.gather(asyncio.to_thread(through_gateway), through_client(client)))
    assert both == [("Let me think.", "req_chat")] * 2


def test_another_accounts_reasoning_is_left_out_and_reported(pipeline):
    history = [
        {"role": "user", "content": "Add."},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAAB"},
        {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "add", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call_1", "output": "3"},
    ]
    answer = pipeline.openai.responses.with_raw_response.create(model="account", input=history)
    assert answer.parse().output_text == "Done." and "signature" in answer.headers["llm-losses"]
    first, second = (json.dumps(call.body["input"]) for call in seen["account"])
    assert "rs_1" in first and not any(mark in second for mark in ("rs_1", "fc_1")) and "call_1" in second

    seen["account"].clear()
    with pytest.raises(openai.BadRequestError, match="could not be verified"):
        pipeline.openai.responses.create(model="account", input="gAAAA is refused however often it is sent.")
    assert len(seen["account"]) == 2
