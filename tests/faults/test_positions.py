"""On real Kafka: a worker goes on from the right record, whatever has become of its offsets and topics."""

import asyncio
import contextlib
import signal

import pytest
from confluent_kafka import Consumer, TopicPartition

from milena.topics.config import load_config
from milena.topics.kafka.internals import cluster
from milena.topics.kafka.security import connection_options
from tests.support.kafka import PATIENCE, wait_for
from tests.workers.translator.outputs import heard
from tests.workers.translator.process import make_topics
from tests.workers.translator.site import OUT, text_stream
from tests.workers.translator.traffic import chat_request, chat_stream, stream_records


def ask(site, *keys):
    site.send("requests", [(key, chat_request(key), OUT) for key in keys], partition=0)


def translated_up_to(site, last):
    site.read("anthropic.requests", until=lambda seen: last.encode() in [record.key for record in seen])
    return sorted(record.key.decode() for record in site.read("anthropic.requests"))


def translate_and_stop(site, *keys):
    with site.worker(name="first") as worker:
        ask(site, *keys)
        translated_up_to(site, keys[-1])
        worker.stop()


@contextlib.contextmanager
def as_operator(site):
    with contextlib.closing(Consumer({"bootstrap.servers": site.servers, "group.id": site.prefix})) as consumer:
        yield consumer


def test_offsets_that_have_expired_repeat_nothing_and_are_set_again(site):
    translate_and_stop(site, "a", "b")
    site.admin.delete_consumer_groups([site.prefix])[site.prefix].result(PATIENCE)  # just what their expiry does
    with site.worker() as worker, as_operator(site) as operator:
        worker.await_ready()
        assert operator.committed([TopicPartition(site.topic("requests"), 0)], PATIENCE)[0].offset == 2
        ask(site, "c")
        assert translated_up_to(site, "c") == ["a", "b", "c"]


@pytest.mark.parametrize(("offset", "expected"), [(0, "abcd"), (3, "abd")], ids=["back", "forward"])
def test_an_operator_can_skip_records_but_not_have_them_translated_twice(site, offset, expected):
    translate_and_stop(site, "a", "b")
    ask(site, "c", "d")
    with as_operator(site) as operator:
        operator.commit(offsets=[TopicPartition(site.topic("requests"), 0, offset)], asynchronous=False)
    with site.worker():
        assert translated_up_to(site, "d") == list(expected)


@pytest.mark.parametrize("paused", [True, False], ids=["while the worker is paused", "while it is stopped"])
def test_an_input_that_is_deleted_and_refilled_is_read_from_its_start(site, paused):
    with site.worker() as worker:
        ask(site, "old 1", "old 2")
        translated_up_to(site, "old 2")
        if paused:
            worker.process.send_signal(signal.SIGSTOP)
        else:
            worker.stop()
        site.delete("requests")
        make_topics(site.servers, site.prefix)
        ask(site, "new 1", "new 2", "new 3")
        worker.process.send_signal(signal.SIGCONT)
        with worker if paused else site.worker(name="later") as reading:
            assert translated_up_to(site, "new 3") == ["new 1", "new 2", "new 3", "old 1", "old 2"]
            assert reading.metric("milena_input_jumps_total", cause="replaced")


def test_a_stream_whose_middle_was_deleted_unread_has_a_gap(site):
    chunks = chat_stream("s", ["Do ", "NOT ", "delete it."])
    records = stream_records("s", chunks, OUT | {"llm-to": "openai-chat"}, numbered=False)
    with site.worker() as worker:
        site.send("responses", records[:2], partition=0)
        wait_for(lambda: worker.metric("milena_streams_open") == 1)
        worker.stop()
    site.send("responses", [*records[2:], *text_stream("next", 1)], partition=0)
    for deletion in site.admin.delete_records([TopicPartition(site.topic("responses"), 0, 3)]).values():
        deletion.result(PATIENCE)
    with site.worker() as worker:
        assert heard(site.streams(2)["s"]) == [("gap", "Do ")]
        assert worker.logged("records were deleted before they were read")[0]["resume"] == 3


def test_a_changelog_that_lacks_the_last_commit_is_not_trusted(site):
    """A deposed leader would give such a changelog."""

    def positions():
        key = (site.topic("requests") + "\0p").encode()
        return [(key, one.value, {}) for one in site.read("changelog") if one.key == key and one.partition == 0]

    translate_and_stop(site, "a")
    translate_and_stop(site, "b")
    *_, older, latest = positions()
    site.send("changelog", [older], partition=0)
    ask(site, "c")
    with site.worker() as worker:
        wait_for(lambda: "StaleChangelog" in worker.log.read_text())
        site.send("changelog", [latest], partition=0)
        assert translated_up_to(site, "c") == ["a", "b", "c"]


def test_reads_name_the_leaders_epoch_and_notice_a_log_that_is_shorter_than_what_was_read(site, monkeypatch):
    from milena.topics.kafka.internals.error_codes import StaleLeaderEpoch
    from milena.topics.kafka.internals.fetch_cursor import FetchCursor, Jump
    from milena.topics.kafka.internals.fetcher import Fetcher
    from milena.topics.kafka.internals.metadata import Leader, TopicMetadata

    monkeypatch.setattr(cluster, "RETRY_SECONDS", 0.3)
    source = cluster.Partition(site.topic("requests"), 0)
    ask(site, "a", "b")

    async def fetch(client, cursor):
        with contextlib.closing(Fetcher(client)) as fetcher:
            fetcher.cursors[source] = cursor
            fetcher.poll()
            await fetcher.wait(PATIENCE)
        return cursor

    async def read():
        options = connection_options(load_config(bootstrap_servers=site.servers).kafka)
        async with cluster.Cluster(options, [source.topic]) as client:
            topic_id, (node, epoch) = client.topic_id(source.topic), client.leader(source)
            assert (await fetch(client, FetchCursor(5, topic_id, epoch))).jump == Jump("truncated", 5, 2)

            # The client has heard of an election that this broker has not, and its metadata must not undo that.
            client._known[source.topic] = TopicMetadata(topic_id, {0: Leader(node, epoch + 1)})
            await client.refresh_metadata()
            assert not (await fetch(client, FetchCursor(0, topic_id))).batches
            with pytest.raises(StaleLeaderEpoch):
                await client.offsets([source], cluster.LATEST)

    asyncio.run(read())
