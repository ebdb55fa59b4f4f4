"""Reads committed records from existing topics. It joins no consumer group and commits nothing."""

import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from dataclasses import dataclass
from typing import Literal, Self

from aiokafka import TopicPartition, errors

from milena.topics.config import Config
from milena.topics.contract import Header
from milena.topics.exceptions import SetupError, Unreachable
from milena.topics.kafka.clients import Consumer, new_consumer, running
from milena.topics.kafka.describe import require_existing

_POLL_MS = 200
_BATCH_RECORDS = 2000  # One fetch of small, compressed records may hold hundreds of thousands.
_PATIENT_POLL_MS = 3000
_USUAL_METADATA_MS = 30_000
_METADATA_MS = 1000  # how soon a reader that follows a topic learns of new partitions


@dataclass(slots=True)
class TopicRecord:
    """aiokafka's records have these members too, and are passed on as they are."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: tuple[Header, ...]


class TopicReader:
    """Its place in each partition is fixed once the asynchronous context manager has been entered."""

    def __init__(
        self,
        config: Config,
        topics: Iterable[str],
        *,
        partition: int | None = None,
        start: int | Literal["beginning", "end"] | Mapping[tuple[str, int], int] = "beginning",
        is_patient: bool = False,
    ) -> None:
        """A `start` that is a mapping gives the offsets of some partitions. The others start at their ends.

        A patient reader hears of records as soon as any other, but gives empty batches seldom, and so costs less.
        """
        self._poll_ms = min(_PATIENT_POLL_MS, config.kafka.request_timeout_ms // 2) if is_patient else _POLL_MS
        self.starts: dict[TopicPartition, int] = {}
        self._kafka = config.kafka
        self._topics = list(topics)
        self._partition = partition
        self._start = start
        self._resources = AsyncExitStack()

    async def __aenter__(self) -> Self:
        partitions = []
        for name, topic in (await require_existing(self._kafka, self._topics, "Read")).items():
            if self._partition is not None and self._partition >= topic.partitions:
                raise SetupError(f"{name} has partitions 0 to {topic.partitions - 1}, and no {self._partition}.")
            numbers = range(topic.partitions) if self._partition is None else [self._partition]
            partitions += [TopicPartition(name, number) for number in numbers]

        with _explained():
            # These ends include open transactions, so that a snapshot waits for what a worker is just committing.
            async with self._new_consumer("read_uncommitted") as probe:
                self._ends = await probe.end_offsets(partitions)
                self.starts = self._starts(await probe.beginning_offsets(partitions))
            self._consumer = await self._resources.enter_async_context(self._new_consumer("read_committed"))
        self._go_to(self.starts)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._resources.aclose()

    async def follow(self) -> AsyncIterator[list[TopicRecord]]:
        """Batches of records, for ever. A batch is empty when nothing has come for a moment."""
        next_look = 0.0
        while True:
            if self._partition is None and time.monotonic() > next_look:
                next_look = time.monotonic() + _POLL_MS / 1000
                await self._add_new_partitions()
            yield [record for records in (await self._poll()).values() for record in records]

    async def snapshot(self) -> AsyncIterator[list[TopicRecord]]:
        """Batches of the records that were there on entry."""
        timeout = (self._kafka.request_timeout_ms + self._kafka.transaction_timeout_ms) / 1000
        positions: dict[TopicPartition, int] = {}
        while True:
            previous, positions = positions, await self._unfinished()
            if not positions:
                return
            if positions != previous:
                deadline = time.monotonic() + timeout
            elif time.monotonic() > deadline:
                raise Unreachable(f"Nothing came for {timeout:g} s: a broker is down, or a transaction hangs.")
            batch = []
            for partition, records in (await self._poll()).items():
                batch += [record for record in records if record.offset < self._ends[partition]]
            yield batch

    async def skip_to_time(self, timestamp: int) -> None:
        """In each partition, go to the first record that is no older. Older ones may still follow it."""
        with _explained():
            found = await self._consumer.offsets_for_times(dict.fromkeys(self._ends, timestamp))
        for partition, end in self._ends.items():
            self._consumer.seek(partition, min(found[partition].offset, end) if found.get(partition) else end)

    def skip_to_offset(self, topic: str, partition: int, offset: int) -> None:
        place = TopicPartition(topic, partition)
        self._consumer.seek(place, min(offset, self._ends[place]))

    async def _add_new_partitions(self) -> None:
        """All that a new partition holds was written after this reader took its place, so it is read from the start."""
        consumer, known = self._consumer, self._consumer.assignment()
        existing = set()
        for topic in self._topics:
            existing |= {TopicPartition(topic, number) for number in consumer.partitions_for_topic(topic) or ()}
        if added := existing - known:
            with _explained():
                positions = await consumer.beginning_offsets(list(added))
            positions |= {partition: await consumer.position(partition) for partition in known}
            self._go_to(positions)

    def _go_to(self, positions: dict[TopicPartition, int]) -> None:
        self._consumer.assign(list(positions))  # This forgets every position.
        for partition, offset in positions.items():
            self._consumer.seek(partition, offset)

    async def _unfinished(self) -> dict[TopicPartition, int]:
        """The position in each partition that has not reached its end. The others are paused."""
        positions = {}
        for partition, end in self._ends.items():
            if (position := await self._consumer.position(partition)) < end:
                positions[partition] = position
            else:
                self._consumer.pause(partition)
        return positions

    async def _poll(self) -> dict[TopicPartition, list[TopicRecord]]:
        with _explained():
            batches: dict[TopicPartition, list[TopicRecord]] = await self._consumer.getmany(
                timeout_ms=self._poll_ms, max_records=_BATCH_RECORDS
            )
        return batches

    def _starts(self, beginnings: dict[TopicPartition, int]) -> dict[TopicPartition, int]:
        if isinstance(self._start, Mapping):
            given = self._start
            return {name: min(max(given.get(name, end), beginnings[name]), end) for name, end in self._ends.items()}
        if not isinstance(self._start, int):
            return beginnings if self._start == "beginning" else self._ends
        for partition, first in beginnings.items():
            end = self._ends[partition]
            if not first <= self._start <= end:
                held = f"offsets {first} to {end - 1}" if first < end else "nothing"
                raise SetupError(
                    f"Partition {partition.partition} of {partition.topic} holds {held}, not {self._start}."
                )
        return dict.fromkeys(beginnings, self._start)

    def _new_consumer(self, isolation: str) -> AbstractAsyncContextManager[Consumer]:
        consumer = new_consumer(
            self._kafka,
            isolation_level=isolation,
            auto_offset_reset="none",  # Records that expire while being read must not be skipped in silence.
            fetch_max_wait_ms=self._poll_ms,
            metadata_max_age_ms=_METADATA_MS if self._partition is None else _USUAL_METADATA_MS,
        )
        return running(consumer)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (TimeoutError, errors.KafkaTimeoutError, errors.KafkaConnectionError):
        raise Unreachable("Kafka stopped answering. `milena check` may tell why.") from None
    except errors.OffsetOutOfRangeError:
        raise SetupError("Kafka deleted records before they were read. Is the topic's retention too short?") from None
    except UnicodeDecodeError:  # Brokers take such a name, and aiokafka fails the whole batch for it.
        raise SetupError("A record has a header whose name is not UTF-8. A worker's dead letter says where.") from None
    except errors.KafkaError as error:
        raise SetupError(f"Kafka refused to hand over records: {type(error).__name__}.") from None
