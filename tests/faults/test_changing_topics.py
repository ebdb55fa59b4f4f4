"""On real Kafka: topics that grow or are missing cost only the records that they must."""

import asyncio

from milena.ir.formats import format_names
from milena.topics import Client, load_config
from tests.support.kafka import milena, wait_for
from tests.workers.translator.offline_worker import letter_of
from tests.workers.translator.process import make_topics
from tests.workers.translator.site import OUT, Site
from tests.workers.translator.traffic import chat_request


def test_a_worker_serves_what_it_can_of_an_input_that_is_wider_than_the_changelog(site):
    site.widen("requests", 5)
    for partition in (0, 4):
        site.send("requests", [(f"in {partition}", chat_request(), OUT)], partition=partition)
    with site.worker() as worker:
        assert worker.await_ready() and [one.key for one in site.read("anthropic.requests", count=1)] == [b"in 0"]
        wait_for(lambda: worker.metric("milena_topic_problems", problem="unserved-partitions") == 1)
        assert worker.logged("add partitions to the changelog: these inputs have more")
        assert worker.get("/healthz")[0] == 200  # A restart would only interrupt the other partitions.
        site.widen("changelog", 5)
        assert len(site.read("anthropic.requests", count=2)) == 2
        wait_for(lambda: worker.metric("milena_topic_problems") == 0)


def test_an_open_client_hears_every_answer_after_partitions_are_added(site):
    async def call_twenty():
        async with Client(load_config(bootstrap_servers=site.servers, prefix=site.prefix), "openai-chat") as client:
            await asyncio.to_thread(site.widen, "openai-chat.responses", 16)
            with site.worker():
                calls = (client.call(b"{", to="anthropic", timeout=30) for _ in range(20))
                return await asyncio.gather(*calls, return_exceptions=True)

    assert [getattr(failure, "status", failure) for failure in asyncio.run(call_twenty())] == [400] * 20
    assert len({record.partition for record in site.read("openai-chat.responses")}) == 1


def test_a_missing_output_costs_only_its_own_records_until_it_is_made(site):
    site.delete("ir.requests")
    check = milena("check", "-b", site.servers, "--prefix", site.prefix)
    assert f"Missing outputs: {site.topic('ir.requests')}." in check.stdout
    with site.worker() as worker:
        worker.await_ready()
        site.send("requests", [("early", chat_request(), OUT | {"llm-to": "ir,anthropic"})])
        (letter,) = map(letter_of, site.read("dead-letters", count=1))
        assert (letter.code, letter.target, len(site.read("anthropic.requests"))) == ("unknown-topic", "ir", 1)
        wait_for(lambda: worker.metric("milena_topic_problems", problem="closed-output") == 1)
        make_topics(site.servers, site.prefix)
        wait_for(lambda: worker.metric("milena_topic_problems") == 0)
        site.send("requests", [("late", chat_request(), OUT | {"llm-to": "ir"})])
        assert [record.key for record in site.read("ir.requests", count=1)] == [b"late"]
        assert not worker.logged("partition restarts from its last commit")


def test_a_deployment_needs_topics_only_for_the_formats_that_it_names(kafka, prefix, tmp_path):
    site, toml = Site(kafka.bootstrap_servers, prefix, tmp_path), "formats = ['openai-chat', 'anthropic']"
    (tmp_path / "two.toml").write_text(toml)
    make_topics(site.servers, prefix, config=tmp_path / "two.toml")
    names = {topic.split(".")[1] for topic in site.topics() if topic.startswith(prefix)}
    assert names & set(format_names()) == {"openai-chat", "anthropic"}
    site.send("requests", [("k", chat_request(), OUT | {"llm-to": to}) for to in ("gemini", "anthropic")])
    with site.worker(toml=toml) as worker:
        assert len(site.read("anthropic.requests", count=1)) == 1
        assert worker.metric("milena_topic_problems") == 0
    assert [letter_of(record).code for record in site.read("dead-letters")] == ["unknown-topic"]
    assert "`formats`" in site.read("openai-chat.responses")[0].json["error"]["message"]
