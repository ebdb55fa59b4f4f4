"""Lists dead letters, and sends them back to the topics they came from, or discards them.

A replay leaves a receipt in the dead-letter topic, in the same transaction as the record that it sends back. So a
replay that is interrupted, or run twice, sends no record twice. Discarding leaves a receipt too, and sends nothing.

A stream's chunks become a letter each. If they have no numbers, a worker could take some of them for a whole answer.
Such a chunk is therefore replayed only as part of an unbroken run that starts with its stream's first.

A call has one record in the ledger, and most letters' calls have had it. So a replayed request or failover is a new
call, and a replayed answer says that it needs no record. A letter whose call has not ended goes back as it was.
"""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Final

from msgspec import Struct

from milena.ir import TranslationError
from milena.ir.native import replace
from milena.topics.attempts import RECORDED, Account
from milena.topics.config import Config
from milena.topics.contract import (
    ACCOUNT,
    CALL_ID,
    CONTEXT,
    KEEP_FIRST,
    KIND,
    TO,
    Header,
    call_id,
    last_header,
    read_context,
    read_envelope,
    write_context,
)
from milena.topics.exceptions import ContractError, SetupError, Unreachable
from milena.topics.kafka.describe import describe
from milena.topics.kafka.reader import TopicReader, TopicRecord
from milena.topics.kafka.sender import OutgoingRecord, TransactionalSender, Unsendable
from milena.topics.reports import DeadLetter, ReportError, original_headers

RECEIPT: Final = "__milena.replayed"  # The offset of the replayed dead letter, in the receipt's own partition.
_DISCARDED: Final = b" discarded"  # follows the offset in the receipt of a letter that was not sent back

# Only a stream's first record can have these causes, or else all of its records have them.
_CAUSES_AT_THE_START = ("no-target", "too-many-streams", "invalid-context", "ambiguous-format")
_CAUSES_THAT_END_NO_CALL = ("unknown-route", "invalid-context")


class StoredDeadLetter(Struct, frozen=True):
    """A record of the dead-letter topic. One that has no readable cause is given one with the code `unreadable`."""

    record: TopicRecord
    cause: DeadLetter
    replayed: bool
    discarded: bool = False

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
        receipts = await _read_receipts(config)
        async for records in letters.snapshot():
            yield [_stored(record, receipts) for record in records if not is_receipt(record)]


def _stored(record: TopicRecord, receipts: set[tuple[int, bytes | None]]) -> StoredDeadLetter:
    partition, offset = record.partition, b"%d" % record.offset
    replayed = (partition, offset) in receipts
    return StoredDeadLetter(record, _cause(record), replayed, (partition, offset + _DISCARDED) in receipts)


async def _read_receipts(config: Config) -> set[tuple[int, bytes | None]]:
    """The partition of each receipt, and what it says."""
    async with TopicReader(config, [config.dead_letters_topic]) as reader:
        receipts = (record async for records in reader.snapshot() for record in records if is_receipt(record))
        return {(receipt.partition, receipt.headers[0][1]) async for receipt in receipts}


async def replay(
    config: Config, wanted: Callable[[StoredDeadLetter], bool], overrides: Mapping[str, bytes]
) -> AsyncIterator[tuple[StoredDeadLetter, str | None]]:
    """Sends the wanted letters back with `overrides` as headers. Gives each with None, or with why it was not sent."""
    runs = _ChunkRuns(config)
    inputs = await _writable_inputs(config)
    async with _receipt_sender(config, *inputs) as sender:
        async for letters in read_letters(config):
            ready = []
            for letter in letters:
                if not wanted(letter):
                    runs.leave_out(letter)
                    continue
                try:
                    record = await _original(config, letter, overrides)
                    if record.topic not in inputs:
                        raise _CannotReplay(f"it came from {record.topic}, which is missing or closed to this user")
                    sender.check(record)
                    runs.add(letter, record)
                    ready.append((letter, record))
                except (_CannotReplay, Unsendable) as error:
                    runs.leave_out(letter)
                    yield letter, str(error)
            if ready:
                await sender.commit(each for letter, record in ready for each in (record, _receipt(letter.record)))
            for letter, _ in ready:
                yield letter, None


async def discard(config: Config, wanted: Callable[[StoredDeadLetter], bool]) -> int:
    """Marks the wanted letters as dealt with, and gives their number. Kafka keeps them until their retention ends."""
    count = 0
    async with _receipt_sender(config) as sender:
        async for letters in read_letters(config):
            if chosen := [letter for letter in letters if wanted(letter) and not letter.discarded]:
                await sender.commit(_receipt(letter.record, _DISCARDED) for letter in chosen)
                count += len(chosen)
    return count


async def _writable_inputs(config: Config) -> list[str]:
    """A deployment need not have its interactive inputs."""
    found = (await describe(config.kafka, config.optional_inputs)).topics
    writable = [name for name, topic in found.items() if "Write" in topic.allowed]
    inputs = [name for name, topic in config.inputs.items() if not topic.interactive or name in writable]
    return inputs + [config.step_topic(name, "replays") for name in config.steps]


