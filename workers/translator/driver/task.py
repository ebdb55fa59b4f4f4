"""A task takes one input partition's records from the fetcher to the agent, and knows how far it has come.

The commit loop calls three methods in turn: `next_slice`, then `advance` once the agent has handled that slice, and
`save` before a commit. Batches are unpacked only as slices need them, so a compressed backlog stays compressed.

The agent may stop at a record that needs something slow: a helper process, or a look at the other partitions. The task
then *waits* for that in the background. Its own later records wait too, which keeps their order, and the other tasks go
on.
"""

import asyncio
import logging
import math
import time
from bisect import bisect_left
from collections.abc import Coroutine
from contextlib import aclosing
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from aiokafka import errors
from msgspec.structs import replace

from milena.topics.bodies import PAID_ANSWER_SECONDS
from milena.topics.kafka.records import FetchedRecord, Partition
from milena.topics.kafka.transactional import NO_EPOCH, Cluster, FetchCursor, Jump, Offsets, read_up_to
from milena.workers.monitoring.metrics import Metrics
from milena.workers.translator import changelog
from milena.workers.translator.changelog import Position
from milena.workers.translator.driver.changelog_topic import ChangelogWriter
from milena.workers.translator.driver.input_batch import InputSlice
from milena.workers.translator.driver.moved_streams import UnfinishedStreams
from milena.workers.translator.driver.outbox import Outbox
from milena.workers.translator.driver.resources import WorkerResources
from milena.workers.translator.driver.stored_bodies import HeavyOutcome, Patience
from milena.workers.translator.expiry import REMEMBER_SECONDS
from milena.workers.translator.partition import PartitionTranslator

SLOW_TO_UNPACK_BYTES = 2 << 20
_JUMP_MESSAGES = {
    "deleted": "records were deleted before they were read",
    "replaced": "an input topic was deleted and made again",
    "truncated": "records that were read have been lost by Kafka",
    "skipped": "the group's offset was moved past records that were not read",
}

log = logging.getLogger(__name__)


class LoopResources(NamedTuple):
    """What the tasks of one commit loop share."""

    worker: WorkerResources
    cluster: Cluster
    outbox: Outbox
    unfinished: dict[str, UnfinishedStreams]  # by input topic, while its keys are moving
    wake: asyncio.Event
    step_offsets: dict[Partition, dict[str, int]]  # how far each step has written the events of an input partition


