"""Caller, worker, an executor of the user's own and a provider, together."""

import ast
import asyncio
import json
import os
import re
import subprocess
import sys
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from milena import ir
from milena.topics import Answer, CallFailed, Client, ContractError
from milena.topics.contract import Envelope
from tests.support.kafka import PATIENCE, consume, milena, produce
from tests.support.provider.server import GREETING, KEY, Provider
from tests.topics.samples import (
    AUDIO,
    TO_ANTHROPIC,
    anthropic_events,
    anthropic_message,
    chat_request,
    chat_text,
    flags,
)

ROOT = Path(__file__).parents[2]
EXECUTOR = ROOT / "tests" / "support" / "contract_executor.py"


class ScriptedClaude(BaseHTTPRequestHandler):
    """Echoes the prompt, unless the prompt names a way to fail."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        content = request["messages"][0]["content"]
        prompt = content if isinstance(content, str) else content[0]["text"]
        if (self.path, self.headers["x-api-key"]) != ("/v1/messages", KEY):
            self.send_error(401)
        elif prompt == "busy":
            error = {"type": "error", "error": {"type": "rate_limit_error", "message": "Slow down"}}
            self.reply(429, json.dumps(error), {"Retry-After": "7"})
        elif prompt == "flood":
            self.reply(200, " " * 32_600_000, {})
        elif prompt == "hang up":
            return
        elif request.get("stream"):
            events = "".join(
                f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in anthropic_events("Echo: ", prompt)
            )
            self.reply(
                200,
                events[: events.index(prompt)] if prompt == "cut" else events,
                {"Content-Type": "text/event-stream"},
            )
        else:
            self.reply(200, json.dumps(anthropic_message(f"Echo: {prompt}")), {"Content-Type": "application/json"})

    def reply(self, status, body, headers):
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


class BusyServer(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def running_executor(config, format_name, url):
    command = [sys.executable, EXECUTOR, "--format", format_name, "--base-url", url, *flags(config)]
    with subprocess.Popen(command, env=os.environ | {"PROVIDER_API_KEY": KEY, "no_proxy": "127.0.0.1"}) as executor:
        try:
            yield
            executor.terminate()
            assert executor.wait(PATIENCE) == 0
        finally:
            executor.kill()


@pytest.fixture(scope="module")
def executed(served):
    with BusyServer(("127.0.0.1", 0), ScriptedClaude) as provider:
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        with running_executor(served, "anthropic", f"http://127.0.0.1:{provider.server_port}"):
            yield served
        provider.shutdown()


def with_client(config, use):
    async def run():
        async with Client(config, "openai-chat") as client:
            return await use(client)

    return asyncio.run(run())


async def read_stream(client, prompt, into):
    async for chunk in client.stream(chat_request(prompt), to="anthropic", timeout=PATIENCE):
        into.append(chunk.json())
    return into


def test_the_executor_imports_nothing_of_milena():
    nodes = list(ast.walk(ast.parse(EXECUTOR.read_text())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    assert {module.split(".")[0] for module in modules} - sys.stdlib_module_names == {"confluent_kafka"}


def test_confluent_kafka_at_its_default_partitioner_is_both_caller_and_executor(executed):
    servers = executed.kafka.bootstrap_servers
    streamed = {str(uuid.UUID(int=number)): number % 2 == 0 for number in range(40)}
    headers = TO_ANTHROPIC | {"traceparent": "00-ab"}
    produce(
        servers,
        [(f"{executed.prefix}.requests", key, chat_request(key, stream=s), headers) for key, s in streamed.items()],
    )

    def all_answered(records):
        return {record.key.decode() for record in records if record.headers["llm-kind"] != "chunk"} >= set(streamed)

    records = consume(servers, f"{executed.prefix}.openai-chat.responses", until=all_answered)
    for key, stream in streamed.items():
        *chunks, last = answer = [record for record in records if record.key.decode() == key]
        assert {record.headers["traceparent"] for record in answer} == {"00-ab"}
        if stream:
            assert [int(record.headers["llm-seq"]) for record in answer] == list(range(len(answer)))
            assert (chunks[-1].value, last.headers["llm-outcome"]) == (b"[DONE]", "complete")
            assert chat_text(chunk.json for chunk in chunks[:-1]) == f"Echo: {key}"
        else:
            assert (chunks, last.json["choices"][0]["message"]["content"]) == ([], f"Echo: {key}")

    # The two libraries hash keys differently, which is what a join between topics would trip over.
    theirs = {record.key: record.partition for record in consume(servers, f"{executed.prefix}.responses")}
    assert any(theirs.get(record.key, record.partition) != record.partition for record in records)


@pytest.mark.parametrize("provider_format", ["openai-chat", "openai-responses", "gemini"])
def test_the_executor_calls_each_provider_and_tool_names_come_back(served, provider_format):
    tools = [{"type": "function", "function": {"name": "2nd opinion", "parameters": {"type": "object"}}}]
    if provider_format == "openai-chat":  # A request that stays in its format is not repaired.
        tools[0]["function"]["name"] = "opinion"

    async def use(client):
        request = chat_request(model=provider.model)
        called = await client.call(request | {"tools": tools}, to=provider_format, timeout=PATIENCE)
        return called.json(), [
            chunk.json() async for chunk in client.stream(request, to=provider_format, timeout=PATIENCE)
        ]

    with Provider(provider_format) as provider, running_executor(served, provider_format, provider.url):
        called, chunks = with_client(served, use)
    [call] = called["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == tools[0]["function"]["name"]
    assert chat_text(chunks) == GREETING


def test_one_client_serves_concurrent_calls_and_streams(executed):
    async def use(client):
        calls = (
            client.call(chat_request(f"call {n}", stream=True), to="anthropic", timeout=PATIENCE) for n in range(10)
        )
        streams = (read_stream(client, f"stream {n}", []) for n in range(10))
        return await asyncio.gather(asyncio.gather(*calls), asyncio.gather(*streams))

    answers, streams = with_client(executed, use)
    assert [answer.json()["choices"][0]["message"]["content"] for answer in answers] == [
        f"Echo: call {n}" for n in range(10)
    ]
    assert [chat_text(chunks) for chunks in streams] == [f"Echo: stream {n}" for n in range(10)]


@pytest.mark.parametrize(
    ("prompt", "statuses", "delay"),
    [("busy", [429], 7), ("hang up", range(500, 505), None), ("flood", range(500, 505), None), (AUDIO, [400], None)],
)
def test_a_failure_reaches_the_caller_in_its_own_format(executed, prompt, statuses, delay):
    async def use(client):
        attempts = client.call(chat_request(prompt), to="anthropic", timeout=PATIENCE), read_stream(client, prompt, [])
        return await asyncio.gather(*attempts, return_exceptions=True)

    for failure in with_client(executed, use):
        assert isinstance(failure, CallFailed)
        assert failure.status in statuses
        assert failure.retry_after == delay
        assert list(failure.error.json()) == ["error"]
        assert failure.message == failure.error.json()["error"]["message"]


@pytest.mark.parametrize("format_name", ir.format_names())
def test_a_failure_has_its_message_in_every_format_and_does_not_print_it(format_name):
    said = "Cannot answer: my secret prompt"
    stream = ir.Translator("anthropic", format_name).stream(key="k")
    events = anthropic_events("Hi")[0], {"type": "error", "error": {"type": "api_error", "message": said}}
    *_, last_chunk = (data for step in (*map(stream.feed, events), stream.end()) for data in step.data)
    for data in (ir.error_result(format_name, said).data, last_chunk, said.encode()):
        failure = CallFailed(Envelope("error", status=400), Answer(data))
        assert failure.message == said
        assert ".message" in str(failure) and "secret" not in f"{failure} {failure!r}"


def test_a_cut_stream_raises_after_the_text_that_came(executed):
    chunks = []
    with pytest.raises(CallFailed, match="cut") as caught:
        with_client(executed, lambda client: read_stream(client, "cut", chunks))
    assert chat_text(chunks) == "Echo: "
    assert "error" in caught.value.error.json()
    assert chunks[-1] == caught.value.error.json()


def test_a_call_that_cannot_be_answered_does_not_wait_for_ever(executed):
    with pytest.raises(TimeoutError):
        with_client(executed, lambda client: client.call(chat_request(), to="ir", timeout=0.2))
    with pytest.raises(ValueError, match="exactly one target"):
        with_client(executed, lambda client: client.call(chat_request()))
    with pytest.raises(ContractError, match="format"):
        with_client(executed, lambda client: client.call(chat_request(), to="antropic"))
    with pytest.raises(ValueError, match="record_bytes"):
        with_client(executed, lambda client: client.call(b" " * executed.limits.record_bytes, to="ir"))


def test_answers_to_a_sent_file_come_back_in_its_order(executed):
    lines = [
        {"id": n, "row": n, "format": "openai-chat", "request": chat_request(f"row {n}")} for n in range(1000, 1020)
    ]
    milena("send", *flags(executed), "--to", "anthropic", input="\n".join(map(json.dumps, lines)))
    topic = f"{executed.prefix}.openai-chat.responses"
    consume(
        executed.kafka.bootstrap_servers,
        topic,
        until=lambda seen: sum("milena-exchange" in r.headers for r in seen) == 20,
    )

    # Other tests' rejections are on this topic too, so the exit status says nothing here.
    tailed = map(
        json.loads, milena("tail", *flags(executed), "--format", "openai-chat", check=False).stdout.splitlines()
    )
    answers = [(line["id"], line["response"]["choices"][0]["message"]["content"]) for line in tailed if "row" in line]
    assert answers == [(n, f"Echo: row {n}") for n in range(1000, 1020)]


def test_the_documented_client_runs(executed, tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "kafka.md").read_text(encoding="utf-8"), re.DOTALL)
    program = example.replace("load_config()", f"load_config(prefix={executed.prefix!r})")
    environment = os.environ | {"MILENA_KAFKA_BOOTSTRAP_SERVERS": executed.kafka.bootstrap_servers}
    run = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout.startswith("Echo: Hello")
    assert run.stdout.endswith("[DONE]\n")


def test_the_answers_of_two_such_executors_to_one_request_stay_apart(served):
    async def shadow():
        async with Client(served, "openai-responses") as client:
            body = {"model": "m", "max_output_tokens": 50, "input": "Hello"}
            return [chunk async for chunk in client.stream(body, to="openai-chat,gemini", timeout=PATIENCE)]

    with (
        Provider("openai-chat") as chat,
        Provider("gemini") as gemini,
        running_executor(served, "openai-chat", chat.url),
        running_executor(served, "gemini", gemini.url),
    ):
        chunks = asyncio.run(shadow())
    finished = [chunk.target for chunk in chunks if chunk.json()["type"] == "response.completed"]
    assert sorted(finished) == ["gemini", "openai-chat"]
