"""Fetches a few partitions, one bounded slice at a time, and only when asked."""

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
    check,
    per_partition,
)
from milena.topics.kafka.internals.record_batches import FetchedRecord, committed_records

FETCH_BYTES = 1 << 20  # for each partition; a broker still hands over a larger record when it comes first
_LONG_POLL_MS = 500
_SLOW_FETCH_SECONDS = 3.0
_FIRST_WARNING_SECONDS, _NEXT_WARNING_SECONDS = 10.0, 60.0  # about a transaction that stays open
_FETCH_CONNECTION = "fetch"  # a broker serves a connection in order, so a long poll must not share one

log = logging.getLogger(__name__)


class FetchPosition:
    """How far a partition has been read, in offsets and in time."""

    def __init__(self, position: int) -> None:
        self.position = position
        self.behind = False
        self.held_up = False  # the next record is in a transaction that is still open
        self._warning_due = math.inf
        self._in_contact_since = time.monotonic()
        self._read_up_to = -math.inf
        self._milestone: tuple[float, int] | None = None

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
        if position != self.position or not self.held_up:
            self._warning_due = asked_at + _FIRST_WARNING_SECONDS
        self.position, self.behind, self.held_up = position, position < stable_end, stable_end <= position < end
        if position >= end:
            self._read_up_to, self._milestone = asked_at, None
        elif self._milestone is None:
            self._milestone = (asked_at, end)
        elif position >= self._milestone[1]:
            self._read_up_to, self._milestone = self._milestone[0], (asked_at, end)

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
        self.cursors = {partition: FetchPosition(position) for partition, position in positions.items()}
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
            poll = self._polls.pop(next(node for node, poll in self._polls.items() if poll.answer.done()))
            return await self._read(poll.answer.result(), poll.asked_at)
        except errors.KafkaError:
            for cursor in self.cursors.values():
                cursor.lost_contact()
            raise

    def _poll_idle_partitions(self) -> None:
        polled = {partition for poll in self._polls.values() for partition in poll.partitions}
        self._turn += 1
        for node, led in self._cluster.by_leader(p for p in self.cursors if p not in polled).items():
            if node in self._polls:
                continue  # a partition has moved here, and joins this broker's next poll
            # Only the first partition with data may exceed FETCH_BYTES, so they take turns at being first.
            first = self._turn % len(led)
            wanted = by_topic((p, (self.cursors[p].position, FETCH_BYTES)) for p in led[first:] + led[:first])
            request = FetchRequest(_LONG_POLL_MS, 1, FETCH_BYTES * len(led), READ_COMMITTED, wanted)
            answer = asyncio.ensure_future(self._cluster.send(node, request, group=_FETCH_CONNECTION))
            self._polls[node] = _Poll(answer, led, time.monotonic())

    async def _read(self, response: Any, asked_at: float) -> dict[Partition, list[FetchedRecord]]:
        check(response.error_code)
        answers = per_partition(response.topics)
        # Every check comes before the first cursor moves: records read before a failure would be skipped.
        for partition, (code, *_) in answers:
            if code == errors.OffsetOutOfRangeError.errno:
                await self._skip_deleted_records(partition)
                return {}
            check(code)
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