class PartitionTask:
    def __init__(self, partition: Partition, position: Position, shared: LoopResources) -> None:
        worker = shared.worker
        self.partition = partition
        self.position = position  # of the next record to translate
        self.saved_position: Position | None = None  # as last given to a commit
        self.cursor = FetchCursor(position.offset, position.topic_id, position.leader_epoch)
        self.translator = PartitionTranslator(worker.config, worker.translators, worker.table, partition, shared.outbox)
        self.translator.checked_until = 0
        self.translator.heavy_offsets = worker.bodies.heavy_offsets(partition, position.offset)
        self.topic = worker.config.inputs[partition.topic]
        # Ordinary requests and logs give way to live traffic. Answers never do, since any may have a caller waiting.
        self.gives_way = self.topic.logged or (self.topic.side == "requests" and not self.topic.interactive)
        self.is_interactive = self.topic.interactive
        self.served_at = 0.0
        self.unpacked_bytes = 0  # of `_records`
        self._shared = shared
        self._changelog = ChangelogWriter(shared.outbox, worker.config.changelog_topic, partition)
        self._records: list[FetchedRecord] = []
        self._records_epoch = NO_EPOCH
        self._waiting: asyncio.Task[HeavyOutcome | None] | None = None
        self._removing: asyncio.Task[None] | None = None
        self._state_changed = False
        self._keys_moving_since = time.monotonic()

    @property
    def waiting(self) -> bool:
        return self._waiting is not None and not self._waiting.done()

    @property
    def has_work(self) -> bool:
        return self.cursor.paused and not self.waiting

    @property
    def held_bytes(self) -> int:
        return self.unpacked_bytes + sum(len(batch.data) for batch in self.cursor.batches)

    def close(self) -> None:
        if self._removing:
            self._removing.cancel()
        if self._waiting and not self._waiting.cancel() and not self._waiting.cancelled():
            self._waiting.exception()  # or asyncio would log it as never retrieved

    def tick(self, most_timeouts: int) -> InputSlice:
        """A slice with no records."""
        return InputSlice(self.partition, self.translator, self._silent_before, most_timeouts)

    async def next_slice(self, room: int, most_timeouts: int) -> InputSlice:
        """About `room` bytes of records, and at least one if there is any."""
        self.served_at = time.monotonic()
        piece = self.tick(most_timeouts)
        if self._waiting:
            waited, self._waiting = self._waiting, None
            if heavy := waited.result():
                piece.heavy, piece.size = heavy, len(heavy[0].record.value or b"")
                return piece
        if jump := self.cursor.jump:
            self._follow(jump)
            piece.missing_before = jump.resume
        if not self._records:
            await self._unpack(room)
        if self._records:
            # By their average size, since to measure each record would slow every chunk down.
            count = min(max(len(self._records) * room // self.unpacked_bytes, 1), len(self._records))
            piece.size = self.unpacked_bytes * count // len(self._records)
            piece.records, self._records = self._records[:count], self._records[count:]
            self.unpacked_bytes -= piece.size
        return piece

    def advance(self, piece: InputSlice, may_hold: bool) -> None:
        """Take note of what the agent did. Unless `may_hold`, a task that has to wait must let go of its records."""
        if piece.heavy:
            self._move_to(piece.heavy[0].record.offset + 1, self._records_epoch)
        elif piece.deferred:
            self._defer(piece, piece.deferred.record, piece.deferred.heavy, may_hold)
        elif piece.records:
            self._move_to(piece.records[-1].offset + 1, self._records_epoch)
        if not self._has_untranslated():
            # The cursor may be further on, past aborted records and the markers of other producers' transactions.
            self._move_to(self.cursor.position, self.cursor.leader_epoch)
            self.position.topic_id, self.cursor.paused = self.cursor.topic_id, False
        if self.position.keys_moving:
            # By now every producer knows of the new partitions, and the streams that they left have timed out.
            settled = self._silent_before(self._shared.worker.config.idle_timeout + REMEMBER_SECONDS)
            self.position.keys_moving = settled < self._keys_moving_since

    def save(self) -> Offsets:
        """Add the changed state and the position to the outbox. Gives the offset, if the transaction needs it."""
        self._save_streams()
        if self.translator.removals.committed and (self._removing is None or self._removing.done()):
            self._removing = asyncio.create_task(self._shared.worker.bodies.remove(self.translator.removals))
        if not self._state_changed and self.position == self.saved_position:
            return {}
        self._changelog.write([(changelog.POSITION_KEY, changelog.encode_head(self.position))])
        self._state_changed, self.saved_position = False, replace(self.position)
        return {self.partition: self.position.offset}

    def _save_streams(self) -> None:
        self._state_changed |= self._changelog.write(self.translator.changes(self._changelog.room))

    def _move_to(self, offset: int, leader_epoch: int) -> None:
        self.position.offset, self.position.leader_epoch = offset, leader_epoch

    def _has_untranslated(self) -> bool:
        return bool(self._records or self._waiting or self.cursor.batches or self.cursor.jump)

    def _silent_before(self, seconds: float) -> float:
        """What has been fetched counts as read only once it is translated."""
        return -math.inf if self._has_untranslated() else self.cursor.silent_before(seconds)

    def _follow(self, jump: Jump) -> None:
        report_jump(self.partition, jump, self._shared.worker.metrics)
        self._move_to(jump.resume, NO_EPOCH)
        self.position.topic_id, self.cursor.jump = self.cursor.topic_id, None
        self.translator.checked_until = 0

    async def _unpack(self, room: int) -> None:
        batches = self.cursor.batches
        # An epoch that is not quite the record's own would make the leader say that its log has parted from ours.
        in_one_epoch = batches and batches[0].leader_epoch == self.cursor.leader_epoch
        self._records_epoch = self.cursor.leader_epoch if in_one_epoch else NO_EPOCH
        self.unpacked_bytes = 0
        while batches and self.unpacked_bytes < room:
            batch = batches.popleft()
            if batch.compressed and len(batch.data) > SLOW_TO_UNPACK_BYTES:
                records = await asyncio.to_thread(batch.unpack, self.position.offset)
            else:
                records = batch.unpack(self.position.offset)
            self._records += records
            self.unpacked_bytes += _size_of(records) if batch.compressed else len(batch.data)
        if not self._records:
            self.unpacked_bytes = 0

    # Waiting.

    def _defer(self, piece: InputSlice, record: FetchedRecord, heavy: bool, may_hold: bool) -> None:
        self._move_to(record.offset, self._records_epoch)
        resume = record.offset + 1 if heavy else record.offset
        untouched = piece.records[bisect_left(piece.records, resume, key=attrgetter("offset")) :]
        self._records = untouched + self._records
        self.unpacked_bytes += _size_of(untouched)
        if not may_hold:
            self._records, self.unpacked_bytes = [], 0
            self.cursor.seek(resume, self._records_epoch)
        if heavy:
            self._save_streams()  # Saving can end a stream, which must not happen while a helper has a copy of it.
            patience = self._patience_with_store(record)
            self._wait_for(self._translate_elsewhere(record.offset, record if may_hold else None, patience))
        else:
            self._wait_for(self._look_for_moved_streams(max(self.cursor.position, record.offset + 1)))

    def _patience_with_store(self, record: FetchedRecord) -> Patience:
        """It counts from an answer's writing, so that the waits of several do not add up."""
        is_batch = self.translator.receive(record).envelope.call.is_batch
        if self.topic.side == "responses" and not self.topic.logged:
            return Patience(is_batch, until=min(record.timestamp / 1000, time.time()) + PAID_ANSWER_SECONDS)
        return Patience(is_batch)

    def _wait_for(self, work: Coroutine[Any, Any, HeavyOutcome | None]) -> None:
        self._waiting = asyncio.create_task(work)
        self._waiting.add_done_callback(lambda _: self._shared.wake.set())

    async def _translate_elsewhere(self, offset: int, record: FetchedRecord | None, patience: Patience) -> HeavyOutcome:
        async def read() -> FetchedRecord:
            return record or await self._fetch_again(offset)

        return await self._shared.worker.bodies.translate(self.translator, read, patience)

    async def _fetch_again(self, offset: int) -> FetchedRecord:
        cursor = FetchCursor(offset, self.position.topic_id)
        async with aclosing(read_up_to(self._shared.cluster, self.partition, cursor, offset + 1)) as batches:
            async for records in batches:
                if records and records[0].offset == offset and not cursor.jump:
                    return records[0]
        raise errors.OffsetOutOfRangeError  # It has just been deleted. Starting again will deal with that.

    async def _look_for_moved_streams(self, fetched_until: int) -> None:
        """Producers may hear of new partitions first, so only an answer from after the fetch is new enough."""
        shared, topic = self._shared, self.partition.topic
        partitions = await shared.cluster.current_partition_count(self.partition)
        if partitions > self.position.partitions:
            self.position.keys_moving, self._keys_moving_since = True, time.monotonic()
        self.position.partitions = partitions
        self.translator.began_elsewhere = None
        if self.position.keys_moving:
            empty = UnfinishedStreams(shared.worker.config, shared.cluster, topic)
            unfinished = shared.unfinished.setdefault(topic, empty)
            await unfinished.catch_up(partitions)
            self.translator.began_elsewhere = partial(unfinished.take, self.partition.partition)
        self.translator.checked_until = fetched_until


def report_jump(partition: Partition, jump: Jump, metrics: Metrics) -> None:
    facts: dict[str, object] = {**partition._asdict(), "offset": jump.offset, "resume": jump.resume}
    log.error(_JUMP_MESSAGES[jump.cause], extra=facts)
    metrics.input_jumped(jump.cause)


def _size_of(records: list[FetchedRecord]) -> int:
    return sum([record.size for record in records])
