"""What the store promises, on a folder and on an object store."""

import asyncio
import os
import signal

import pytest

from milena.topics.config.store import StoreSettings
from milena.topics.store import NotStored, Store, StoreFull, StoreUnavailable, new_id
from tests.support.kafka import milena, wait_for
from tests.support.object_store import BUCKET

MIB = 1024 * 1024


@pytest.fixture
def place(new_place):
    return new_place()


@pytest.fixture
def server(place):
    return place.server or pytest.skip("tests/topics/test_store.py has this for a folder")


def store_at(place, **settings):
    return Store(StoreSettings(url=place.url, **settings))


async def pieces(data, fails=False):
    for start in range(0, len(data), 300_000):
        yield data[start : start + 300_000]
    if fails:
        raise ConnectionResetError


async def test_what_one_process_changes_another_sees_at_once(place):
    one, other, first, second = store_at(place).of("alice"), store_at(place), new_id("file-"), new_id("file-")
    assert await other.callers() == []
    for data in (b"old", b"", b"new"):
        await one.put("files", first, data)
        assert await other.of("alice").get("files", first) == data
    await one.put("files", second, b"second")
    (found,) = await other.callers()
    assert sorted([each async for each in found.each("files")]) == [b"new", b"second"]
    with pytest.raises(NotStored):
        await other.of("bob").get("files", first)
    for _ in range(2):
        await one.delete("files", first)
    with pytest.raises(NotStored):
        await found.get("files", first)
    assert list(place.contents().values()) == [b"second"]


async def test_of_first_writes_at_once_only_one_counts(place):
    stores = [store_at(place, timeout=60).of("alice") for _ in range(3)]  # SeaweedFS has each loser wait for seconds.
    for name in "ab":
        found = await asyncio.gather(*(each.put_first("things", name, b"%d" % n) for n, each in enumerate(stores)))
        assert set(found) == {await stores[0].get("things", name)}


async def test_a_large_thing_is_whole_or_absent(place):
    store, data = store_at(place).of("alice"), os.urandom(12 * MIB + 5)
    assert await store.put_pieces("files", "a", pieces(data)) == len(data)
    with pytest.raises(ConnectionResetError):
        await store.put_pieces("files", "a", pieces(bytes(7 * MIB), fails=True))
    assert list(place.contents().values()) == [data]
    for start in (0, 5 * MIB + 1, len(data), len(data) + 1):
        found = [piece async for piece in store.get_pieces("files", "a", start)]
        assert b"".join(found) == data[start:] and all(len(piece) < 3 * MIB for piece in found)


async def test_a_sweep_removes_what_has_expired(place):
    await store_at(place).of("alice").put("responses", "a", b"prompt")
    await store_at(place).sweep()
    assert len(place.contents()) == 1
    brief = store_at(place, days=1e-12)
    with pytest.raises(NotStored):
        await brief.of("alice").get("responses", "a")
    await brief.sweep()
    assert place.contents() == {}


async def test_a_new_process_learns_what_a_caller_holds(place):
    await store_at(place).of("alice").put("responses", "a", bytes(60))
    store = store_at(place, bytes_per_caller=100)
    await store.sweep()
    with pytest.raises(StoreFull, match="bytes_per_caller"):
        await store.of("alice").check_room(60)
    await store.of("bob").check_room(60)


async def test_a_deleted_bucket_is_an_outage(server):
    server.client.create_bucket(Bucket="short-lived")
    store = Store(StoreSettings(url="s3://short-lived/milena")).of("alice")
    await store.put("responses", "a", b"prompt")
    for each in server.client.list_objects_v2(Bucket="short-lived")["Contents"]:
        server.client.delete_object(Bucket="short-lived", Key=each["Key"])
    server.client.delete_bucket(Bucket="short-lived")
    for request in (store.get, store.delete):
        with pytest.raises(StoreUnavailable, match="not there"):
            await request("responses", "a")


async def test_a_wrong_secret_is_named_by_its_code_alone(server, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(StoreUnavailable, match=r"^The store cannot be used: SignatureDoesNotMatch\.$"):
        await Store(StoreSettings(url=f"s3://{BUCKET}/any")).of("alice").get("responses", "a")


async def test_a_server_that_hangs_costs_an_error_until_it_is_back(place, server):
    await store_at(place).of("alice").put("responses", "a", b"prompt")
    store = store_at(place, timeout=2).of("alice")
    server.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(StoreUnavailable, match="did not answer in 2 seconds"):
            await store.get("responses", "a")
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert await store.get("responses", "a") == b"prompt"


def test_check_tries_the_store(deployment):
    assert f"{deployment.place.url} works" in milena("check", *deployment.pipeline.flags).stdout


def test_a_gateway_counts_what_its_callers_hold(deployment):
    asyncio.run(store_at(deployment.place).of("bob").put("responses", "a", bytes(12_345)))
    gateway = deployment.gateways[1]
    deployment.restart(gateway)
    wait_for(lambda: gateway.metric("milena_store_used_bytes", caller="bob") >= 12_345)
    assert gateway.metric("milena_store_operations_total", outcome="ok") > 0
