"""The collector on real Kafka and a real folder. The tests write the answers that a worker would."""

import asyncio
import contextlib
import json
import time
import uuid
from types import SimpleNamespace

import pytest

from milena.topics import Client
from milena.topics.config.store import StoreSettings
from milena.topics.kafka.sender import OutgoingRecord, Sender
from milena.topics.store import NotStored, Store, StoreUnavailable
from milena.workers.gateway.background import collector as collecting
from milena.workers.gateway.background import reading, stored
from milena.workers.gateway.background.creating import BackgroundCalls
from milena.workers.gateway.background.endpoints import BackgroundPaths
from milena.workers.gateway.background.events import FORMAT, EventLog, new_response, send_events
from milena.workers.gateway.background.stored import PendingCall
from milena.workers.gateway.conversations.ids import conversation_of, new_turn_id
from milena.workers.gateway.conversations.turns import RESPONSES, Turn, load_turn, save_turn
from milena.workers.gateway.exceptions import GatewayError
from tests.support.kafka import PATIENCE
from tests.topics.samples import provision

VERSION_1 = (
    b'{"version":1,"own_members":{"id":"resp_1","store":true,"background":true},"call_id":"c","key":"k",'
    b'"topic":"milena.openai-responses.responses","partition":2,"offset":17,"streams":true,"give_up_at":1799000000.5}'
)


@pytest.fixture(scope="module")
def config(kafka):
    return provision(kafka.bootstrap_servers, f"t{uuid.uuid4().hex[:10]}", partitions=1)


class Reply:
    async def send_whole(self, body):
        self.response = body


class Site(contextlib.AsyncExitStack):
    def __init__(self, config, folder):
        super().__init__()
        self.config, self.topic = config, config.output_topic("default", FORMAT, "responses")
        self.whole_store = Store(StoreSettings(url=str(folder)))
        self.store = self.whole_store.of("alice")

    async def start_collector(self):
        collector = collecting.Collector(self.config, Client(self.config, FORMAT))
        await collector.open(self.whole_store, self)
        return collector

    async def pending(self, give_up_in=3600, streams=False):
        members = {"id": new_turn_id("resp_", None), "background": True}
        place = {"key": uuid.uuid4().hex, "topic": self.topic, "partition": 0, "offset": 0}
        call = PendingCall(
            own_members=members, call_id="c", streams=streams, give_up_at=time.time() + give_up_in, **place
        )
        await save_turn(self.store, RESPONSES, Turn(new_response({}, "m", members), []))
        await call.save(self.store)
        return call

    async def answer(self, *calls):
        async with Sender(self.config, [self.topic]) as sender:
            for call in calls:
                body = json.dumps({"id": "theirs", "status": "completed", "output": [], "model": call.key}).encode()
                await sender.send(OutgoingRecord(self.topic, call.key.encode(), body, [("llm-kind", b"response")]))

    async def ending(self, call):
        async with asyncio.timeout(PATIENCE):
            while await PendingCall.load(self.store, call.id):
                await asyncio.sleep(0.02)
        return (await load_turn(self.store, RESPONSES, call.id)).answer


@pytest.fixture
def run(config, tmp_path):
    async def main(test):
        async with Site(config, tmp_path) as site:
            await test(site)

    return lambda test: asyncio.run(main(test))


def test_orphans_share_their_fetchers_and_each_gets_its_own_answer(run, monkeypatch):
    fetchers, real = [], reading.Fetcher
    monkeypatch.setattr(reading, "Fetcher", lambda *arguments: fetchers.append(arguments) or real(*arguments))

    async def test(site):
        calls = [await site.pending() for _ in range(60)]
        await site.answer(*calls[:30])
        await site.start_collector()
        await site.ending(calls[29])
        await site.answer(*calls[30:])
        assert [(await site.ending(call))["model"] for call in calls] == [call.key for call in calls]
        assert len(fetchers) < 20

    run(test)


def test_an_overdue_call_fails_unless_its_answer_is_in_kafka(run):
    async def test(site):
        answered, never_sent = await site.pending(give_up_in=-1), await site.pending(give_up_in=-1)
        await site.answer(answered)
        await site.start_collector()
        assert (await site.ending(answered))["status"] == "completed"
        failed = await site.ending(never_sent)
        assert (failed["status"], failed["error"]["code"]) == ("failed", "server_error")

    run(test)


def test_an_answer_that_the_store_refused_is_stored_later(run, monkeypatch):
    refused = []

    async def refuse_once(*arguments):
        if not refused:
            refused.append(arguments)
            raise StoreUnavailable("The store is away.")
        await save_turn(*arguments)

    monkeypatch.setattr(collecting, "save_turn", refuse_once)
    monkeypatch.setattr(collecting, "_SEARCH_SECONDS", 0.05)

    async def test(site):
        call = await site.pending()
        await site.answer(call)
        await site.start_collector()
        assert ((await site.ending(call))["status"], len(refused)) == ("completed", 1)

    run(test)


