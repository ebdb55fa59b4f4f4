"""Translates the records of one input partition, in order. Start here to follow a record through the worker.

A record takes three steps, which are the three methods at the top of `PartitionTranslator`:

1. `handle` reads its headers.
2. `_translate` looks up its key in the table, and asks the state machine what to do.
3. `_act` does it. Output goes to the publisher, and changes of state to the table.

Most records are chunks that simply continue a stream, and they skip all three. A stream knows which headers its next
chunk should have: those of the last one, with llm-seq one higher. A record with exactly those headers could only be
judged CONTINUE_STREAM, so `handle` feeds it to the stream at once.

No record may stop a partition. Whatever goes wrong with one, a fault in Milena included, makes it a dead letter.

Nothing here reaches Kafka by itself. After a batch, the driver calls `changes` and commits them with the output.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, assert_never

from milena.ir import ErrorClass
from milena.topics.config import Config
from milena.topics.contract import ContractError, require_key
from milena.topics.kafka.internals.cluster import Partition
from milena.topics.kafka.internals.record_batches import FetchedRecord
from milena.workers.monitoring.series import OTHER
from milena.workers.monitoring.transaction_stats import RecordStats
from milena.workers.translator.changelog import Change, Finished, Opening
from milena.workers.translator.driver.outbox import Outbox
from milena.workers.translator.open_stream import OpenStream
from milena.workers.translator.publisher import Publisher
from milena.workers.translator.record_errors import RecordError
from milena.workers.translator.routing import InputRecord, receive, resolve_routing
from milena.workers.translator.state_machine import Action, checksum, decide, is_late
from milena.workers.translator.table import StreamTable
from milena.workers.translator.translator_cache import Translators
from milena.workers.translator.whole_records import translate_answer, translate_request

REMEMBER_SECONDS = 600  # past the idle timeout, for a finished stream

_TIMEOUTS_AT_ONCE = 2000  # the rest wait for the next batch or tick, so that the event loop is not held up
_ADMISSION_SHARE = 0.9  # of limits.state_bytes; the rest is for open streams to grow into


class Load(NamedTuple):
    """Open streams, and the bytes of their saved state."""

    streams: int = 0
    state_bytes: int = 0

    @classmethod
    def of(cls, partitions: Iterable["PartitionTranslator"]) -> "Load":
        loads = [partition.load for partition in partitions]
        return cls(sum(load.streams for load in loads), sum(load.state_bytes for load in loads))


class PartitionTranslator:
    """The value that the Faust table holds for one input partition. `stored` is its part of the changelog."""

    def __init__(
        self, config: Config, translators: Translators, origin: Partition, stored: Mapping[bytes, bytes], outbox: Outbox
    ) -> None:
        self._limits = config.limits
        self._idle_timeout = config.idle_timeout
        self._topic = config.inputs[origin.topic]
        self._publisher = Publisher(config, translators, origin, outbox)
        self._table = StreamTable(config.limits)
        self._table.restore(self._publisher, stored)
        self._elsewhere = Load()  # in the worker's other partitions, since the limits are for the whole worker

    def handle(self, records: Iterable[FetchedRecord], worker: Load) -> None:
        """`worker` is the whole worker's load, this partition's included."""
        own = self.load
        self._elsewhere = Load(worker.streams - own.streams, worker.state_bytes - own.state_bytes)
        find_stream, unsaved = self._table.open.get, self._table.unsaved
        surely_fits = self._limits.record_bytes // 2  # a larger chunk is measured exactly, with its key and headers
        for record in records:
            stream, chunk = find_stream(record.key), record.value
            try:
                if stream is not None and record.headers == stream.expected and chunk and len(chunk) < surely_fits:
                    stream.feed(record, chunk)
                    # This is `StreamTable.update`, written out to save a call for each chunk.
                    if stream.targets:
                        unsaved[stream.key] = stream
                    else:
                        self._table.finish(stream)
                else:
                    self._translate(receive(record, self._topic, self._limits.record_bytes))
            except Exception as error:
                self._give_up(record, RecordError.of(error))

    def _translate(self, received: InputRecord) -> None:
        state = self._table.state_of(received.key)
        if received.key and isinstance(state, Finished) and is_late(state, received):
            self._table.keep_longer(received.key, state)  # where one late record came, more may follow
        self._act(decide(state, received), received)

    def _act(self, action: Action, received: InputRecord) -> None:
        match action:
            case Action.TRANSLATE_REQUEST:
                translate_request(self._publisher, received, resolve_routing(received, self._topic))
            case Action.TRANSLATE_ANSWER:
                self._translate_answer(received)
            case Action.OPEN_STREAM:
                self._open_stream(received, gap=None)
            case Action.OPEN_AT_GAP:
                self._open_stream(received, gap=_gap(received, next_seq=0))
            case Action.CONTINUE_STREAM | Action.FAIL_UNREADABLE:
                self._advance(self._table.open[received.key], received, received.problem)
            case Action.FAIL_AT_GAP:
                stream = self._table.open[received.key]
                self._advance(stream, received, _gap(received, stream.next_seq))
            case Action.RESTART:
                stream = self._table.open[received.key]
                stream.fail("The provider's call was retried.", ErrorClass.SERVER, "cut", received.record.offset)
                self._table.finish(stream)
                self._act(decide(None, received), received)
            case Action.DROP_REPEAT:
                self._count(received, received.envelope.format).duplicate += 1
            case Action.DROP_TERMINATOR:
                finished = self._table.state_of(received.key)
                assert finished is not None
                self._count(received, finished.source).clean += 1
            case Action.REJECT_UNREADABLE:
                assert received.problem is not None
                self._reject(received, received.problem)
            case Action.REJECT_NO_KEY:
                self._reject_unkeyed(received)
            case Action.REJECT_KEY_IN_USE:
                self._reject(received, RecordError("key-in-use", "a stream in another format is open under this key"))
            case Action.REJECT_SUPERSEDED:
                self._reject(received, RecordError("chunk-after-end", "a later attempt has replaced this record's"))
            case Action.REJECT_AFTER_END:
                self._reject(received, RecordError("chunk-after-end", "the stream under this key has already ended"))
            case _:
                assert_never(action)

    def _translate_answer(self, received: InputRecord) -> None:
        routing = resolve_routing(received, self._topic)
        translate_answer(self._publisher, received, routing)
        if not received.key:
            return
        # Remembered so that an `end` after it is not taken for an empty stream, nor a repeat for a second one.
        is_response = received.envelope.kind == "response" and not routing.problem
        became_a_stream = is_response and any(map(routing.wants_stream, routing.targets))
        finished = Finished(routing.source, received.attempt, int(became_a_stream), checksum(received), whole=True)
        self._table.remember(received.key, finished)

    def _open_stream(self, received: InputRecord, gap: RecordError | None) -> None:
        """A stream that cannot be translated is opened all the same, so that each target gets an error and an end."""
        assert received.key is not None
        envelope = received.envelope
        routing = resolve_routing(received, self._topic)
        if not routing.targets:
            self._reject(received, routing.problem or RecordError("no-target", "the record has no target"))
            return
        opening = Opening(
            offset=received.record.offset,
            source=routing.source or routing.targets[0],  # with no source, all that follows is the target's own error
            attempt=envelope.attempt,
            model=envelope.model,
            context=envelope.context if routing.context else None,
            others=envelope.others,
            first_chunk=checksum(received),
            partitions=[],
        )
        problem = routing.problem or self._overload()
        stream = OpenStream(self._publisher, received.key, opening, routing._replace(problem=None))
        self._table.add(stream)
        problem = stream.start(envelope, problem)
        self._advance(stream, received, problem or gap)

    def _advance(self, stream: OpenStream, received: InputRecord, problem: RecordError | None) -> None:
        """Give an open stream its next record. With a `problem`, the stream ends in an error instead."""
        record, envelope = received.record, received.envelope
        stream.adopt_headers(record, envelope)
        if problem:
            stream.reject(record, envelope.kind, problem)
        elif envelope.kind == "chunk":
            stream.feed(record, record.value or b"")
        elif envelope.kind == "end":
            stream.end(record, envelope)
        else:
            stream.end_in_error(record, envelope)
        self._table.update(stream)

    def _overload(self) -> RecordError | None:
        """Why the worker cannot take one more stream, if it cannot."""
        limits, own = self._limits, self.load
        if self._elsewhere.streams + own.streams >= limits.open_streams:
            return RecordError("too-many-streams", f"the worker is at limits.open_streams, {limits.open_streams}")
        if self._elsewhere.state_bytes + own.state_bytes >= _ADMISSION_SHARE * limits.state_bytes:
            return RecordError("too-many-streams", f"the worker is near limits.state_bytes, {limits.state_bytes}")
        return None

    def _reject(self, received: InputRecord, problem: RecordError) -> None:
        self._count(received, received.envelope.format).rejected += 1
        self._publisher.dead_letter(received.record, problem)

    def _reject_unkeyed(self, received: InputRecord) -> None:
        try:
            require_key(received.key, received.envelope.kind)
        except ContractError as error:
            self._reject(received, RecordError.of(error))

    def _count(self, received: InputRecord, source: str | None) -> RecordStats:
        """For a record that goes to no target."""
        return self._publisher.count(received.record, received.envelope.kind, source, None)

    def _give_up(self, record: FetchedRecord, problem: RecordError) -> None:
        """A failure that nothing foresaw would strike again at each retry, and so block the partition for good."""
        if stream := self._table.open.get(record.key):
            stream.reject(record, OTHER, problem)
            self._table.finish(stream)
        else:
            self._publisher.count(record, OTHER, None, None).rejected += 1
            self._publisher.dead_letter(record, problem)

    # What the agent and the driver ask for after each batch.

    def expire(self, silent_before: Callable[[float], float]) -> None:
        """End the streams that have been silent for too long, and forget those that finished long ago.

        `silent_before` turns a length of silence into a point in time. See `FetchCursor.silent_before`.
        """
        timeout = self._idle_timeout
        for stream in self._table.silent_since(silent_before(timeout), _TIMEOUTS_AT_ONCE):
            message = f"The provider's stream was silent for {timeout:g} s."
            stream.fail(message, ErrorClass.TIMEOUT, "timeout", stream.opening.offset)
            self._table.finish(stream)
        self._table.forget_before(silent_before(timeout + REMEMBER_SECONDS))

    def changes(self, room: int) -> Iterable[Change]:
        """What to write to the changelog, in records of at most `room` bytes."""
        return self._table.take_changes(room, allowance=self._limits.state_bytes - self._elsewhere.state_bytes)

    @property
    def load(self) -> Load:
        return Load(len(self._table.open), self._table.state_bytes)


def _gap(received: InputRecord, next_seq: int) -> RecordError:
    return RecordError("gap", f"chunk {next_seq} is missing: the next record has llm-seq {received.envelope.seq}")
