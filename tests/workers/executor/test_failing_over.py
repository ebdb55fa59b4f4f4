"""Calls of every shape go down a chain of three, of which only the last answers."""

import asyncio
import signal
import time

import pytest
from aiohttp import web

from tests.deploy.support import log_lines
from tests.support.kafka import PATIENCE, consume, produce, wait_for
from tests.support.pipeline import Pipeline, Scripted, chat_error, provider_table
from tests.topics.samples import chat_request

CHAIN = {"llm-to": "a/m", "llm-fallbacks": "b/m,c/m"}
ROUTE = """
[routes.app]
requests = "failing.app"
headers = { llm-format = "gemini", llm-model = "asked", llm-fallbacks = "b/m,c/m" }
to = "a/m"
targets.gemini.responses = "failing.app.answers"
"""
VECTORS = {"object": "list", "model": "m", "data": [{"object": "embedding", "index": 0, "embedding": [0.5]}]}


async def refuse(call):
    return chat_error(401, **{"request-id": "req_refused"})


async def answer(call):
    if "input" in call.body:
        return web.json_response(VECTORS)
    await asyncio.sleep(600 if call.prompt.startswith("held") else 0)
    return await call.answer("Yes.")


@pytest.fixture(scope="module")
def last():
    with Scripted(answer) as provider:
        yield provider


@pytest.fixture(scope="module")
def pipeline(kafka, tmp_path_factory, last):
    with Scripted(refuse) as down:
        toml = provider_table("a", down.url) + provider_table("b", down.url) + provider_table("c", last.url) + ROUTE
        with Pipeline(kafka, tmp_path_factory.mktemp("failing"), toml, partitions=2) as pipeline:
            pipeline.start_all("worker", "execute")
            yield pipeline


def send(pipeline, name, key, body, headers, route="default"):
    record = (pipeline.config.route(route).requests, key, body, headers | {"case": name})
    produce(pipeline.config.kafka.bootstrap_servers, [record])


def ending(pipeline, name, format_name="openai-chat", route="default"):
    def own(records):
        return [record.headers for record in records if record.headers["case"] == name]

    topic = pipeline.config.output_topic(route, format_name, "responses")
    (headers,) = own(consume(pipeline.config.kafka.bootstrap_servers, topic, until=own, timeout=30))
    return headers["llm-provider"], headers["llm-status"]


def test_the_log_says_why_each_attempt_failed_and_where_the_call_went(pipeline):
    send(pipeline, "logged", b"k", chat_request("logged"), CHAIN | {"llm-format": "openai-chat"})
    assert ending(pipeline, "logged") == ("c", "200")
    log = pipeline.services[1].log
    failures = log_lines(log, "an attempt failed", status=401, request_id="req_refused", reason="authentication")
    assert [(line["provider"], line["model"]) for line in failures[:2]] == [("a", "m"), ("b", "m")]
    moves = log_lines(log, "a call fails over", call_id=failures[0]["call_id"])
    assert [(line["provider"], line["fallback"]) for line in moves] == [("a", "b"), ("b", "c")]


CASES = {
    "no key": (None, chat_request("no key"), {}),
    "an empty key": (b"", chat_request("an empty key"), {}),
    "heavy": (b"k", chat_request("a" * (2 << 20)), {}),
    "embeddings": (b"k", {"model": "x", "input": "a"}, {"llm-operation": "embeddings"}),
    "bedrock": (b"k", {"messages": [{"role": "user", "content": [{"text": "b"}]}]}, {"llm-model": "asked"}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_last_choice_answers(pipeline, name):
    key, body, headers = CASES[name]
    format_name = "bedrock" if name == "bedrock" else "openai-chat"
    send(pipeline, name, key, body, CHAIN | headers | {"llm-format": format_name})
    assert ending(pipeline, name, format_name) == ("c", "200")


def test_a_routes_default_headers_hold_for_each_choice(pipeline):
    send(pipeline, "route", b"k", {"contents": [{"parts": [{"text": "route"}]}]}, {}, route="app")
    assert ending(pipeline, "route", "gemini", "app") == ("c", "200")


def test_a_deadline_holds_for_each_choice(pipeline):
    deadline = {"llm-deadline": str(int(time.time() * 1000) + 2000)}
    send(pipeline, "deadline", b"k", chat_request("held too long"), CHAIN | deadline)
    assert ending(pipeline, "deadline")[1] == "504"


def test_a_cancellation_follows_its_call(pipeline, last):
    send(pipeline, "cancelled", b"cancelled", chat_request("held"), CHAIN)
    wait_for(lambda: last.calls["held"])
    produce(pipeline.config.kafka.bootstrap_servers, [(pipeline.config.cancellations_topic, b"cancelled", b"", None)])
    assert ending(pipeline, "cancelled") == ("c", "400")


def test_an_executor_that_wakes_does_not_fail_over_a_call_that_its_successor_has_made(kafka, tmp_path):
    async def refuse_only_the_first(call):
        if call.number > 1:
            return await call.answer()
        executor.process.send_signal(signal.SIGSTOP)
        return chat_error(401)

    with Scripted(refuse_only_the_first) as first:
        toml = "kafka.session.timeout.ms = 4000\n" + "".join(provider_table(name, first.url) for name in "abc")
        with Pipeline(kafka, tmp_path, toml, partitions=1) as pipeline:
            servers, prefix = kafka.bootstrap_servers, pipeline.config.prefix
            _, executor = pipeline.start_all("worker", "execute")
            produce(servers, [(f"{prefix}.requests", "k", chat_request(), {"llm-format": "openai-chat", **CHAIN})])
            wait_for(lambda: first.calls)
            pipeline.start("execute")
            consume(servers, f"{prefix}.openai-chat.responses", count=1)
            executor.process.send_signal(signal.SIGCONT)
            wait_for(lambda: executor.metric("milena_attempts_total"))
            executor.process.terminate()
            assert executor.process.wait(PATIENCE) == 0
            assert [record.headers["llm-kind"] for record in consume(servers, f"{prefix}.responses")] == ["response"]