@pytest.mark.parametrize("kind", [stored.CANCELLED, stored.DELETED])
def test_a_mark_that_crosses_the_collectors_write_holds(run, monkeypatch, kind):
    async def save_after_mark(store, things, turn):
        await store.mark(kind, turn.id)
        await save_turn(store, things, turn)

    monkeypatch.setattr(collecting, "save_turn", save_after_mark)

    async def test(site):
        call = await site.pending()
        await site.answer(call)
        await site.start_collector()
        if kind == stored.CANCELLED:
            assert (await site.ending(call))["status"] == "cancelled"
        else:
            with pytest.raises(NotStored):
                await site.ending(call)
            assert await stored.is_marked(site.store, "deletions", conversation_of(call.id))  # For its items' copies.

    run(test)


def test_a_deletion_holds_though_the_store_fails_after_a_write_that_crossed_it(run, monkeypatch):
    async def test(site):
        call, crossed = await site.pending(streams=True), asyncio.Event()
        collector = await site.start_collector()
        visit = SimpleNamespace(store=lambda _: site.store, path={"id": call.id}, reply=Reply())

        async def delete_then_save_then_fail(*arguments):
            await BackgroundPaths(site.config, collector)._delete(visit)
            await save_turn(*arguments)
            crossed.set()
            raise StoreUnavailable("The store is away.")

        monkeypatch.setattr(collecting, "save_turn", delete_then_save_then_fail)
        await site.answer(call)
        await asyncio.wait_for(crossed.wait(), PATIENCE)
        with pytest.raises(NotStored):
            await site.ending(call)
        with pytest.raises(NotStored):
            await site.store.get(stored.EVENTS, call.id)

    monkeypatch.setattr(collecting, "_SEARCH_SECONDS", 0.05)
    run(test)


def test_one_callers_backlog_leaves_room_for_others_and_is_read_once(run, monkeypatch):
    reads, decode = [], PendingCall.decode
    monkeypatch.setattr(collecting, "_MOST_CALLS", 6)
    monkeypatch.setattr(PendingCall, "decode", lambda data: reads.append(data) or decode(data))

    async def test(site):
        collector = collecting.Collector(site.config, Client(site.config, FORMAT))
        site.callback(collector._close)
        await site.enter_async_context(collector._readers.cluster)
        for _ in range(3):
            collector.check_room(site.store)
            await site.pending()
            await collector._search_among(site.store)
        with pytest.raises(GatewayError, match="has 3 that are unfinished"):
            collector.check_room(site.store)
        collector.check_room(site.whole_store.of("bob"))
        assert len(reads) == 3

    run(test)


def test_a_long_stream_resumes_after_any_event():
    async def resume(after):
        log, sent = EventLog(), []
        for _ in range(2000):
            log.add({"type": "response.output_text.delta", "delta": "line\n" * 20})
        log.end({"status": "completed"})

        async def send_chunks(chunks):
            sent.extend(json.loads(chunk)["sequence_number"] for chunk in chunks)

        reply = SimpleNamespace(send_chunks=send_chunks, keep_alive=lambda _: asyncio.sleep(0), is_streaming=True)
        await send_events(reply, log.lines({}), after, 15)
        return sent

    for after in (-1, 0, 1, 999, 2001, 2002):
        assert asyncio.run(resume(after)) == list(range(after + 1, 2003))


def test_the_stored_call_of_version_1_opens_and_a_later_one_is_refused():
    call = PendingCall.decode(VERSION_1)
    assert (call.id, call.partition, call.offset, call.streams) == ("resp_1", 2, 17, True)
    with pytest.raises(GatewayError, match="later release"):
        PendingCall.decode(VERSION_1.replace(b'"version":1', b'"version":2'))


def test_the_stored_events_of_version_1_open_and_later_ones_are_refused(run):
    async def test(site):
        await site.store.put(stored.EVENTS, "a", b'{"version":1}\n{"sequence_number":0}\n')
        assert [piece async for piece in stored.load_events(site.store, "a")] == [b'{"sequence_number":0}\n']
        await site.store.put(stored.EVENTS, "a", b'{"version":2}\n')
        with pytest.raises(GatewayError, match="later release"):
            await anext(stored.load_events(site.store, "a"))

    run(test)


def test_without_a_store_the_refusal_says_how_to_get_one():
    reply, envelope = SimpleNamespace(format=FORMAT), SimpleNamespace(operation="chat")
    body = b'{"input": "Hi", "background": true}'
    call = SimpleNamespace(reply=reply, envelope=envelope, body=body, store=None, streams=False, filters=[])
    with pytest.raises(GatewayError, match=r"A background response needs a store. Add \[store\]"):
        asyncio.run(BackgroundCalls(None, None)(call))
