"""Interactive calls have an input of their own, but only while the workers read it."""

import asyncio

import pytest

from milena.topics import Client, SetupError, load_config
from milena.topics.provision.create import create_topics
from milena.topics.provision.plan import ACLS
from tests.support.kafka import PATIENCE, consume, milena
from tests.support.pipeline import Pipeline, Scripted, chat_error, provider_table
from tests.topics.samples import chat_request
from tests.workers.translator.site import Site


def load(tmp_path, toml):
    (tmp_path / "m.toml").write_text(toml)
    return load_config(tmp_path / "m.toml")


def test_each_route_with_requests_has_one_unless_it_says_otherwise(tmp_path):
    config = load(
        tmp_path,
        """
        routes.a = { requests = ["a.eu", "a.us"] }
        routes.b = { requests = "b.in", interactive = "b.live" }
        routes.c = { requests = "c.in", interactive = "" }
        routes.d = { responses = "d.raw" }
        """,
    )
    assert config.interactive_topics == {
        "default": "milena.requests.interactive",
        "a": "a.eu.interactive",
        "b": "b.live",
    }
    assert (config.inputs["b.live"].route, config.inputs["b.live"].side) == ("b", "requests")
    for service, operation in {"worker": "Read", "executor": "Read", "caller": "Write"}.items():
        assert [operation in acl.operations for acl in ACLS[service](config) if acl.name == "b.live"] == [True]


def test_a_topic_that_was_an_input_already_keeps_its_role(tmp_path):
    config = load(tmp_path, 'routes.a.requests = "in"\nroutes.b.requests = "in.interactive"')
    assert "a" not in config.interactive_topics and config.inputs["in.interactive"].route == "b"


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        ('routes.a = { requests = "a", interactive = "milena.requests" }', "is both an input"),
        ('routes.a = { responses = "a", interactive = "b" }', "routes.a.interactive needs `requests`"),
    ],
)
def test_a_wrong_name_is_refused(tmp_path, toml, cause):
    with pytest.raises(SetupError, match=cause):
        load(tmp_path, toml)


def test_calls_move_to_it_once_it_is_made_and_read_and_fail_over_from_there(kafka, tmp_path):
    async def refuse(call):
        return chat_error(401)

    with Scripted(refuse) as first, Scripted() as second:
        toml = provider_table("a", first.url) + provider_table("b", second.url) + '[models]\n"*" = ["a", "b"]'
        with Pipeline(kafka, tmp_path, toml, partitions=2) as pipeline:
            config, servers = pipeline.config, kafka.bootstrap_servers
            own, ordinary = config.interactive_topics["default"], f"{config.prefix}.requests"
            Site(servers, config.prefix, tmp_path).delete("requests.interactive")
            pipeline.start_all("worker", "execute")
            findings = milena("check", *pipeline.flags).stdout.splitlines()
            assert [line.split()[0] for line in findings if own in line and "configuration" not in line] == ["warning"]

            async def work(client):
                await client.call(chat_request("before"))
                assert await create_topics(config, partitions=5) == [own]
                async with asyncio.timeout(PATIENCE):
                    while not client.has_interactive_input:
                        await asyncio.sleep(0.05)
                assert (await client.call(chat_request("after"))).provider == "b"
                await client.call(chat_request("batch"), priority="batch")
                async with Client(config, "openai-chat") as another:
                    await another.call(chat_request("first of a client"))

            pipeline.use(work)

    def prompts(topic):
        return {record.json["messages"][0]["content"] for record in consume(servers, topic)}

    assert (prompts(own), prompts(ordinary)) == ({"after", "first of a client"}, {"before", "batch"})


def test_with_no_worker_a_call_waits_on_the_ordinary_input(kafka, tmp_path):
    async def work(client):
        call = asyncio.create_task(client.call(chat_request(), to="anthropic"))
        written = await asyncio.to_thread(consume, kafka.bootstrap_servers, *pipeline.config.inputs, count=1)
        call.cancel()
        return written

    with Pipeline(kafka, tmp_path, "", partitions=1) as pipeline:
        written = pipeline.use(work)
    assert [record.topic for record in written] == [f"{pipeline.config.prefix}.requests"]


def test_a_client_that_starts_while_the_workers_are_away_does_not_queue_behind_their_backlog(kafka, tmp_path):
    async def work(client):
        return client.has_interactive_input

    with Pipeline(kafka, tmp_path, "", partitions=1) as pipeline:
        worker = pipeline.start("worker").ready()
        worker.process.terminate()
        worker.process.wait(PATIENCE)
        assert pipeline.use(work)
