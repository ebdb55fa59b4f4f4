"""Callers' budgets and rates, through two executors that have a provider each, and a gateway."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web
from botocore.exceptions import ClientError

from milena.topics import Client
from tests.support.kafka import consume, wait_for
from tests.support.pipeline import Pipeline, Scripted, provider_table
from tests.topics.samples import chat_request, chat_response
from tests.workers.gateway.test_gateway import post, sent
from tests.workers.gateway.test_sdks import bedrock, converse

KEYS = {name: f"{name}-key-0123456789abcdef" for name in ("thrifty", "steady", "hasty", "late", "narrow")}
PRICES = "concurrency = 2\nprices.paid = { input = 100, output = 100 }"  # so a thousand tokens cost a dime
RULES = """
[models]
one = "a/paid"
two = "b/paid"
unpriced = "a/unlisted"
rescued = ["a/unlisted", "b/paid"]
[routes.night]
requests = "{prefix}.night"
[callers]
thrifty.dollars_per_day = 0.3
steady.requests_per_minute = 5
hasty.dollars_per_month = 0.25
narrow = {{ models = ["one", "unpriced", "rescued"], dollars_per_day = 9 }}
night.dollars_per_day = 0.4
"""


async def script(call):
    if call.prompt == "endless":
        return await call.answer(*["word " * 600] * 1000, pause=0.2)
    usage = {"prompt_tokens": 900, "completion_tokens": 100, "total_tokens": 1000}
    return web.json_response(chat_response({"content": call.prompt}) | {"usage": usage})


@pytest.fixture(scope="module")
def pipeline(kafka, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quotas")
    with Scripted(script) as provider:
        toml = "".join(provider_table(name, provider.url, more=PRICES) for name in "ab")
        toml += "[gateway.keys]\n" + "".join(f'{name}.env = "{name}_KEY"\n' for name in KEYS)
        toml += RULES.format(prefix=f"quotas-{provider.url.rpartition(':')[2]}")
        with Pipeline(kafka, folder, toml, 1, {f"{name}_KEY": key for name, key in KEYS.items()}) as pipeline:
            pipeline.provider = provider
            pipeline.executors = [pipeline.start("execute", "--provider", name) for name in "ab"]
            pipeline.start("worker")
            gateway = pipeline.start_gateway()
            for service in pipeline.services:
                service.ready()
            wait_for(lambda: gateway.metric("milena_gateway_provider_reachable") == 2, "the gateway to see both")
            pipeline.gateway, pipeline.url = gateway, gateway.url
            yield pipeline


def ask(pipeline, caller, model, prompt="Hi", path="/v1/chat/completions"):
    body = {"model": model, "max_tokens": 9, "messages": [{"role": "user", "content": prompt}]}
    return post(pipeline.url, body, path, x_api_key=KEYS[caller])


def reload(pipeline, old, new):
    pipeline.file.write_text(pipeline.file.read_text().replace(old, new))
    for executor in pipeline.executors:
        executor.process.send_signal(signal.SIGHUP)


def test_a_budget_holds_across_executors_and_a_restart_and_is_refused_in_each_format(pipeline):
    statuses = [ask(pipeline, "thrifty", model, "thrifty").status for model in ("one", "two", "one", "two")]
    assert statuses == [200, 200, 200, 429]
    pipeline.executors[0].process.terminate()
    pipeline.executors[0].process.wait()
    pipeline.executors[0] = pipeline.start("execute", "--provider", "a").ready()
    assert pipeline.executors[0].metric("milena_caller_spent_dollars", caller="thrifty", period="day") == 0.3
    wait_for(lambda: ask(pipeline, "narrow", "one").status == 200, "the gateway to see the executor")
    chat, messages = (
        ask(pipeline, "thrifty", "one", "thrifty", path) for path in ("/chat/completions", "/v1/messages")
    )
    assert json.loads(chat.text)["error"]["code"] == "insufficient_quota"
    assert json.loads(messages.text)["error"]["type"] == "billing_error"
    with pytest.raises(ClientError, match="ServiceQuotaExceededException"):
        converse(bedrock(pipeline.url, secret=KEYS["thrifty"]), "thrifty", "one")
    assert pipeline.provider.calls["thrifty"] == 3


def test_a_rate_is_for_all_executors_together(pipeline):
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda model: ask(pipeline, "steady", model, "steady"), ["one", "two"] * 8))
    assert sorted(answer.status for answer in answers) == [200] * 5 + [429] * 11
    assert all(0 < int(answer.headers["Retry-After"]) <= 60 for answer in answers if answer.status == 429)
    assert pipeline.provider.calls["steady"] == 5
    # A call is counted only after its answer has gone out.
    wait_for(lambda: pipeline.gateway.metric("milena_gateway_calls_total", caller="steady", outcome="rejected") == 11)


def test_streams_that_are_abandoned_before_their_usage_use_up_a_budget(pipeline):
    def spent():
        return pipeline.executors[1].metric("milena_caller_spent_dollars", caller="hasty")

    body, before = chat_request("endless") | {"model": "one", "stream": True}, 0
    while before < 0.25:
        with sent(pipeline.url, body, x_api_key=KEYS["hasty"]) as response:
            assert response.status == 200 and response.read(3000)
        before = wait_for(lambda before=before: spent() > before and spent(), "the estimate")
    assert ask(pipeline, "hasty", "two").status == 429
    assert pipeline.provider.calls["endless"] <= 3


def test_a_model_with_no_price_is_closed_to_a_budget_and_others_to_a_caller_that_lacks_them(pipeline):
    assert [ask(pipeline, "narrow", model, "closed").status for model in ("unpriced", "two", "unknown")] == [403] * 3
    assert not pipeline.provider.calls["closed"]
    assert ask(pipeline, "narrow", "rescued").headers["llm-provider"] == "b"
    assert ask(pipeline, "late", "unpriced").status == 200
    listed = json.loads(post(pipeline.url, None, "/v1/models", "GET", x_api_key=KEYS["narrow"]).text)
    assert [model["id"] for model in listed["data"]] == ["one", "unpriced", "rescued"]
    shared = consume(pipeline.config.kafka.bootstrap_servers, f"{pipeline.config.prefix}.openai-chat.responses")
    assert "Hi" not in "".join(record.value.decode() for record in shared)


def test_a_gateways_caller_can_name_a_job(pipeline):
    def in_the_job():
        records = consume(pipeline.config.kafka.bootstrap_servers, pipeline.config.ledger_topic)
        return [call["call_id"] for record in records if (call := json.loads(record.value))["job"] == "evals"]

    body = chat_request("job") | {"model": "one"}
    answer = post(pipeline.url, body, x_api_key=KEYS["narrow"], llm_job="evals")
    assert wait_for(in_the_job) == [answer.headers["llm-call-id"]]
    assert post(pipeline.url, body, x_api_key=KEYS["narrow"], llm_job="x" * 257).status == 400


def test_a_backlog_waits_for_its_budget_beside_other_callers_and_goes_on_when_that_is_raised(pipeline):
    calls, body = pipeline.provider.calls, chat_request("night") | {"model": "one"}

    async def main():
        async with (
            Client(pipeline.config, "openai-chat", route="night") as night,
            Client(pipeline.config, "openai-chat") as other,
        ):
            backlog = [asyncio.create_task(night.call(body, priority="batch")) for _ in range(280)]  # A lane holds 258.
            await asyncio.to_thread(wait_for, lambda: held(cause="budget") > 250, "the backlog to wait")
            await other.call(chat_request("day") | {"model": "one"}, priority="batch")
            assert 4 <= calls["night"] <= 5
            reload(pipeline, "night.dollars_per_day = 0.4", "night.dollars_per_day = 99")
            await asyncio.gather(*backlog)

    def held(**labels):
        return pipeline.executors[0].metric("milena_caller_calls_held", caller="night", **labels)

    asyncio.run(main())
    assert calls["night"] == 280
