"""What becomes of one call, through a real worker and executor, whatever its provider does."""

import asyncio
import contextlib
import json
import time

import pytest
from aiohttp import web

from milena.topics import CallFailed
from milena.topics.broker import free_port
from milena.topics.ledger import CallRecord, Tokens
from milena.topics.provision.plan import all_topics
from tests.support.kafka import consume, milena, produce, wait_for
from tests.support.pipeline import KEY, WITH_KEY, Pipeline, Scripted, chat_error, get, provider_table, sse
from tests.support.provider import WIRES
from tests.support.provider import server as loopback
from tests.topics.samples import AUDIO, chat_chunks, chat_request, chat_response, chat_text


async def misbehave(call):
    """The prompt's first word says how."""
    match call.prompt.split()[0], call.number:
        case ("flaky", 1 | 2) | ("down", _):
            return chat_error(503)
        case "later", 1:
            return chat_error(429, **{"Retry-After": "1"})
        case "invalid", _:
            return chat_error(400, f"Bad request with {KEY}.", "invalid_request_error")
        case "broke", _:
            return chat_error(429, "You exceeded your current quota.", "insufficient_quota")
        case "stranger", _:
            return chat_error(401, f"Incorrect API key provided: {KEY[:12]}***{KEY[-4:]}.", "invalid_request_error")
        case "moved", _:
            return web.Response(status=307, headers={"Location": call.prompt.split()[1]})
        case "page", _:
            return web.Response(text=f"<html>Signed in with {KEY}</html>", content_type="text/html")
        case "huge", _:
            return await call.answer("x" * 1_500_000)
        case "absurd", _:
            usage = {"prompt_tokens": 1, "completion_tokens": 10**400, "prompt_tokens_details": {"cached_tokens": -5}}
            return web.json_response(chat_response({"content": "Fine."}) | {"usage": usage})
        case "empty", _:
            return web.json_response(chat_response({}) | {"choices": []}, headers={"x-request-id": f"r{call.number}"})
        case "counted", _:
            response, usage = await call.begin(), {"prompt_tokens": 7, "completion_tokens": 1}
            await response.write(sse(chat_chunks("So far")[0] | {"usage": usage}))
            await asyncio.sleep(600)
        case "hang", _:
            await asyncio.sleep(600)
        case "slow", _:
            return await call.answer(*"abcdefghij" * 60, pause=0.1)
        case ("overloaded", 1) | ("halfway", _) | ("stall", _):
            response = await call.begin()
            if not call.prompt.startswith("overloaded"):
                await response.write(sse(chat_chunks("Do NOT ")[0]))
            await asyncio.sleep(600 if call.prompt.startswith("stall") else 0)
            await response.write(sse({"error": {"message": "Overloaded.", "type": "overloaded_error"}}))
            return response
    return await call.answer()


@pytest.fixture(scope="module")
def scripted():
    with Scripted(misbehave) as server:
        yield server


@pytest.fixture(scope="module")
def providers():
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(loopback.Provider(name, key=KEY)) for name in WIRES}


@pytest.fixture(scope="module")
def pipeline(kafka, tmp_path_factory, scripted, providers):
    toml = "[limits]\nrecord_bytes = 1_000_000\n"
    toml += provider_table("wild", scripted.url, more=WITH_KEY + "attempts = 3")
    toml += provider_table("hasty", scripted.url, more="timeout = 2\nattempts = 3")
    toml += provider_table("twin", scripted.url, more="concurrency = 1\nprices.'m*' = {input = 1e6, output = 2e5}")
    toml += provider_table("gone", f"http://127.0.0.1:{free_port()}")
    for name, provider in providers.items():
        toml += provider_table(name, provider.url, name, f'{WITH_KEY}model = "{provider.model}"')
    toml += """[models]
        sturdy = ["gone/one", "wild/two", "anthropic", "gemini"]
        lonely = ["wild/two", "anthropic"]
        billed = ["twin/m2", "anthropic"]
        "echo*" = "wild"
    """
    with Pipeline(kafka, tmp_path_factory.mktemp("pipeline"), toml, partitions=2) as pipeline:
        pipeline.worker, pipeline.executor = pipeline.start_all("worker", "execute")
        yield pipeline


