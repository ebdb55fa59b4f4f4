"""Fetches a few partitions, one bounded slice at a time, and only when asked.

aiokafka's consumer reads ahead into a buffer. This does not, so a backlog stays in Kafka until there is time for it. At
most one long poll is under way at each leader, and `fetch` returns the first that is answered.

It also keeps the clock by which streams time out. The time on the wall would not do: behind a backlog, a stream's next
chunk may have been written long ago and not yet read. So `FetchCursor` tracks the moment up to which everything
written has been read. A fetch that reaches the partition's end proves this for the moment at which it was sent. A
reader that is always behind never reaches the end, so it notes where the end was at some moment, as a *milestone*, and
has its proof for that moment once it gets there.
"""

import asyncio
import logging
import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from aiokafka import errors
from aiokafka.protocol.fetch import FetchRequest

from milena.topics.kafka.internals.cluster import (
    EARLIEST,
    READ_COMMITTED,
    Cluster,
    Partition,
    by_topic,
    per_partition,
    raise_for_code,
)
from milena.topics.kafka.internals.record_batches import FetchedRecord, committed_records

FETCH_BYTES = 1 << 20  # for each partition; a broker still hands over a larger record when it comes first
_LONG_POLL_MS = 500
_SLOW_FETCH_SECONDS = 3.0
_FIRST_WARNING_SECONDS, _NEXT_WARNING_SECONDS = 10.0, 60.0  # about a transaction that stays open
_FETCH_CONNECTION = "fetch"  # a broker serves a connection in order, so a long poll must not share one

log = logging.getLogger(__name__)


class _Milestone(NamedTuple):
    moment: float
    end: int  # the partition's end offset at that moment


class FetchCursor:
    """How far a partition has been read, in offsets and in time."""

    def __init__(self, position: int) -> None:
        self.position = position
        self.behind = False  # more records could be read at once
        self.held_up = False  # the next record is in a transaction that is still open
        self._warning_due = math.inf
        self._in_contact_since = time.monotonic()
        self._read_up_to = -math.inf  # all that was written before this moment has been read
        self._milestone: _Milestone | None = None

    def silent_before(self, seconds: float) -> float:
        """Whatever was last heard before the returned `time.monotonic()` has been silent for `seconds`.

        Time counts only once everything written in it has been read, and only while producers could reach the
        broker. So neither a backlog nor an outage looks like silence.
        """
        cutoff = self._read_up_to - seconds
        return cutoff if cutoff > self._in_contact_since else -math.inf

    def lost_contact(self) -> None:
        self._in_contact_since = time.monotonic()

    def advance(self, position: int, stable_end: int, end: int, asked_at: float) -> None:
        """Take in the answer to a fetch. `stable_end` is where the first open transaction begins, or else `end`."""
        held_up_as_before = self.held_up and position == self.position
        if not held_up_as_before:
            self._warning_due = asked_at + _FIRST_WARNING_SECONDS
        self.position = position
        self.behind = position < stable_end
        self.held_up = stable_end <= position < end

        if position >= end:
            self._read_up_to = asked_at
            self._milestone = None
        elif self._milestone is None:
            self._milestone = _Milestone(asked_at, end)
        elif position >= self._milestone.end:
            self._read_up_to = self._milestone.moment
            self._milestone = _Milestone(asked_at, end)

    def take_warning(self, now: float) -> bool:
        """Whether it is time to say that one open transaction has long held this partition up."""
        if not self.held_up or now < self._warning_due:
            return False
        self._warning_due = now + _NEXT_WARNING_SECONDS
        return True


class _Poll(NamedTuple):
    answer: asyncio.Future[Any]
    partitions: list[Partition]
    asked_at: float


class Fetcher:
    def __init__(self, cluster: Cluster, positions: Mapping[Partition, int]) -> None:
        self.cursors = {partition: FetchCursor(position) for partition, position in positions.items()}
        self._cluster = cluster
        self._polls: dict[int, _Poll] = {}  # by broker
        self._turn = 0

    async def fetch(self) -> dict[Partition, list[FetchedRecord]]:
        """Wait for the next answer of any leader. A partition that had nothing new maps to an empty list."""
        return await self._cluster.with_retries(self._fetch_once)

    def close(self) -> None:
        for poll in self._polls.values():
            if not poll.answer.cancel():
                poll.answer.exception()  # or asyncio would log it as never retrieved

    async def _fetch_once(self) -> dict[Partition, list[FetchedRecord]]:
        try:
            self._poll_idle_partitions()
            await asyncio.wait([poll.answer for poll in self._polls.values()], return_when=asyncio.FIRST_COMPLETED)
            # The oldest answer first, so that one busy broker cannot starve another.
            node = next(node for node, poll in self._polls.items() if poll.answer.done())
            poll = self._polls.pop(node)
            return await self._read(poll.answer.result(), poll.asked_at)
        except errors.KafkaError:
            for cursor in self.cursors.values():
                cursor.lost_contact()
            raise

    def _poll_idle_partitions(self) -> None:
        polled = {partition for poll in self._polls.values() for partition in poll.partitions}
        self._turn += 1
        idle = [partition for partition in self.cursors if partition not in polled]
        for node, led in self._cluster.by_leader(idle).items():
            if node in self._polls:
                continue  # a partition has moved here, and joins this broker's next poll
            # Only the first partition with data may exceed FETCH_BYTES, so they take turns at being first.
            first = self._turn % len(led)
            rotated = led[first:] + led[:first]
            wanted = by_topic((partition, (self.cursors[partition].position, FETCH_BYTES)) for partition in rotated)
            request = FetchRequest(_LONG_POLL_MS, 1, FETCH_BYTES * len(led), READ_COMMITTED, wanted)
            answer = asyncio.ensure_future(self._cluster.send(node, request, group=_FETCH_CONNECTION))
            self._polls[node] = _Poll(answer, led, time.monotonic())

    async def _read(self, response: Any, asked_at: float) -> dict[Partition, list[FetchedRecord]]:
        raise_for_code(response.error_code)
        answers = per_partition(response.topics)
        # Every check comes before the first cursor moves: records read before a failure would be skipped.
        for partition, (code, *_) in answers:
            if code == errors.OffsetOutOfRangeError.errno:
                await self._skip_deleted_records(partition)
                return {}
            raise_for_code(code)
        # A broker that was slow to answer may have kept producers waiting too, which must not count as silence.
        slow = time.monotonic() - asked_at > _SLOW_FETCH_SECONDS
        fetched = {}
        for partition, (_, end, stable_end, _, aborted, *_, data) in answers:
            cursor = self.cursors[partition]
            fetched[partition], position = committed_records(data or b"", cursor.position, aborted or ())
            cursor.advance(position, stable_end, end, asked_at)
            if cursor.take_warning(asked_at):
                log.warning("an open transaction holds up the partition", extra=_location(partition, position))
            if slow:
                cursor.lost_contact()
        return fetched

    async def _skip_deleted_records(self, partition: Partition) -> None:
        cursor = self.cursors[partition]
        earliest = (await self._cluster.offsets([partition], EARLIEST))[partition]
        if earliest <= cursor.position:
            # Past the end, not before the start. Going back would translate the whole partition a second time.
            raise errors.OffsetOutOfRangeError
        facts = _location(partition, cursor.position) | {"resume": earliest}
        log.error("records were deleted before they were read", extra=facts)
        cursor.position = earliest


def _location(partition: Partition, offset: int) -> dict[str, object]:
    return {"topic": partition.topic, "partition": partition.partition, "offset": offset}
