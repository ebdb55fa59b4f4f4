"""A new batch, of either API.

The SDKs retry a create whose answer they did not get, and say only that it is a retry. So each create first leaves the
batch that it is about to make under a fingerprint of what was asked. A retry at any gateway finds that, and makes or
returns the very same batch. Creates with an Idempotency-Key may also come to several gateways at once, so they first
agree on one batch by a write that only the first can make.

The batch's own record is written last, and no batch runs without it.
"""

import asyncio
import hashlib
import secrets
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import IO
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace

from milena.ir import ErrorClass
from milena.topics.store import CallerStore, NotStored, new_id
from milena.workers.gateway.batches.http import invalid
from milena.workers.gateway.batches.requests import Checked, check_requests
from milena.workers.gateway.batches.runner import Runner
from milena.workers.gateway.batches.stored import CREATIONS, REQUESTS, UNFINISHED, Order, Standing, StoredBatch
from milena.workers.gateway.endpoints import Visit
from milena.workers.gateway.exceptions import GatewayError

MOST_UNFINISHED = 100  # of one caller

_COMPLETION_SECONDS = 24 * 3600
_RETRY_SECONDS = 30 * 60  # The SDKs' three tries of ten minutes.
_PIECE_BYTES = 1 << 20

_turns = WeakValueDictionary[tuple[str, str], asyncio.Lock]()  # Two tries at once would each find no earlier one.


async def create_batch(
    runner: Runner, visit: Visit, store: CallerStore, order: Order, pieces: AsyncIterator[bytes]
) -> StoredBatch:
    """`pieces` are the requests as the API has them. Raises GatewayError and StoreError."""
    try:
        with tempfile.TemporaryFile() as received, tempfile.TemporaryFile() as requests:
            async for piece in pieces:
                await asyncio.to_thread(received.write, piece)
            checked = await asyncio.to_thread(check_requests, order, received, requests)
            if checked.faults and order.rules.wrapper:  # Anthropic's API has no batch that has failed.
                fault = checked.faults[0]
                place = (str(part) for part in ("requests", fault.line, fault.param) if part is not None)
                raise invalid(f"{'.'.join(place)}: {fault.message}")
            key = _idempotency_key(visit)
            asked = replace(order, input_file_id="") if key else order  # A program that starts over uploads again.
            fingerprint = hashlib.sha256(
                msgspec.json.encode([asked, checked.digest, checked.faults, ascii(key)])
            ).hexdigest()
            async with _turns.setdefault((visit.caller, fingerprint), asyncio.Lock()):
                return await _store_once(runner, visit, store, order, checked, requests, fingerprint)
    except ConnectionError:
        raise
    except OSError as error:
        message = f"The gateway cannot use its temporary folder: {error.strerror}."
        raise GatewayError(message, ErrorClass.OVERLOADED, 503) from None


async def _store_once(
    runner: Runner,
    visit: Visit,
    store: CallerStore,
    order: Order,
    checked: Checked,
    requests: IO[bytes],
    fingerprint: str,
) -> StoredBatch:
    last = await StoredBatch.find(store, fingerprint, CREATIONS)
    batch = last if last and await _is_try_of(visit, store, last) else None
    if batch and await StoredBatch.find(store, batch.id, order.api):
        return batch
    if batch is None or _is_stale(batch):
        batch = await _new_batch(runner, visit, store, order, checked, fingerprint)
        if _idempotency_key(visit):
            batch = await _first_to_follow(store, last, batch)
        await batch.save(store, fingerprint, CREATIONS)
    if not batch.faults:
        await batch.save(store, batch.id, UNFINISHED)  # First, so that the requests are cleared away after a crash.
        await store.put_pieces(REQUESTS, batch.id, _pieces_of(requests))
    await batch.save(store, batch.id, order.api)
    if not batch.faults:
        runner.attend(store, batch, is_new=True)
    return batch


def _idempotency_key(visit: Visit) -> str:
    return visit.request.headers.get("Idempotency-Key", "")


def _is_stale(batch: StoredBatch) -> bool:
    """No retry is so late, and if it were made only now it would expire early."""
    return time.time() > min(batch.created_at + _RETRY_SECONDS, batch.expires_at)


async def _first_to_follow(store: CallerStore, last: StoredBatch | None, own: StoredBatch) -> StoredBatch:
    """The one batch that takes the place of `last`, whichever gateway has proposed it."""
    turn = 0
    while True:
        own.claim = f"{own.fingerprint}/{last.id if last else ''}/{turn}"
        with suppress(NotStored):
            first = StoredBatch.decode(await store.put_first(CREATIONS, own.claim, msgspec.json.encode(own)))
            if first.id == own.id or not _is_stale(first):
                return first
        turn += 1


async def _is_try_of(visit: Visit, store: CallerStore, batch: StoredBatch) -> bool:
    if _idempotency_key(visit):
        return time.time() < batch.expires_at
    if visit.request.headers.get("x-stainless-retry-count", "0") == "0":
        return False
    # Whoever has cancelled a batch has had its id, and so now asks for another.
    return not _is_stale(batch) and (await Standing.of(store, batch)).cancelled_at is None


async def _new_batch(
    runner: Runner, visit: Visit, store: CallerStore, order: Order, checked: Checked, fingerprint: str
) -> StoredBatch:
    unfinished = [StoredBatch.decode(data) async for data in store.each(UNFINISHED)]
    if len(unfinished) >= MOST_UNFINISHED:
        message = f"A caller may have {MOST_UNFINISHED} unfinished batches. Wait for one to end, or cancel one."
        raise GatewayError(message, ErrorClass.RATE_LIMIT)
    partition, offset = await runner.place_for_answers(visit.caller, order.format)
    now = time.time()
    return StoredBatch(
        id=new_id("msgbatch_" if order.api == "anthropic-batch" else "batch_"),
        order=order,
        fingerprint=fingerprint,
        caller=visit.caller,
        created_at=now,
        expires_at=now + min(_COMPLETION_SECONDS, store.seconds / 2),  # It must end while the store still has it.
        total=0 if checked.faults else checked.total,
        faults=checked.faults,
        secret=secrets.token_hex(16),
        output_id=new_id("file-"),
        errors_id=new_id("file-"),
        topic=partition.topic,
        partition=partition.partition,
        offset=offset,
    )


async def _pieces_of(file: IO[bytes]) -> AsyncIterator[bytes]:
    file.seek(0)
    while piece := await asyncio.to_thread(file.read, _PIECE_BYTES):
        yield piece
