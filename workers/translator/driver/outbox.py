"""What a task will write in its next transaction."""

import time
from collections.abc import Collection
from typing import Any, NamedTuple

from aiokafka import errors
from aiokafka.partitioner import murmur2
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from milena.topics.kafka.internals.cluster import Cluster, Partition
from milena.topics.kafka.internals.record_batches import Headers, RecordBatch
from milena.workers.monitoring.transaction_stats import TransactionStats

CODECS = {"none": 0, "gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}

_BATCH_BYTES = 1 << 20
_FRAMING_BYTES = 128  # a batch's header and one record's lengths
_REFUSAL_SECONDS = 60.0


class Destinations:
    """The topics that the worker writes to: their partitions, and how large a record each takes."""

    def __init__(self, topics: Collection[str], max_batch_bytes: int) -> None:
        self.topics = topics
        self._max_batch_bytes = max_batch_bytes
        self._partitions: dict[str, int] = {}
        self._limits: dict[str, int] = {}
        self._refusals: dict[str, tuple[int, float]] = {}

    async def refresh(self, cluster: Cluster) -> None:
        settings = await cluster.topic_settings(self.topics, "max.message.bytes")
        for topic in self.topics:
            stated = int(settings.get(topic, {}).get("max.message.bytes", self._max_batch_bytes))
            limit = min(stated, self._max_batch_bytes)
            refused, until = self._refusals.get(topic, (0, 0.0))
            if until > time.monotonic() and refused <= limit:
                limit = refused * 3 // 4
            # A broker that has just started may not know a topic yet. Only a refused write proves that one is gone.
            partitions = cluster.partition_count(topic) or self._partitions.get(topic)
            if not partitions:
                raise errors.UnknownTopicOrPartitionError
            self.set(topic, partitions, limit)

    def set(self, topic: str, partitions: int, limit: int) -> None:
        self._partitions[topic], self._limits[topic] = partitions, limit

    def note_refusal(self, topic: str, size: int) -> None:
        """From the next refresh, believe a refusal over the topic's settings, which may be hidden from the worker."""
        self._refusals[topic] = (size, time.monotonic() + _REFUSAL_SECONDS)

    def batch_bytes(self, topic: str) -> int:
        limit = self._limits[topic]
        return limit - limit // 256  # compression makes random data slightly longer

    def room(self, topic: str) -> int:
        """The largest `record_size` that the topic takes: 0 if it is missing or closed to the worker."""
        return max(self.batch_bytes(topic) - _FRAMING_BYTES, 0)

    def partition(self, topic: str, key: bytes | None, fallback: int) -> int:
        """Where Java's default partitioner would put the key."""
        spread: int = fallback if key is None else murmur2(key) & 0x7FFFFFFF
        return spread % self._partitions[topic]


class BatchAppender:
    """Appends records for one partition straight into Kafka's batch format."""

    __slots__ = ("_builder", "_codec", "_count", "_full", "_outbox", "partition")

    def __init__(self, outbox: "Outbox", partition: Partition, codec: int) -> None:
        self.partition = partition
        self._codec = codec
        self._outbox = outbox
        self._full: list[RecordBatch] = []
        self._builder: Any = None
        self._count = 0

    def add(self, key: bytes | None, value: bytes | None, headers: Headers) -> None:
        """The caller has made sure that the topic has room for the record."""
        if self._count and self._builder.append(self._count, None, key, value, headers) is not None:
            self._count += 1
            return
        if self._count:
            self._full.append(RecordBatch(self._builder, self._count))
        else:
            self._outbox.filled.append(self)
        size = min(_BATCH_BYTES, self._outbox.destinations.batch_bytes(self.partition.topic))
        self._builder = DefaultRecordBatchBuilder(2, self._codec, True, -1, -1, 0, size)
        self._builder.append(0, None, key, value, headers)
        self._count = 1

    def take(self) -> list[RecordBatch]:
        batches = [*self._full, RecordBatch(self._builder, self._count)]
        self._full, self._builder, self._count = [], None, 0
        return batches


class PendingTransaction(NamedTuple):
    """One transaction's records, with the counts and log lines that become true when it commits."""

    batches: dict[Partition, list[RecordBatch]]
    stats: TransactionStats
    warnings: list[tuple[str, dict[str, object]]]


class Outbox:
    def __init__(self, destinations: Destinations, compression: str = "none") -> None:
        self.destinations = destinations
        self._compression = compression
        self.filled: list[BatchAppender] = []
        self.stats = TransactionStats()
        self.warnings: list[tuple[str, dict[str, object]]] = []
        self._appenders: dict[tuple[str, int], BatchAppender] = {}

    def appender(self, topic: str, partition: int, compression: str | None = None) -> BatchAppender:
        """An appender stays valid from one transaction to the next, and keeps the compression that it was made with."""
        if (topic, partition) not in self._appenders:
            codec = CODECS[compression or self._compression]
            self._appenders[topic, partition] = BatchAppender(self, Partition(topic, partition), codec)
        return self._appenders[topic, partition]

    def take(self) -> PendingTransaction:
        transaction = PendingTransaction(
            {appender.partition: appender.take() for appender in self.filled}, self.stats, self.warnings
        )
        self.filled, self.stats, self.warnings = [], TransactionStats(), []
        return transaction
