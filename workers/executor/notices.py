"""The two small topics that every executor reads whole: handovers and cancellations.

An executor that has lost a partition can no longer commit to it, but its calls there go on. So it reports their
progress on the handovers topic, under the partition and its own epoch. The partition's new owner waits for those
reports, and takes the calls over only if they stop coming.

A caller cancels a call by writing its key to the cancellations topic. The request may still be far back in a backlog,
so the keys are remembered.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, Self

from aiokafka import AIOKafkaConsumer, TopicPartition

from milena.topics.config import Config
from milena.topics.kafka.describe import require_existing
from milena.topics.kafka.internals.shutdown import stop_consumer
from milena.topics.kafka.reader import TopicRecord
from milena.topics.kafka.security import connection_options
from milena.topics.kafka.sender import OutgoingRecord
from milena.workers.executor.progress import PartitionProgress

_REMEMBERED_CANCELLATIONS = 200_000
_REMEMBERED_EPOCHS = 64  # of each partition
_LONGEST_KEY = 1024


class Handover(NamedTuple):
    progress: PartitionProgress
    heard_at: float


def handover_record(config: Config, partition: TopicPartition, progress: PartitionProgress) -> OutgoingRecord:
    key = f"{partition.topic}/{partition.partition}/{progress.epoch}"
    return OutgoingRecord(config.handovers_topic, key.encode(), progress.encode().encode(), [], partition=0)


class Notices:
    """Use it as an asynchronous context manager, and run `follow` in a task."""

    def __init__(self, config: Config) -> None:
        self.on_cancellation: list[Callable[[bytes], None]] = []
        self._config = config
        self._cancelled: dict[bytes, None] = {}
        self._handovers: defaultdict[TopicPartition, dict[int, Handover]] = defaultdict(dict)

    async def __aenter__(self) -> Self:
        config = self._config
        topics = await require_existing(config.kafka, [config.handovers_topic, config.cancellations_topic], "Read")
        self._partitions = [TopicPartition(name, n) for name, topic in topics.items() for n in range(topic.partitions)]
        self._consumer = AIOKafkaConsumer(
            **connection_options(config.kafka),
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            fetch_max_wait_ms=100,
        )
        try:
            await self._consumer.start()
        except BaseException:
            await stop_consumer(self._consumer)
            raise
        self._consumer.assign(self._partitions)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await stop_consumer(self._consumer)

    async def follow(self) -> None:
        while True:
            for records in (await self._consumer.getmany(timeout_ms=1000)).values():
                for record in records:
                    self._note(record)

    async def catch_up(self) -> None:
        """Returns once all that has been written so far is known."""
        for partition, end in (await self._consumer.end_offsets(self._partitions)).items():
            while await self._consumer.position(partition) < end:
                await asyncio.sleep(0.01)
        await asyncio.sleep(0.01)  # The position moves just before `follow` gets the records.

    def is_cancelled(self, key: bytes) -> bool:
        return key in self._cancelled

    def handover(self, partition: TopicPartition, epoch: int) -> Handover | None:
        return self._handovers[partition].get(epoch)

    def latest_progress(self, partition: TopicPartition) -> PartitionProgress | None:
        reports = self._handovers[partition]
        return reports[max(reports)].progress if reports else None

    def _note(self, record: TopicRecord) -> None:
        if not record.key or len(record.key) > _LONGEST_KEY:
            return
        if record.topic == self._config.cancellations_topic:
            self._cancelled[record.key] = None
            if len(self._cancelled) > _REMEMBERED_CANCELLATIONS:
                self._cancelled = dict.fromkeys(list(self._cancelled)[_REMEMBERED_CANCELLATIONS // 10 :])
            for listener in self.on_cancellation:
                listener(record.key)
        elif progress := PartitionProgress.decode((record.value or b"").decode(errors="replace")):
            topic, number, _ = record.key.decode().split("/")
            reports = self._handovers[TopicPartition(topic, int(number))]
            reports.pop(progress.epoch, None)  # An owner that still reports is never the one to be forgotten.
            reports[progress.epoch] = Handover(progress, time.monotonic())
            if len(reports) > _REMEMBERED_EPOCHS:
                del reports[next(iter(reports))]
