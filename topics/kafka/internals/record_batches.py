"""Decodes fetched bytes into the records that a `read_committed` consumer may see."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from aiokafka import errors
from aiokafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder, _DefaultRecordBatchPy
from aiokafka.record.util import decode_varint

Headers = list[tuple[str, bytes | None]]

_BATCH_START = struct.Struct(">qi")  # the base offset, and the length of what follows


class FetchedRecord(NamedTuple):
    """A fetched record. aiokafka's compiled records have the same attributes, and are passed on unwrapped."""

    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers


class GarbledRecord(FetchedRecord):
    """A record with a header name that is not UTF-8. Brokers accept these; the name is given with replacements."""


def committed_records(
    data: bytes, position: int, aborted: Iterable[tuple[int, int]]
) -> tuple[list[FetchedRecord], int]:
    """The records from `position` on, and the next position. `aborted` pairs producers with first offsets."""
    records: list[FetchedRecord] = []
    upcoming = sorted(aborted, key=lambda transaction: -transaction[1])
    aborting: set[int] = set()
    for raw in _whole_batches(data):
        batch = DefaultRecordBatch(raw)
        if not batch.validate_crc():
            raise errors.CorruptRecordException
        while upcoming and upcoming[-1][1] < batch.next_offset:
            aborting.add(upcoming.pop()[0])
        if batch.is_control_batch:
            # Any marker ends its producer's transaction. Compaction can leave one with no record inside to read.
            aborting.discard(batch.producer_id)
        elif not (batch.is_transactional and batch.producer_id in aborting):
            try:
                decoded = list(batch)
            except UnicodeDecodeError:
                decoded = list(_decode_leniently(raw))
            records += decoded if batch.base_offset >= position else [r for r in decoded if r.offset >= position]
        position = max(position, batch.next_offset)
    return records, position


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
        yield (FetchedRecord if intact else GarbledRecord)(
            batch.base_offset + index, batch.first_timestamp + delay, key, value, headers
        )


def record_size(key: bytes | None, value: bytes | None, headers: Headers) -> int:
    """An upper bound, to compare with `Destinations.room`."""
    size: int = DefaultRecordBatchBuilder.size_of(key, value, headers)
    return size


class RecordBatch(NamedTuple):
    """A record batch that lacks only its producer's id and sequence number."""

    builder: Any
    records: int
