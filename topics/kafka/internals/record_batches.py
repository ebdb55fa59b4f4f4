"""Kafka's record batch format, in both directions.

A fetch returns batches as the log holds them, those of aborted transactions included. The broker adds a list of the
aborted transactions, each as a producer and its first offset, and leaves the filtering to the client. From that offset
on, the producer's transactional batches are to be skipped, until its next control batch marks the transaction's end.
`committed_batches` does this from the batches' headers alone. Each is unpacked only when its turn comes.

For writing, `BatchAppender` builds batches as records come, so that no list of records is held in between.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from aiokafka import errors
from aiokafka.partitioner import murmur2
from aiokafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder, _DefaultRecordBatchPy
from aiokafka.record.util import decode_varint

from milena.topics.kafka.internals.cluster import Partition

Headers = list[tuple[str, bytes | None]]

_CODECS = {"none": 0, "gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}
_LARGEST_BATCH_BYTES = 1 << 20  # unless one record alone is larger
_BATCH_START = struct.Struct(">qi")  # the base offset, and the length of what follows
_LEADER_EPOCH = slice(12, 16)


class FetchedRecord(NamedTuple):
    """A fetched record. aiokafka's compiled records have the same attributes, and are passed on unwrapped."""

    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers


class GarbledRecord(FetchedRecord):
    """A record with a header name that is not UTF-8. Brokers accept these; the name is given with replacements."""


class FetchedBatch(NamedTuple):
    """A batch as the log holds it. If it is compressed, its records may take a thousand times its size."""

    data: bytes
    leader_epoch: int
    compressed: bool

    def unpack(self, position: int) -> list[FetchedRecord]:
        """Its records from `position` on. A broker sends whole batches, even from before the offset asked for."""
        batch = DefaultRecordBatch(self.data)
        try:
            records = list(batch)
        except UnicodeDecodeError:
            records = list(_decode_leniently(self.data))
        if batch.base_offset < position:
            return [record for record in records if record.offset >= position]
        return records


def committed_batches(
    data: bytes, position: int, leader_epoch: int, aborted: Iterable[tuple[int, int]]
) -> tuple[list[FetchedBatch], int, int]:
    """The batches to read, and the position and leader epoch after them. `aborted` pairs producers with offsets."""
    batches = []
    upcoming = sorted(aborted, key=lambda transaction: -transaction[1])  # the next one to begin is last
    aborting: set[int] = set()  # the producers that are now inside an aborted transaction
    for raw in _whole_batches(data):
        batch = DefaultRecordBatch(raw)
        if not batch.validate_crc():
            raise errors.CorruptRecordException
        leader_epoch = int.from_bytes(raw[_LEADER_EPOCH], signed=True)
        while upcoming and upcoming[-1][1] < batch.next_offset:
            aborting.add(upcoming.pop()[0])
        if batch.is_control_batch:
            # Any marker ends its producer's transaction. Compaction can leave one with no record inside to read.
            aborting.discard(batch.producer_id)
        elif not (batch.is_transactional and batch.producer_id in aborting):
            batches.append(FetchedBatch(raw, leader_epoch, bool(batch.compression_type)))
        position = max(position, batch.next_offset)
    return batches, position, leader_epoch


def _whole_batches(data: bytes) -> Iterator[bytes]:
    """A fetch may end in the middle of a batch, which the next fetch then brings whole."""
    start = 0
    while start + _BATCH_START.size <= len(data):
        end = start + _BATCH_START.size + _BATCH_START.unpack_from(data, start)[1]
        if end > len(data):
            return
        yield data[start:end]
        start = end


def _decode_leniently(raw: bytes) -> Iterator[FetchedRecord]:
    """aiokafka fails a whole batch for one header name that is not UTF-8. This marks only that record."""
    batch = _DefaultRecordBatchPy(raw)
    batch._maybe_uncompress()
    buffer, position = batch._buffer, batch._pos

    def number() -> int:
        nonlocal position
        value: int
        value, position = decode_varint(buffer, position)
        return value

    def blob() -> bytes | None:
        nonlocal position
        if (length := number()) < 0:
            return None
        position += length
        return bytes(buffer[position - length : position])

    for _ in range(batch._num_records):
        _length, _attributes, delay, index = number(), number(), number(), number()
        key, value = blob(), blob()
        pairs = [(blob() or b"", blob()) for _ in range(number())]
        headers = [(name.decode(errors="replace"), content) for name, content in pairs]
        intact = all(name.encode() == pair[0] for (name, _), pair in zip(headers, pairs, strict=True))
        kind = FetchedRecord if intact else GarbledRecord
        yield kind(batch.base_offset + index, batch.first_timestamp + delay, key, value, headers)


def record_size(key: bytes | None, value: bytes | None, headers: Headers) -> int:
    """An upper bound on the bytes that a record takes in a batch."""
    size: int = DefaultRecordBatchBuilder.size_of(key, value, headers)
    return size


class RecordBatch(NamedTuple):
    """A record batch that lacks only its producer's id and sequence number."""

    builder: Any
    records: int
    compression: str


class BatchAppender:
    """Appends records for one partition straight into Kafka's batch format, starting a new batch when one is full.

    `batch_bytes` gives a topic's present limit. `on_first_record` is called when an empty appender gets a record.
    """

    __slots__ = ("_batch_bytes", "_builder", "_compression", "_count", "_full", "_on_first_record", "partition")

    def __init__(
        self,
        partition: Partition,
        compression: str,
        batch_bytes: Callable[[str], int],
        on_first_record: Callable[["BatchAppender"], None],
    ) -> None:
        self.partition = partition
        self._compression = compression
        self._batch_bytes = batch_bytes
        self._on_first_record = on_first_record
        self._full: list[RecordBatch] = []
        self._builder: Any = None
        self._count = 0  # records in `_builder`

    def add(self, key: bytes | None, value: bytes | None, headers: Headers) -> None:
        """The caller has made sure that the topic has room for the record."""
        # The builder's `append` returns None if the batch is full.
        if self._count and self._builder.append(self._count, None, key, value, headers) is not None:
            self._count += 1
            return
        if self._count:
            self._full.append(RecordBatch(self._builder, self._count, self._compression))
        else:
            self._on_first_record(self)
        self._builder = DefaultRecordBatchBuilder(
            magic=2,
            compression_type=_CODECS[self._compression],
            is_transactional=True,
            producer_id=-1,  # The transaction sets this, the epoch and the sequence number when it sends the batch.
            producer_epoch=-1,
            base_sequence=0,
            batch_size=min(_LARGEST_BATCH_BYTES, self._batch_bytes(self.partition.topic)),
        )
        self._builder.append(0, None, key, value, headers)
        self._count = 1

    def take(self) -> list[RecordBatch]:
        batches = [*self._full, RecordBatch(self._builder, self._count, self._compression)]
        self._full, self._builder, self._count = [], None, 0
        return batches


@lru_cache(maxsize=1024)
def hash_key(key: bytes) -> int:
    """The hash by which Java's default partitioner places a key. It is slow, and a stream's chunks share one key."""
    hashed: int = murmur2(key)
    return hashed & 0x7FFFFFFF
