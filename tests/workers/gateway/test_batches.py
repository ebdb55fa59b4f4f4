"""A batch's requests and results, and its run on real Kafka with nobody to answer."""

import asyncio
import json
import tempfile
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from anthropic.types.messages import MessageBatchIndividualResponse
from msgspec.structs import replace

from milena.ir import ErrorClass, error_result
from milena.topics import Client
from milena.topics.config.store import StoreSettings
from milena.topics.contract import Envelope
from milena.topics.exceptions import TakenOver
from milena.topics.kafka.records import Partition
from milena.topics.kafka.security import connection_options
from milena.topics.kafka.transactional import Cluster
from milena.topics.store import Store, StoreUnavailable, new_id
from milena.workers.gateway.batches import run
from milena.workers.gateway.batches.creating import create_batch
from milena.workers.gateway.batches.position import new_sender
from milena.workers.gateway.batches.requests import Request, StoredRequests, check_requests
from milena.workers.gateway.batches.results import Results
from milena.workers.gateway.batches.stored import CREATIONS, REQUESTS, Ending, Order, Progress, StoredBatch, clear_away
from milena.workers.gateway.exceptions import GatewayError
from tests.support.kafka import consume, produce
from tests.support.pipeline import Pipeline, provider_table

CHAT = Order(api="openai-batch", format="openai-chat", endpoint="/v1/chat/completions")
MESSAGES = Order(api="anthropic-batch", format="anthropic")


def line(custom_id="a", **more):
    return json.dumps({"custom_id": custom_id, "url": CHAT.endpoint, "body": {"model": "m"}} | more)


def checked(order, data):
    with tempfile.TemporaryFile() as received, tempfile.TemporaryFile() as requests:
        received.write(data if isinstance(data, bytes) else data.encode())
        result = check_requests(order, received, requests)
        requests.seek(0)
        return result, requests.read()


def batch_of(total, topic="answers"):
    now, names = time.time(), dict.fromkeys(("fingerprint", "caller", "secret"), "x")
    ids = {"id": new_id("batch_"), "output_id": new_id("file-"), "errors_id": new_id("file-")}
    place = {"topic": topic, "partition": 0, "offset": 0}
    return StoredBatch(
        order=CHAT, created_at=now, expires_at=now + 600, total=total, faults=[], **names, **ids, **place
    )


def store_in(folder, **settings):
    return Store(StoreSettings(url=str(folder / "store"), **settings)).of("alice")


