"""The worker's reads and writes of large bodies. ../large_bodies.py decides on them.

A heavy record's bodies are fetched and stored while only its own partition waits. While the store is away, a batch call
goes on waiting there. An interactive request is refused, and its answer, which has been paid for, waits a little.

A light record can give a large output too, as the end of a long Responses stream does. By then that output is in the
transaction of all partitions, whose commit waits a moment for the store. If that is not enough, the transaction is
dropped, and the record counts as heavy when the work is done again.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from milena.ir.native import replace
from milena.topics.bodies import BodyMissing, StoredBodies, patiently
from milena.topics.config import Config
from milena.topics.kafka.records import FetchedRecord, Partition
from milena.topics.references import Body, Owner, is_reference
from milena.topics.store import StoreError, StoreFull, StoreUnavailable
from milena.workers.calls.record_errors import RecordError
from milena.workers.translator.driver.helper_pool import HelperPool
from milena.workers.translator.driver.outbox import PendingTransaction
from milena.workers.translator.heavy_job import HeavyJob, HeavyResult, job_for
from milena.workers.translator.large_bodies import Removals
from milena.workers.translator.partition import PartitionTranslator

HeavyOutcome = tuple[HeavyJob, HeavyResult | RecordError]

_IN_MEMORY = 3  # records with their bodies, of batch calls and of interactive ones each
_COMMIT_WAITS_SECONDS = 2.0
_REMOVAL_PAUSE_SECONDS = 2.0


class Patience(NamedTuple):
    """How long a record waits for a store that is away. A batch call's waits for ever."""

    is_batch: bool
    until: float = 0.0  # Unix time


class BodiesNotStored(Exception):
    """A transaction could not begin."""


class WorkerBodies:
    def __init__(self, config: Config, helpers: HelperPool) -> None:
        self._heavy_offsets: defaultdict[Partition, set[int]] = defaultdict(set)  # of light records, as told above
        self._stored, self._helpers = StoredBodies(config), helpers
        self._turns = {is_batch: asyncio.Semaphore(_IN_MEMORY) for is_batch in (False, True)}

    async def open(self) -> None:
        await self._stored.open_folder()

    def heavy_offsets(self, partition: Partition, start: int) -> set[int]:
        """For a task that starts there. Another worker may have dealt with earlier ones."""
        offsets = self._heavy_offsets[partition] = {each for each in self._heavy_offsets[partition] if each >= start}
        return offsets

    async def store_for_commit(self, transaction: PendingTransaction) -> None:
        try:
            async with asyncio.timeout(_COMMIT_WAITS_SECONDS):
                await self._put(transaction.bodies)
        except (StoreError, TimeoutError):
            for partition, offset in transaction.sources_of_bodies:
                self._heavy_offsets[partition].add(offset)
            raise BodiesNotStored from None

    async def translate(
        self, translator: PartitionTranslator, read: Callable[[], Awaitable[FetchedRecord]], patience: Patience
    ) -> HeavyOutcome:
        """`read` gives the heavy record. It is called only once there is room for that in memory."""
        abandoned: list[Body] = []

        async def attempt() -> HeavyOutcome:
            async with self._turns[patience.is_batch]:
                job = job_for(translator, await read())
                try:
                    job = job._replace(record=await self._resolved(translator, job.record))
                    async with self._helpers.reserve() as helper:
                        result = await helper.translate(job)
                    if isinstance(result, HeavyResult):
                        abandoned[:] = [body._replace(data=b"") for body in result.bodies]
                        await self._put(result.bodies)
                    return job, result
                except (BodyMissing, StoreError) as error:
                    if isinstance(error, StoreUnavailable) and (patience.is_batch or time.time() < patience.until):
                        raise
                    return job._replace(abandoned=abandoned), _refusal(error)

        return await patiently(attempt, math.inf)

    async def remove(self, removals: Removals) -> None:
        """Those that are due. It ends early, after a pause, if the store is away."""
        with suppress(StoreError):
            for key, each in list(removals.committed.items()):
                if each.not_before <= time.time():
                    await self._stored.remove(Owner(each.route, each.key_name), each.reference)
                    removals.note_done(key)
        if removals.committed:
            await asyncio.sleep(_REMOVAL_PAUSE_SECONDS)

    async def _resolved(self, translator: PartitionTranslator, record: FetchedRecord) -> FetchedRecord:
        if not is_reference(record.value):
            return record
        owner = translator.owner_of(record)
        if owner is None:
            return record
        return replace(record, value=await self._stored.get(owner, record.value or b""), reference=record.value)

    async def _put(self, bodies: Sequence[Body]) -> None:
        await asyncio.gather(*map(self._stored.put, bodies))


def _refusal(error: BodyMissing | StoreError) -> RecordError:
    if isinstance(error, BodyMissing):
        return RecordError("body-missing", str(error))
    code = "store-full" if isinstance(error, StoreFull) else "store-unavailable"
    return RecordError(code, f"its body is too large for a topic, and needs the store. {error}")
