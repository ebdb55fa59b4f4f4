"""The store on a folder, and its settings. tests/stored/test_store.py also has an object store."""

import asyncio
import errno
import os
import threading
import time

import pytest

from milena.topics.config import load_config
from milena.topics.config.store import StoreSettings
from milena.topics.exceptions import SetupError
from milena.topics.store import NotStored, Store, StoreFull, StoreUnavailable, Unsupported

ALICE = "v1/2bd806c97f0e00af1a1fc3328fa763a9269723c8"
NAME_OF_A = "ca978112ca1bbdcafac231b39a23dc4da786eff8"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "store"


def store_at(root, **settings):
    return Store(StoreSettings(url=str(root), **settings))


def files_in(root):
    return sorted(path.name for path in (root / "v1").rglob("*") if path.is_file())


def make_old(path, days):
    path.touch()
    os.utime(path, (time.time() - days * 86400,) * 2)


async def test_version_1_opens_and_a_later_one_is_refused(root):
    (root / ALICE / "responses").mkdir(parents=True)
    (root / ALICE / "responses" / NAME_OF_A).write_bytes(b"kept")
    (root / "milena-store.json").write_text('{"version": 1}\n')
    assert await store_at(root).of("alice").get("responses", "a") == b"kept"
    (root / "milena-store.json").write_text('{"version": 2}\n')
    with pytest.raises(StoreUnavailable, match="later Milena"):
        await store_at(root).of("alice").get("responses", "a")


async def test_nothing_is_open_to_other_users_and_no_id_is_a_path(root):
    await store_at(root).of("../alice").put("responses", "../../../../a\0", b"prompt")
    assert {path.stat().st_mode & 0o777 for path in root.parent.rglob("*")} == {0o600, 0o700}
    assert len(files_in(root)) == 1


async def test_a_sweep_removes_only_what_milena_wrote_and_has_done_with(root):
    store = store_at(root)
    for thing_id in "ab":
        await store.of("alice").put("responses", thing_id, b"prompt")
    folder = root / ALICE / "responses"
    for path in (folder / NAME_OF_A, folder / "notes.txt", folder / f".partial-{'0' * 16}", root / NAME_OF_A):
        make_old(path, 31)
    make_old(folder / f".partial-{'1' * 16}", 0)
    with pytest.raises(NotStored):
        await store.of("alice").get("responses", "a")
    assert [each async for each in store.of("alice").each("responses")] == [b"prompt"]
    await store.sweep()
    assert [name[:10] for name in files_in(root)] == [".partial-1", "3e23e81600", "notes.txt"]
    assert (root / NAME_OF_A).exists()


async def test_a_folder_that_went_away_is_an_outage_and_is_not_made_anew(root):
    store = store_at(root).of("alice")
    await store.put("responses", "a", b"prompt")
    away = root.rename(root.with_name("away"))
    root.mkdir()
    for request in (store.get("responses", "a"), store.put("files", "b", b""), store.delete("responses", "a")):
        with pytest.raises(StoreUnavailable, match="not there"):
            await request
    with pytest.raises(StoreUnavailable):
        await store.check_room(1)
    root.rmdir()
    away.rename(root)
    assert await store.get("responses", "a") == b"prompt"


async def test_a_full_disk_keeps_the_old_content_and_allows_deleting(root, monkeypatch):
    def no_room(descriptor):
        if not os.path.isdir(descriptor):
            raise OSError(errno.ENOSPC, "No space left on device")

    store = store_at(root).of("alice")
    await store.put("responses", "a", b"old")
    monkeypatch.setattr(os, "fsync", no_room)
    for request in (store.put("responses", "a", b"new"), store.check_room(1)):
        with pytest.raises(StoreFull, match="is full"):
            await request
    assert await store.get("responses", "a") == b"old"
    await store.delete("responses", "a")
    assert files_in(root) == []


async def test_a_write_that_was_given_up_does_not_overtake_its_deletion(root, monkeypatch):
    store, began, may_end = store_at(root).of("alice"), threading.Event(), threading.Event()
    await store.check_room(1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: (began.set(), may_end.wait()))
    writing = asyncio.create_task(store.put("bodies", "a", b"prompt"))
    await asyncio.to_thread(began.wait)
    writing.cancel()
    deleting = asyncio.create_task(store.delete("bodies", "a"))
    await store_at(root).callers()
    may_end.set()
    await deleting
    assert files_in(root) == []