def ask(pipeline, prompt, to="wild", timeout=60, **members):
    async def work(client):
        try:
            return await client.call(chat_request(prompt, **members), to=to, timeout=timeout)
        except CallFailed as failure:
            return failure

    return pipeline.use(work)


def ask_streamed(pipeline, prompt, to="wild"):
    async def work(client):
        chunks = []
        try:
            async for chunk in client.stream(chat_request(prompt), to=to, timeout=60):
                chunks.append(chunk.json())
        except CallFailed as failure:
            return chat_text(chunks), failure.outcome
        return chat_text(chunks), "complete"

    return pipeline.use(work)


def record_of(pipeline, call_id):
    def own(records):
        return [CallRecord.decode(record.value) for record in records if record.key == call_id.encode()]

    (record,) = own(consume(pipeline.config.kafka.bootstrap_servers, pipeline.config.ledger_topic, until=own))
    return record


def text_of(answer):
    assert not isinstance(answer, CallFailed), answer.message
    return answer.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("name", WIRES)
def test_every_format_answers_whole_and_streamed(pipeline, providers, name):
    answer = ask(pipeline, "Hello", name)
    assert (text_of(answer), answer.provider, answer.model) == (loopback.GREETING, name, providers[name].model)
    assert ask_streamed(pipeline, "Hello", name) == (loopback.GREETING, "complete")


def test_a_passing_fault_is_retried(pipeline, scripted):
    assert text_of(ask(pipeline, "flaky 1")) == "flaky 1"
    assert ask_streamed(pipeline, "overloaded 1") == ("overloaded 1", "complete")
    assert (scripted.calls["flaky 1"], scripted.calls["overloaded 1"]) == (3, 2)


def test_the_providers_own_delay_is_kept(pipeline):
    began = time.monotonic()
    assert text_of(ask(pipeline, "later 1")) == "later 1"
    assert time.monotonic() - began >= 1


@pytest.mark.parametrize(
    ("prompt", "calls", "status", "says"),
    [
        ("down", 3, 503, "No."),
        ("invalid", 1, 400, "Bad request with [key]."),
        ("broke", 1, 429, "quota"),
        ("stranger", 1, 401, "refused the executor's credentials"),
        ("page", 3, 500, "came with no answer"),
        ("huge", 1, 500, "over the limit"),
        ("hang", 1, 504, "silent for too long"),
    ],
)
def test_a_failure_costs_its_caller_an_error_and_nothing_else(pipeline, scripted, prompt, calls, status, says):
    to = "hasty" if prompt == "hang" else "wild"
    failure = ask(pipeline, prompt, to)
    assert (scripted.calls[prompt], failure.status, says in failure.message) == (calls, status, True), failure.message
    assert text_of(ask(pipeline, "next", to)) == "next"


@pytest.mark.parametrize(("prompt", "to", "outcome"), [("halfway", "wild", "error"), ("stall", "hasty", "timeout")])
def test_a_stream_with_content_is_never_retried(pipeline, scripted, prompt, to, outcome):
    assert (*ask_streamed(pipeline, prompt, to), scripted.calls[prompt]) == ("Do NOT ", outcome, 1)


def test_absurd_token_counts_stop_nothing(pipeline):
    assert [text_of(ask(pipeline, prompt, "twin/m")) for prompt in ("absurd", "absurd")] == ["Fine."] * 2


def test_a_chunk_that_is_too_large_ends_only_its_stream(pipeline):
    assert ask_streamed(pipeline, "huge 2") == ("", "error")


def test_the_key_follows_no_redirect(pipeline):
    with Scripted() as elsewhere:
        assert "redirect" in ask(pipeline, f"moved {elsewhere.url}/v1/chat/completions").message
    assert not elsewhere.calls