def _receipt_sender(config: Config, *other_topics: str) -> TransactionalSender:
    """Starting it fences any other replay or discard, so the receipts that are read next are all there will be."""
    topics = [*other_topics, config.dead_letters_topic]
    return TransactionalSender(config, topics, f"{config.transactional_id_prefix}replay")


class _ChunkRuns:
    """For each stream, whether all of its letters so far are being replayed, from its first chunk on."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._unbroken: dict[tuple[str, int, bytes | None], bool] = {}

    def leave_out(self, letter: StoredDeadLetter) -> None:
        if not letter.replayed:
            self._unbroken[self._stream_of(letter)] = False

    def add(self, letter: StoredDeadLetter, record: OutgoingRecord) -> None:
        """Raises _CannotReplay for a chunk that could pass for the beginning of an answer, or hide a hole in one."""
        if record.topic not in self._config.inputs:
            return  # It is a step's event.
        topic, stream = self._config.inputs[record.topic], self._stream_of(letter)
        try:
            envelope = read_envelope(record.headers, topic.side, topic.defaults, topic.providers)
        except ContractError:
            return  # The worker will refuse it again.
        if envelope.kind != "chunk" or envelope.seq is not None:
            return
        if not (letter.cause.first or self._unbroken.get(stream, letter.cause.code in _CAUSES_AT_THE_START)):
            raise _CannotReplay("it is a chunk with no llm-seq, and the chunks before it are not being replayed")
        self._unbroken[stream] = True

    @staticmethod
    def _stream_of(letter: StoredDeadLetter) -> tuple[str, int, bytes | None]:
        return letter.cause.topic, letter.cause.partition, letter.record.key


def _cause(record: TopicRecord) -> DeadLetter:
    try:
        return DeadLetter.from_headers(record.headers)
    except ReportError as error:
        return DeadLetter(
            code="unreadable", message=str(error), topic=record.topic, partition=record.partition, offset=record.offset
        )


def _receipt(letter: TopicRecord, remark: bytes = b"") -> OutgoingRecord:
    return OutgoingRecord(letter.topic, None, b"", [(RECEIPT, b"%d%b" % (letter.offset, remark))], letter.partition)


async def _original(config: Config, letter: StoredDeadLetter, overrides: Mapping[str, bytes]) -> OutgoingRecord:
    cause = letter.cause
    if cause.code == "unreadable":
        raise _CannotReplay(cause.message)
    if cause.route in config.steps and cause.topic not in config.inputs:
        return await _event(config, letter, overrides)
    if cause.topic not in config.inputs:  # Headers come from outside, and must not choose where a record goes.
        if cause.topic in config.step_inputs:
            raise _CannotReplay(f"its step, {cause.route}, has been renamed or removed; give that its name back first")
        raise _CannotReplay(f"it came from {cause.topic}, which is not an input in this configuration")
    record = await _from_origin(config, cause) if cause.omitted else letter.record
    changes = {TO: cause.target.encode()} if cause.target else {}  # The other targets have had the record already.
    context = last_header(record.headers, CONTEXT)
    if context and config.inputs[cause.topic].side == "responses" and cause.code not in _CAUSES_THAT_END_NO_CALL:
        is_failover = last_header(record.headers, KIND) == b"failover"
        changes |= _as_new_call(context, cause) if is_failover else {ACCOUNT: RECORDED}
    changes.update(overrides)
    left_out = {*changes, KEEP_FIRST}  # A replayed answer is meant to follow the error that its caller got.
    if config.inputs[cause.topic].side == "requests":
        left_out.add(CALL_ID)  # It is a new call. The first has its record in the ledger, and may have been cancelled.
    headers: Sequence[Header] = [
        *(header for header in original_headers(record.headers) if header[0] not in left_out),
        *changes.items(),
    ]
    # The same partition, whatever partitioner chose it, because the stream's state is there.
    return OutgoingRecord(cause.topic, record.key, record.value or b"", headers, cause.partition)


def _as_new_call(encoded_context: bytes, cause: DeadLetter) -> dict[str, bytes]:
    """The headers that give a failover an id of its own, and leave its attempts to the record that has them."""
    try:
        context, ended = read_context(encoded_context.decode(errors="replace"))
    except TranslationError:
        return {}  # The worker will refuse it again.
    name = call_id(f"{cause.topic}/{cause.partition}/{cause.offset}", encoded_context)
    renewed = write_context(context, replace(ended, id=name, attempts=(), faults=0))
    return {CALL_ID: name.encode(), CONTEXT: renewed.encode(), ACCOUNT: Account(outcome="failed").encode()}


async def _event(config: Config, letter: StoredDeadLetter, overrides: Mapping[str, bytes]) -> OutgoingRecord:
    """It goes to its step alone, since the input's other readers have had it."""
    cause, name = letter.cause, letter.cause.route or ""
    replays = config.step_topic(name, "replays")
    if cause.omitted and cause.topic not in (config.steps[name].input, replays):
        raise _CannotReplay(f"the letter holds no value, and its step does not read {cause.topic}")
    record = await _from_origin(config, cause) if cause.omitted else letter.record
    headers = [header for header in original_headers(record.headers) if header[0] not in overrides]
    return OutgoingRecord(replays, record.key, record.value or b"", [*headers, *overrides.items()], partition=0)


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
