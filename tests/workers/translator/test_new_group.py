"""Another `group` on the same topics serves what waits, and repeats nothing."""

import asyncio
from collections import Counter

import pytest
from msgspec.structs import replace

from milena.topics import SetupError, load_config
from milena.topics.kafka.serving_group import with_serving_group
from tests.support.kafka import PATIENCE, consume, milena, produce
from tests.support.pipeline import Pipeline, Scripted, provider_table
from tests.topics.samples import chat_request
from tests.workers.translator.site import Site


def send(pipeline, prompt):
    record = (f"{pipeline.config.prefix}.requests", prompt.encode(), chat_request(prompt), {"llm-to": "p"})
    produce(pipeline.config.kafka.bootstrap_servers, [record])


def endings(pipeline, count):
    topic = pipeline.config.output_topic("default", "openai-chat", "responses")
    return Counter(record.key for record in consume(pipeline.config.kafka.bootstrap_servers, topic, count=count))


def stop(*services):
    for service in services:
        service.process.terminate()
    for service in services:
        assert service.process.wait(PATIENCE) == 0


@pytest.fixture(scope="module")
def provider():
    with Scripted() as server:
        yield server


@pytest.fixture(scope="module")
def pipeline(kafka, tmp_path_factory, provider):
    """It has answered one call, and left one in the provider's topic and one in the input. Its offsets are gone."""
    folder = tmp_path_factory.mktemp("groups")
    toml = f'group = "{folder.name}-{id(provider)}"\n' + provider_table("p", provider.url) + '[models]\n"*" = "p"'
    with Pipeline(kafka, folder, toml, partitions=1) as pipeline:
        config = pipeline.config
        worker, executor = pipeline.start_all("worker", "execute")
        send(pipeline, "answered")
        endings(pipeline, 1)
        stop(executor)
        send(pipeline, "translated")
        consume(kafka.bootstrap_servers, config.provider_topic("p"), count=2)
        stop(worker)
        send(pipeline, "unread")
        assert serving_group(config, "other") == config.group
        admin = Site(kafka.bootstrap_servers, config.prefix, folder).admin
        for deletion in admin.delete_consumer_groups([config.group_id, config.executor_group("p")]).values():
            deletion.result(PATIENCE)
        yield pipeline


def serving_group(config, name):
    return asyncio.run(with_serving_group(replace(config, group=name))).group_id


def test_a_new_group_serves_waiting_and_new_calls_and_repeats_none(pipeline, provider):
    renamed = ("--group", f"{pipeline.config.prefix}-new")
    milena("topics", "create", *pipeline.flags, *renamed)
    services = [pipeline.start(command, *renamed) for command in ("worker", "execute")]
    gateway = pipeline.start_gateway(*renamed).ready()  # It is ready once it sees a worker and an executor.
    send(pipeline, "new")
    endings(pipeline, 4)
    stop(gateway, *services)
    prompts = ("answered", "translated", "unread", "new")
    assert provider.calls == dict.fromkeys(prompts, 1)
    assert endings(pipeline, 4) == {prompt.encode(): 1 for prompt in prompts}
    ledger = consume(pipeline.config.kafka.bootstrap_servers, pipeline.config.ledger_topic)
    assert len({record.key for record in ledger}) == len(ledger) == len(prompts)


def test_another_prefix_translates_the_topics_again_and_makes_no_call(kafka, pipeline, tmp_path):
    first, servers = pipeline.config, kafka.bootstrap_servers
    route = f'requests = "{first.prefix}.requests"\nresponses = "{first.prefix}.responses"\nheaders.llm-execute = false'
    toml = provider_table("p", "http://127.0.0.1:1") + f"[routes.default]\n{route}"
    with Pipeline(kafka, tmp_path, toml, partitions=1) as again:
        again.start("worker")
        request = consume(servers, again.config.provider_topic("p"), count=3)[0]
        assert (request.key, request.headers["llm-execute"]) == (b"answered", "false")
        assert endings(again, 1)[b"answered"] == 1
    assert endings(pipeline, 1)[b"answered"] == 1


def test_no_service_starts_if_calls_were_served_and_nothing_tells_by_whom(kafka, tmp_path):
    with Pipeline(kafka, tmp_path, provider_table("p", "http://127.0.0.1:1"), partitions=1) as pipeline:
        send(pipeline, "answered")
        served = (pipeline.config.provider_topic("p"), f"{pipeline.config.prefix}.responses")
        produce(kafka.bootstrap_servers, [(topic, b"answered", b"{}", {}) for topic in served])
        for service in [pipeline.start("worker"), pipeline.start("execute")]:
            assert service.process.wait(PATIENCE) == 1
            assert "would be made again" in service.log.read_text()


def test_of_two_earlier_groups_none_is_guessed(kafka, tmp_path):
    with Pipeline(kafka, tmp_path, "", partitions=1) as pipeline:
        prefix = pipeline.config.prefix
    for group in (f"{prefix}-a", f"{prefix}-b"):
        milena("topics", "create", *pipeline.flags, "--group", group)
    positions = [(f"{prefix}-{name}.changelog", f"{prefix}.requests\0p".encode(), b"\2", {}) for name in "ab"]
    produce(kafka.bootstrap_servers, positions)
    config = load_config(bootstrap_servers=kafka.bootstrap_servers, prefix=prefix)
    assert serving_group(config, f"{prefix}-b") == f"{prefix}-b"
    with pytest.raises(SetupError, match=f"{prefix}-a, {prefix}-b"):
        serving_group(config, "")