def test_failover_goes_down_the_list_from_the_callers_own_request(pipeline, scripted, providers):
    tools = [{"type": "function", "function": {"name": "files/read", "parameters": {"type": "object"}}}]
    answer = ask(pipeline, "down 2", None, model="sturdy", tools=tools)
    assert (answer.provider, answer.model, scripted.calls["down 2"]) == ("anthropic", providers["anthropic"].model, 2)
    assert answer.json()["model"] == "sturdy"
    record = record_of(pipeline, answer.call_id)
    attempts = [(each.provider, each.status, each.cause) for each in record.attempts]
    assert attempts[-3:] == [("wild", 503, "overloaded")] * 2 + [("anthropic", 200, None)]
    assert set(attempts[:-3]) == {("gone", None, "unreachable")}
    assert (record.outcome, record.priority, record.model) == ("answered", "interactive", "sturdy")
    assert answer.json()["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "files/read"


def test_the_ledger_has_what_was_billed_for_attempts_that_failed_over(pipeline):
    record = record_of(pipeline, ask(pipeline, "empty", None, model="billed").call_id)
    *billed, answered = record.attempts
    assert [(each.request_id, each.cost_dollars) for each in billed] == [("r1", 3.4)]
    assert record.usage.input_tokens == 3 + answered.usage.input_tokens
    assert record.cost_dollars is None  # The fallback is on loopback, and has no price.


def test_and_what_was_reported_of_a_stream_that_its_caller_left(pipeline):
    async def work(client):
        async with contextlib.aclosing(client.stream(chat_request("counted"), to="twin/m2")) as chunks:
            return (await anext(chunks)).call_id

    record = record_of(pipeline, pipeline.use(work))
    assert (record.outcome, record.usage, record.cost_dollars) == ("cancelled", Tokens(7, 1), 7.2)
    assert 0 <= record.first_token_ms <= record.total_ms


def test_a_fallback_that_would_lose_too_much_is_skipped(pipeline, scripted):
    scripted.script, usual = lambda call: asyncio.sleep(0, chat_error(503, "The first one's words.")), scripted.script
    try:
        assert ask(pipeline, AUDIO, None, model="sturdy").provider == "gemini"
        assert "The first one's words." in ask(pipeline, AUDIO, None, model="lonely").message
    finally:
        scripted.script = usual


def test_a_request_that_is_wrong_does_not_fail_over(pipeline):
    assert ask(pipeline, "invalid 2", None, model="lonely").status == 400


def test_models_decide_only_when_the_record_does_not(pipeline):
    assert ask(pipeline, "Hi", None, model="echo-7").model == "echo-7"
    assert ask(pipeline, "Hi", "wild", model="lonely").model == "two"
    assert ask(pipeline, "Hi", "wild/a/b", model="lonely").model == "a/b"
    assert "not in [models]" in ask(pipeline, "Hi", None, model="nobody's").message


def test_shadow_calls_give_separate_labelled_answers(pipeline):
    targets = ["wild/a", "wild/b", "twin", "anthropic"]

    async def work(client):
        chunks = {target: [] for target in targets}
        async for chunk in client.stream(chat_request("shadow"), to=targets, timeout=60):
            chunks[chunk.target].append(chunk.json())
        return chunks, await client.call_each(chat_request(AUDIO), to=targets, timeout=60)

    chunks, answers = pipeline.use(work)
    assert [chat_text(chunks[target]) for target in targets] == ["shadow"] * 3 + [loopback.GREETING]
    assert [answers[target].model for target in targets[:3]] == ["a", "b", "gpt-4.1"]
    assert "would lose" in answers["anthropic"].message


def test_a_request_whose_caller_has_given_up_is_not_sent(pipeline, scripted):
    config = pipeline.config
    late = {"llm-to": "wild", "llm-deadline": str(int(time.time() * 1000) - 1)}
    produce(config.kafka.bootstrap_servers, [(f"{config.prefix}.requests", b"late", chat_request("late"), late)])
    topic = f"{config.prefix}.openai-chat.responses"
    records = consume(config.kafka.bootstrap_servers, topic, until=lambda seen: any(r.key == b"late" for r in seen))
    (error,) = [r.headers for r in records if r.key == b"late"]
    record = record_of(pipeline, error["llm-call-id"])
    assert (error["llm-status"], record.outcome, record.attempts, record.cost_dollars) == ("504", "timeout", [], 0)
    assert not scripted.calls["late"]


def test_a_cancelled_stream_closes_its_connection_and_a_waiting_call_is_never_made(pipeline, scripted):
    async def work(client):
        async with contextlib.aclosing(client.stream(chat_request("slow 1"), to="twin")) as chunks:
            await anext(chunks)
            # The provider has one slot, which holds up its own calls and no other's.
            waiting = asyncio.create_task(client.call(chat_request("unwanted"), to="twin"))
            assert text_of(await client.call(chat_request("meanwhile"), to="wild")) == "meanwhile"
            waiting.cancel()
            await asyncio.to_thread(wait_for, lambda: cancelled() > before)
        return await client.call(chat_request("afterwards"), to="twin/m", timeout=30)

    def cancelled():
        return pipeline.worker.metric("milena_calls_total", gen_ai_provider_name="twin", error_type="cancelled")

    before = cancelled()
    assert text_of(pipeline.use(work)) == "afterwards"
    assert "slow 1" in scripted.dropped and not scripted.calls["unwanted"]
    assert wait_for(lambda: pipeline.worker.metric("milena_cost_dollars_total", gen_ai_request_model="m")) == 3.4


def test_a_cancelled_job_ends_with_its_whole_backlog_and_no_other(pipeline, scripted, tmp_path):
    config, log = pipeline.config, tmp_path / "log.jsonl"
    log.write_text("\n".join(json.dumps({"id": f"j{n}", "request": chat_request(f"hang j{n}")}) for n in range(150)))

    async def work(client):
        sent = ("--to", "twin", "--execute", "--job", "night", log)
        await asyncio.to_thread(milena, "send", *pipeline.flags, *sent)
        await asyncio.to_thread(wait_for, lambda: any(prompt.startswith("hang j") for prompt in list(scripted.calls)))
        spared = asyncio.create_task(client.call(chat_request("spared"), to="twin", job="day", priority="batch"))
        for job in (["--job", "day", "--caller", "another"], ["--job", "night"]):
            await asyncio.to_thread(milena, "calls", "cancel", *pipeline.flags, *job)
        return await spared, await client.call(chat_request("next night"), to="twin", job="night")

    def of_the_job(records):
        return [record for record in records if record.headers.get("llm-job") == "night" and record.key[:1] == b"j"]

    assert list(map(text_of, pipeline.use(work))) == ["spared", "next night"]
    topic = f"{config.prefix}.openai-chat.responses"
    ends = of_the_job(consume(config.kafka.bootstrap_servers, topic, until=lambda seen: len(of_the_job(seen)) == 150))
    assert all(b"cancelled" in record.value for record in ends)
    assert sum(prompt.startswith("hang j") for prompt in scripted.calls) == 1


def test_a_client_reads_only_its_own_partition(pipeline):
    async def work(client):
        calls = [client.call(chat_request("Hi"), to="wild", headers={"who": "me"}) for _ in range(12)]
        return await asyncio.gather(*calls)

    pipeline.use(work)
    records = consume(pipeline.config.kafka.bootstrap_servers, f"{pipeline.config.prefix}.openai-chat.responses")
    assert len({record.partition for record in records if "who" in record.headers}) == 1


def test_logged_traffic_is_executed_only_when_asked(pipeline, scripted, tmp_path):
    for prompt, options in (("logged", []), ("replayed", ["--execute"])):
        (tmp_path / "log.jsonl").write_text(json.dumps({"id": "one", "request": chat_request(prompt)}))
        milena("send", *pipeline.flags, "--to", "twin", "--wait", *options, tmp_path / "log.jsonl")
    wait_for(lambda: scripted.calls["replayed"])  # They share a key, and so a partition.
    assert not scripted.calls["logged"]


def test_the_key_reached_no_record_log_or_metric(pipeline):
    ask(pipeline, "page 2"), ask(pipeline, "stranger 2"), ask(pipeline, "invalid 3")
    records = consume(pipeline.config.kafka.bootstrap_servers, *(topic.name for topic in all_topics(pipeline.config)))
    everything = repr(records) + pipeline.logs() + get(pipeline.executor.port, "/metrics")
    assert KEY[:12] not in everything and '"level": "error"' not in pipeline.logs()