async def lines_in(store, content):
    return [json.loads(each) for each in b"".join([piece async for piece in content.pieces(store)]).splitlines()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("between", ["\n", "\r\n", "\n\n"])
def test_a_file_as_users_save_it_gives_the_same_requests(encoding, between):
    assert checked(CHAT, between.join([line(), line("ž")]).encode(encoding)) == checked(
        CHAT, f"{line()}\n{line('ž')}\n"
    )


@pytest.mark.parametrize(
    ("second", "code"),
    [
        ("[1]", "invalid_json_line"),
        ('{"custom_id": ', "invalid_json_line"),
        (line(), "duplicate_custom_id"),
        (line(7), "invalid_custom_id"),
        (line("b", body=None), "missing_required_parameter"),
        (line("b", method="GET"), "invalid_method"),
        (line("b", url="/v1/embeddings"), "mismatched_url"),
    ],
)
def test_a_fault_is_named_by_its_line(second, code):
    result, _ = checked(CHAT, f"{line()}\n{second}\n{line('c')}\n")
    assert [(fault.line, fault.code) for fault in result.faults] == [(2, code)]


def test_a_message_batch_is_read_from_its_document_and_no_piece_passes_for_it():
    requests = [{"custom_id": name, "params": {"text": "Half a character: \ud83d\n"}} for name in "ab"]
    document = json.dumps({"other": [1], "requests": requests}, indent=2)
    result, stored = checked(MESSAGES, document)
    assert (result.total, result.faults, stored.count(b"\n")) == (2, [], 3)
    for text in (*(document[:end] for end in range(len(document))), document + document, json.dumps(requests)):
        assert checked(MESSAGES, text)[0].faults, text


def test_requests_come_back_whole_and_a_later_version_is_refused(tmp_path):
    async def main():
        store, bodies = store_in(tmp_path), [{"text": "x\t" * size} for size in (1, 1_200_000, 2)]
        _, stored = checked(CHAT, "\n".join(line(f"\t{n}", body=body) for n, body in enumerate(bodies)))
        await store.put(REQUESTS, "batch", stored)
        requests = StoredRequests(store, "batch")
        for number, body in enumerate(bodies):
            assert await requests.take() == (number, f"\t{number}", json.dumps(body).encode())
        await store.put(REQUESTS, "batch", stored.replace(b'"version":1', b'"version":2'))
        with pytest.raises(GatewayError, match="later release"):
            await StoredRequests(store, "batch").take()

    asyncio.run(main())


def test_results_that_two_gateways_stored_come_once_and_may_outgrow_a_thing(tmp_path):
    async def main():
        store, batch = store_in(tmp_path, thing_bytes=2000), batch_of(30)
        first, second = Results(store, batch), Results(store, batch)
        for results, numbers in ((first, range(29, 9, -1)), (second, range(20))):
            for number in numbers:
                await results.add_answer(number, f"r{number}", b'{\n"a": "%b"}' % (b"" if number else b"x" * 2000), 200)
            await results.save()
        output, errors = await second.join()
        assert [each["custom_id"] for each in await lines_in(store, output)] == [f"r{n}" for n in range(1, 30)]
        assert (output.volumes > 1, len(await lines_in(store, errors))) == (True, 1)

        await clear_away(store, batch)
        with pytest.raises(StoreUnavailable):
            await first.join()
        assert (len(await lines_in(store, output)), list(tmp_path.glob("store/v1/*/batch-parts/*"))) == (29, [])

    asyncio.run(main())


def joined(folder, order, *answers, **members):
    async def main():
        store, batch = store_in(folder), replace(batch_of(len(answers)), order=order, **members)
        results = Results(store, batch)
        for number, (body, status) in enumerate(answers):
            await results.add_answer(number, f"r{number}", body, status)
        await results.save()
        return b"".join([piece async for piece in (await results.join())[0].pieces(store)]).decode()

    return asyncio.run(main())


def test_a_custom_id_that_comes_again_has_a_result_with_another_id(tmp_path):
    first, second = (json.loads(joined(tmp_path, CHAT, (b"{}", 200), id=name)) for name in ("batch_1", "batch_2"))
    assert (first["custom_id"], second["custom_id"], first["id"] != second["id"]) == ("r0", "r0", True)


def test_any_text_of_an_answer_is_kept_on_one_line(tmp_path):
    text = "a\x85b\u2028c\u2029ž"
    output = joined(tmp_path, CHAT, (f'{{"a": "{text}"}}'.encode(), 200), (b'{"a": "half \\ud83d"}', 200))
    assert [json.loads(each)["response"]["body"]["a"] for each in output.splitlines()] == [text, "half \ufffd"]


@pytest.mark.parametrize("error_class", ErrorClass)
def test_each_error_is_one_that_the_sdk_knows_in_a_message_batch(tmp_path, error_class):
    error = error_result("anthropic", "Why.", error_class)
    output = joined(tmp_path, MESSAGES, (error.data, error.status))
    assert MessageBatchIndividualResponse.model_validate_json(output).result.error.error.message.endswith("Why.")


def test_the_items_of_a_stored_response_go_to_their_provider_under_its_own_ids():
    order = Order(api="openai-batch", format="openai-responses", endpoint="/v1/responses")
    body = {"input": [{"type": "reasoning", "id": f"rs_{'a' * 44}o0_rs_1", "encrypted_content": "x"}]}
    assert b'"id":"rs_1"' in checked(order, line(url=order.endpoint, body=body))[1]


@pytest.mark.parametrize("at_several_gateways", [False, True])
def test_creates_with_one_key_make_one_batch_and_a_try_that_failed_long_ago_takes_none_of_its_time(
    tmp_path, monkeypatch, at_several_gateways
):
    if at_several_gateways:
        turns = SimpleNamespace(setdefault=lambda name, own_lock: own_lock)
        monkeypatch.setattr("milena.workers.gateway.batches.creating._turns", turns)
    delays = [1.2, 0.1, 0] if at_several_gateways else []

    async def place_slowly(caller, format):
        await asyncio.sleep(delays.pop() if delays else 0)
        return Partition("answers", 0), 0

    async def main():
        store, runner = store_in(tmp_path), SimpleNamespace(place_for_answers=place_slowly, attend=Mock())
        visit = SimpleNamespace(caller="alice", request=SimpleNamespace(headers={"Idempotency-Key": "night-1"}))

        async def pieces():
            yield line().encode()

        first, *others = await asyncio.gather(*(create_batch(runner, visit, store, CHAT, pieces()) for _ in range(3)))
        assert others == [first, first]
        assert await create_batch(runner, visit, store, replace(CHAT, input_file_id="again"), pieces()) == first

        async def with_a_repeated_line():
            yield (line().strip() + "\n").encode() * 2

        assert (await create_batch(runner, visit, store, CHAT, with_a_repeated_line())).faults

        await store.delete(CHAT.api, first.id)
        assert await create_batch(runner, visit, store, CHAT, pieces()) == first
        await store.delete(CHAT.api, first.id)
        await replace(first, created_at=first.created_at - 7200).save(store, first.fingerprint, CREATIONS)
        assert (await create_batch(runner, visit, store, CHAT, pieces())).created_at > first.created_at

    asyncio.run(main())


@pytest.mark.kafka
def test_a_run_that_has_lost_its_batch_does_not_store_an_offset_beyond_the_next_runs_answers(
    kafka, tmp_path, monkeypatch
):
    monkeypatch.setattr(run, "HEARTBEAT_SECONDS", 600)
    monkeypatch.setattr(run, "_LONGEST_SAVE_SECONDS", 0)
    toml = provider_table("p", "http://127.0.0.1:9", more="concurrency = 40") + '[models]\nm = "p/m"'
    config, store = Pipeline(kafka, tmp_path, toml, 1).config, store_in(tmp_path)
    batch = batch_of(100, config.output_topic("default", "openai-chat", "responses"))

    async def main():
        await store.put(REQUESTS, batch.id, checked(CHAT, "\n".join(line(f"r{n}") for n in range(100)))[1])
        async with (
            Client(config, "openai-chat") as client,
            Cluster(connection_options(config.kafka), [batch.topic]) as cluster,
        ):
            earlier = run.Run(config, cluster, None, client, store, batch)
            running = asyncio.create_task(earlier.to_its_end())
            await asyncio.to_thread(consume, kafka.bootstrap_servers, client.input.topic, count=80)
            async with new_sender(config, batch, client.input.topic):
                keys = [earlier._key(Request(number, "", b"")) for number in (80, 0)]
                answers = [(batch.topic, key, {}, Envelope("response").headers()) for key in keys]
                produce(kafka.bootstrap_servers, answers, partition=0)
                with pytest.raises(TakenOver):
                    await running
        results = Results(store, batch)
        await results.load()
        assert (list(results.outcomes), results.offset) == ([0], 0)

    asyncio.run(main())


@pytest.mark.kafka
@pytest.mark.parametrize("has_lost_its_position", [False, True])
def test_no_run_sends_what_an_earlier_one_may_have_sent(kafka, tmp_path, monkeypatch, has_lost_its_position):
    monkeypatch.setattr(run, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(run, "_SILENCE_SECONDS", 0.2)
    toml = provider_table("p", "http://127.0.0.1:9", more="concurrency = 40") + '[models]\nm = "p/m"'
    config, store = Pipeline(kafka, tmp_path, toml, 1).config, store_in(tmp_path)
    batch = batch_of(100, config.output_topic("default", "openai-chat", "responses"))
    workers = SimpleNamespace(absent_for_new_call=lambda provider: None)

    def sent(**options):
        return consume(kafka.bootstrap_servers, f"{config.prefix}.requests", **options)

    async def main():
        await store.put(REQUESTS, batch.id, checked(CHAT, "\n".join(line(f"r{n}") for n in range(100)))[1])
        async with (
            Client(config, "openai-chat") as client,
            Cluster(connection_options(config.kafka), [batch.topic]) as cluster,
        ):

            def start():
                return asyncio.create_task(run.Run(config, cluster, workers, client, store, batch).to_its_end())

            if has_lost_its_position:
                await Progress(began_at=0).save(store, batch.id)
                last = start()
            else:
                first = start()
                await asyncio.to_thread(sent, count=80)
                last = start()
                with pytest.raises(TakenOver):
                    await first
            await run.cancel(store, batch)
            await last
        return await lines_in(store, (await Ending.find(store, batch.id)).errors)

    errors = asyncio.run(main())
    unanswered = [each for each in errors if each["response"] and "may have been billed" in str(each["response"])]
    assert (len(errors), len(sent()), len(unanswered)) == ((100, 0, 100) if has_lost_its_position else (100, 80, 80))