@pytest.mark.parametrize("limit", [{"things_per_caller": 2}, {"bytes_per_caller": 25}])
async def test_a_caller_at_its_limit_can_replace_and_delete_and_others_go_on(root, limit):
    store = store_at(root, **limit)
    alice = store.of("alice")
    results = await asyncio.gather(*(alice.put("files", name, bytes(10)) for name in "ab"), return_exceptions=True)
    assert results == [None, None]
    with pytest.raises(StoreFull, match=next(iter(limit))):
        await alice.put("files", "c", bytes(10))
    await store.of("bob").put("files", "c", bytes(10))
    await alice.delete("files", "b")
    await alice.put("files", "c", bytes(10))
    await alice.put("files", "a", bytes(11))
    assert store.outcomes["limit"] == 1


async def test_a_caller_that_has_just_made_room_is_not_refused_on_an_old_count(root, monkeypatch):
    monkeypatch.setattr("milena.topics.store.usage.PAUSE_PER_SECOND_OF_LISTING", 1e9)
    here, elsewhere = (store_at(root, things_per_caller=2).of("alice") for _ in range(2))
    for name in "ab":
        await here.put("files", name, b"1")
    with pytest.raises(StoreFull):
        await here.put("files", "c", b"1")
    await elsewhere.delete("files", "a")
    await here.delete("files", "b")
    for name in "cd":
        await here.put("files", name, b"1")
    assert len(files_in(root)) == 2


async def test_marks_take_no_room(root):
    store = store_at(root, things_per_caller=1)
    alice = store.of("alice")
    await alice.put("responses", "a", b"prompt")
    await alice.mark("deletions", "a")
    await alice.delete("responses", "a")
    await store.sweep()
    await alice.put("responses", "b", b"prompt")
    await alice.delete("deletions", "a")
    assert alice.usage.things == 1


async def test_a_change_that_never_began_lets_no_later_one_overtake(root, monkeypatch):
    monkeypatch.setattr("milena.topics.store.files._THREADS", 2)
    files, order = store_at(root)._files, []
    may_write, may_read = threading.Event(), threading.Event()
    first = asyncio.create_task(files.run(lambda: may_write.wait() and order.append("write"), changes="a"))
    other = asyncio.create_task(files.run(may_read.wait))
    with pytest.raises(TimeoutError):  # No thread is free for it.
        await asyncio.wait_for(files.run(lambda: order.append("given up"), changes="a"), 0.01)
    last = asyncio.create_task(files.run(lambda: order.append("delete"), changes="a"))
    may_read.set()
    await asyncio.wait([last], timeout=0.1)
    may_write.set()
    await asyncio.gather(first, other, last)
    assert order == ["write", "delete"]


async def test_a_replaced_thing_counts_once(root):
    alice = store_at(root, things_per_caller=3).of("alice")
    for _ in range(3):
        await alice.put("batches", "a", b"state")
    await alice.put("batches", "b", b"state")
    assert alice.usage.things == 2


async def test_an_endless_upload_is_refused_at_the_limit(root):
    async def endless():
        while True:
            yield bytes(500_000)

    with pytest.raises(StoreFull, match=r"2,000,000 bytes \(store.thing_bytes\)"):
        await store_at(root, thing_bytes=2_000_000).of("alice").put_pieces("files", "a", endless())
    assert files_in(root) == []


async def test_any_other_file_system_of_fsspecs_works(tmp_path):
    url = f"memory://{tmp_path.name}"
    store = store_at(url)
    await store.check()
    await store.of("alice").put("files", "a", b"content")
    assert [piece async for piece in store.of("alice").get_pieces("files", "a", 3)] == [b"tent"]
    await store_at(url, days=1e-12).sweep()
    with pytest.raises(NotStored):
        await store.of("alice").get("files", "a")


async def test_a_file_system_with_no_conditional_write_promises_no_first_writer(tmp_path):
    with pytest.raises(Unsupported, match="a folder or a bucket"):
        await store_at(f"memory://{tmp_path.name}").of("alice").put_first("creations", "a", b"content")


def load(tmp_path, url, **environment):
    (tmp_path / "milena.toml").write_text(f'[store]\nurl = "{url}"\ndays = 2\n')
    return load_config(tmp_path / "milena.toml", environment=environment).store


def test_a_folder_is_relative_to_the_file_and_the_environment_wins(tmp_path):
    assert load(tmp_path, "kept").url == str(tmp_path / "kept")
    assert load(tmp_path, "file:///srv/kept").url == "/srv/kept"
    assert load(tmp_path, "kept", MILENA_STORE_URL="s3://a/b") == StoreSettings(url="s3://a/b", days=2)


@pytest.mark.parametrize(
    "url", ["s3://id:hunter2@a/b", "s3://a/b?key=hunter2", "s3:/a", "S3://a", "cached::s3://a", ""]
)
def test_a_url_with_a_secret_or_a_slip_is_refused(tmp_path, url):
    with pytest.raises(SetupError, match=r"store\.url") as refusal:
        load(tmp_path, url)
    assert "hunter2" not in str(refusal.value)
