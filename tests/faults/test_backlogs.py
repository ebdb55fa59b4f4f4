"""A backlog waits out its provider's trouble, and holds up nobody else."""

import asyncio
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from milena.topics import CallFailed
from tests.support.kafka import consume, produce, wait_for
from tests.support.pipeline import Pipeline, Scripted, chat_error, provider_table
from tests.topics.samples import chat_request
from tests.workers.translator.test_on_kafka import send_a_header_name_that_is_not_utf8

TROUBLES = {
    "down": lambda: chat_error(503),
    "empty": lambda: chat_error(429, "You exceeded your current quota.", "insufficient_quota"),
    "refused": lambda: chat_error(401, "Incorrect API key provided.", "invalid_request_error"),
    "limited": lambda: chat_error(429, "Slow down.", "rate_limit_error", **{"Retry-After": "2"}),
}


@pytest.fixture(scope="module")
def provider():
    """A model fails as its name says, while that is in `troubled`."""

    async def script(call):
        model = call.body["model"]
        if model in server.troubled:
            return TROUBLES[model.split("-")[0]]()
        return (
            chat_error(500) if call.prompt.startswith("poison") else await call.answer(pause=0.05 * (model == "slow"))
        )

    with Scripted(script) as server:
        server.troubled = set()
        yield server


@pytest.fixture(scope="module")
def pipeline(kafka, tmp_path_factory, provider):
    toml = provider_table("p", provider.url, more="retry_seconds = 1\nattempts = 3\nconcurrency = 32")
    toml += provider_table("narrow", provider.url, more="concurrency = 1")
    toml += provider_table("impatient", provider.url, more="wait_hours = 0.0005")
    with Pipeline(kafka, tmp_path_factory.mktemp("backlogs"), toml, partitions=2) as pipeline:
        pipeline.start_all("worker", "execute")
        yield pipeline


def send(pipeline, target, prompts, **headers):
    topic, headers = f"{pipeline.config.prefix}.requests", {"llm-to": target, "llm-format": "openai-chat", **headers}
    produce(pipeline.config.kafka.bootstrap_servers, [(topic, each, chat_request(each), headers) for each in prompts])


def rows(name, count):
    return [f"{name} {number}" for number in range(count)]


def statuses(pipeline, prompts):
    """Waits until each has an answer."""
    keys, topic = {each.encode() for each in prompts}, f"{pipeline.config.prefix}.openai-chat.responses"
    records = consume(
        pipeline.config.kafka.bootstrap_servers, topic, until=lambda seen: keys <= {one.key for one in seen}
    )
    return Counter(record.headers["llm-status"] for record in records if record.key in keys)


def ask(pipeline, target, prompt, **options):
    async def work(client):
        try:
            return (await client.call(chat_request(prompt), to=target, **options)).json()["choices"][0]["message"][
                "content"
            ]
        except CallFailed as failure:
            return failure.status

    return pipeline.use(work)


def test_backlogs_wait_out_every_trouble_while_other_models_and_interactive_calls_are_served(pipeline, provider):
    provider.troubled |= set(TROUBLES)
    waiting = {trouble: rows(trouble, 400) for trouble in TROUBLES}
    for trouble, prompts in waiting.items():
        send(pipeline, f"p/{trouble}", prompts)
    send(pipeline, "p/healthy", rows("healthy", 20))
    assert statuses(pipeline, rows("healthy", 20)) == {"200": 20}
    assert [ask(pipeline, f"p/{trouble}", "person") for trouble in ("down", "empty", "refused")] == [503, 429, 401]

    provider.troubled -= set(TROUBLES)
    everything = [prompt for prompts in waiting.values() for prompt in prompts]
    assert statuses(pipeline, everything) == {"200": 1600}
    assert {provider.finished[prompt] for prompt in everything} == {1}
    assert pipeline.logs().count("a model is rested") == pipeline.logs().count("a model answers again") == 3


def test_a_request_that_fails_while_others_are_answered_ends_after_its_attempts(pipeline, provider):
    send(pipeline, "p/m", ["poison 1"])
    wait_for(lambda: provider.calls["poison 1"])
    assert ask(pipeline, "p/m", "another") == "another"
    tried_alone = provider.calls["poison 1"]
    assert statuses(pipeline, ["poison 1"]) == {"500": 1}
    assert provider.calls["poison 1"] <= tried_alone + 3


def test_a_backlog_waits_no_longer_than_wait_hours(pipeline, provider):
    provider.troubled.add("down-for-good")
    send(pipeline, "impatient/down-for-good", rows("lost", 700))
    assert statuses(pipeline, rows("lost", 700)) == {"503": 700}


def test_behind_a_backlog_interactive_calls_go_first_deadlines_fire_and_the_backlog_still_moves(pipeline, provider):
    def backlog_done():
        return sum(count for prompt, count in list(provider.calls.items()) if prompt.startswith("row"))

    send(pipeline, "narrow/slow", rows("row", 5000))
    consume(pipeline.config.kafka.bootstrap_servers, pipeline.config.provider_topic("narrow"), count=5000)
    deadline = str(int(time.time() * 1000) + 1)
    send(pipeline, "narrow/slow", ["late"], **{"llm-priority": "batch", "llm-deadline": deadline})
    assert statuses(pipeline, ["late"]) == {"504": 1}

    async def crowd(client):
        await asyncio.gather(*(client.call(chat_request(prompt), to="narrow/slow") for prompt in rows("urgent", 60)))

    pipeline.use(crowd)
    order = [prompt.split()[0] for prompt in list(provider.calls)]
    during = order[order.index("urgent") : len(order) - order[::-1].index("urgent")]
    assert 4 <= during.count("row") <= 30 and backlog_done() < 2500


def test_a_header_whose_name_is_not_utf_8_stops_no_executor(pipeline, provider):
    config = pipeline.config
    site = SimpleNamespace(servers=config.kafka.bootstrap_servers, topic=f"{config.prefix}.{{}}".format)
    provider.troubled.add("down-with-a-fallback")
    send(pipeline, "p/down-with-a-fallback", rows("before", 4), **{"llm-fallbacks": "p/m"})
    for topic in ("requests", "cancellations", "p.requests"):
        asyncio.run(send_a_header_name_that_is_not_utf8(site, b"garbled", topic))
    send(pipeline, "p/m", rows("after", 8))
    assert statuses(pipeline, [*rows("before", 4), *rows("after", 8)]) == {"200": 12}


@pytest.mark.end_to_end
def test_the_lanes_that_are_behind_survive_a_crash_and_a_handover(kafka, tmp_path):
    async def script(call):
        return chat_error(503) if call.body["model"] in troubled else await call.answer()

    troubled = {"a"}
    with Scripted(script) as provider:
        toml = '[kafka]\n"session.timeout.ms" = 6000\n' + provider_table("p", provider.url, more="concurrency = 8")
        with Pipeline(kafka, tmp_path, toml, partitions=2) as pipeline:
            _, first = pipeline.start_all("worker", "execute")
            for model in "aba":
                send(pipeline, f"p/{model}", rows(f"{model}{len(provider.finished)}", 600))
                if model == "b":
                    wait_for(lambda: len(provider.finished) == 600)
            (second,) = pipeline.start_all("execute")
            first.kill()
            second.process.terminate()
            second.process.wait()
            troubled.clear()
            pipeline.start("execute")
            assert statuses(pipeline, [*rows("a0", 600), *rows("b0", 600), *rows("a600", 600)]) == {"200": 1800}
            assert set(provider.finished.values()) == {1}
