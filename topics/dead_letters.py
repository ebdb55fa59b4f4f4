"""Lists dead letters, and sends them back to the topics they came from.

A replay leaves a receipt in the dead-letter topic, in the same transaction as the record that it sends back. So a
replay that is interrupted, or run twice, sends no record twice.
"""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Final

from msgspec import Struct

from milena.topics.config import Config
from milena.topics.contract import TO, Header, last_header
from milena.topics.exceptions import SetupError, Unreachable
from milena.topics.kafka.reader import TopicReader, TopicRecord
from milena.topics.kafka.sender import OutgoingRecord, Sender, Unsendable
from milena.topics.reports import DeadLetter, ReportError, original_headers

RECEIPT: Final = "__milena.replayed"  # The offset of the replayed dead letter, in the receipt's own partition.


class StoredDeadLetter(Struct, frozen=True):
    """A record of the dead-letter topic. One that has no readable cause is given one with the code `unreadable`."""

    record: TopicRecord
    cause: DeadLetter
    replayed: bool

    @property
    def id(self) -> str:
        return f"{self.record.partition}:{self.record.offset}"


class _CannotReplay(Exception):
    pass


def is_receipt(record: TopicRecord) -> bool:
    """A receipt has that one header. A dead letter has more, whatever its original carried."""
    return len(record.headers) == 1 and record.headers[0][0] == RECEIPT


async def read_letters(config: Config) -> AsyncIterator[list[StoredDeadLetter]]:
    """The dead letters that exist now, in batches. The topic is read twice, because a receipt follows its letter."""
    async with TopicReader(config, [config.dead_letters_topic]) as letters:
        replayed = await _read_receipts(config)
        async for records in letters.snapshot():
            yield [
                StoredDeadLetter(record, _cause(record), (record.partition, b"%d" % record.offset) in replayed)
                for record in records
                if not is_receipt(record)
            ]


async def _read_receipts(config: Config) -> set[tuple[int, bytes | None]]:
    """The partition and offset of each letter that has been replayed."""
    replayed: set[tuple[int, bytes | None]] = set()
    async with TopicReader(config, [config.dead_letters_topic]) as reader:
        async for records in reader.snapshot():
            for receipt in filter(is_receipt, records):
                replayed.add((receipt.partition, last_header(receipt.headers, RECEIPT)))
    return replayed


async def replay(
    config: Config, wanted: Callable[[StoredDeadLetter], bool], overrides: Mapping[str, bytes]
) -> AsyncIterator[tuple[StoredDeadLetter, str | None]]:
    """Sends the wanted letters back with `overrides` as headers. Gives each with None, or with why it was not sent."""
    topics = [*config.inputs, config.dead_letters_topic]
    # Starting the sender fences any other replay, so the receipts that are read next are all there will be.
    async with Sender(config, topics, transactional_id=f"{config.transactional_id_prefix}replay") as sender:
        async for letters in read_letters(config):
            ready = []
            for letter in filter(wanted, letters):
                try:
                    record = await _original(config, letter, overrides)
                    sender.check(record)
                    ready.append((letter, record))
                except (_CannotReplay, Unsendable) as error:
                    yield letter, str(error)
            if ready:
                async with sender.transaction():
                    for letter, record in ready:
                        await sender.send(record)
                        await sender.send(_receipt(letter.record))
            for letter, _ in ready:
                yield letter, None


def _cause(record: TopicRecord) -> DeadLetter:
    try:
        return DeadLetter.from_headers(record.headers)
    except ReportError as error:
        return DeadLetter(
            code="unreadable", message=str(error), topic=record.topic, partition=record.partition, offset=record.offset
        )


def _receipt(letter: TopicRecord) -> OutgoingRecord:
    return OutgoingRecord(letter.topic, None, b"", [(RECEIPT, b"%d" % letter.offset)], letter.partition)


async def _original(config: Config, letter: StoredDeadLetter, overrides: Mapping[str, bytes]) -> OutgoingRecord:
    cause = letter.cause
    if cause.code == "unreadable":
        raise _CannotReplay(cause.message)
    if cause.topic not in config.inputs:  # Headers come from outside, and must not choose where a record goes.
        raise _CannotReplay(f"it came from {cause.topic}, which is not an input in this configuration")
    record = await _from_origin(config, cause) if cause.omitted else letter.record
    changes = {TO: cause.target.encode()} if cause.target else {}  # The other targets have had the record already.
    changes.update(overrides)
    headers: Sequence[Header] = [
        *(header for header in original_headers(record.headers) if header[0] not in changes),
        *changes.items(),
    ]
    # The same partition, whatever partitioner chose it, because the stream's state is there.
    return OutgoingRecord(cause.topic, record.key, record.value or b"", headers, cause.partition)


async def _from_origin(config: Config, cause: DeadLetter) -> TopicRecord:
    try:
        async with TopicReader(config, [cause.topic], partition=cause.partition, start=cause.offset) as origin:
            async for records in origin.snapshot():
                if records and records[0].offset == cause.offset:
                    return records[0]
                if records:
                    break
    except Unreachable:
        raise
    except SetupError as error:
        raise _CannotReplay(f"the letter holds no value, and its origin cannot be read. {error}") from None
    raise _CannotReplay("the letter holds no value, and the record is gone from its origin")
