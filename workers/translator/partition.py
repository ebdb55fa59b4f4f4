"""The table's value for one input partition: its open and lately finished streams, and the rules of their order."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple
from zlib import crc32

from milena.ir import ErrorClass, TranslationError
from milena.topics.config import Config
from milena.topics.contract import ContractError, require_key
from milena.topics.exceptions import SetupError
from milena.topics.kafka.internals.cluster import Partition
from milena.topics.kafka.internals.record_batches import FetchedRecord
from milena.workers.monitoring.series import OTHER
from milena.workers.translator import changelog
from milena.workers.translator.bodies import translate_answer, translate_request
from milena.workers.translator.changelog import Finished
from milena.workers.translator.driver.outbox import Outbox
from milena.workers.translator.open_stream import Change, OpenStream
from milena.workers.translator.publisher import Publisher
from milena.workers.translator.record_errors import RecordError
from milena.workers.translator.routing import InputRecord, address, lacks_context, missing_context, receive
from milena.workers.translator.translator_cache import Translators

REMEMBER_SECONDS = 600  # past the idle timeout, for a finished stream

_TIMEOUTS_AT_ONCE = 2000  # the rest wait for the next batch or tick, so that the event loop is not held up
_ADMISSION_SHARE = 0.9  # of limits.state_bytes; the rest is for open streams to grow into
_TERMINATORS = (b"[DONE]", b'"[DONE]"')


class Load(NamedTuple):
    """Open streams, and the bytes of their saved state."""

    streams: int = 0
    state_bytes: int = 0

    @classmethod
    def of(cls, pipelines: Iterable["PartitionTranslator"]) -> "Load":
        return cls(*map(sum, zip(*(pipeline.load for pipeline in pipelines), strict=True)))


class PartitionTranslator:
    def __init__(
        self, config: Config, translators: Translators, origin: Partition, stored: Mapping[bytes, bytes], outbox: Outbox
    ) -> None:
        self._publisher = Publisher(config, translators, origin, outbox)
        self._limits = config.limits
        # Both are in the order in which they were last heard from.
        self._open: OrderedDict[bytes | None, OpenStream] = OrderedDict()
        self._finished: OrderedDict[bytes, tuple[Finished, float]] = OrderedDict()
        self._unsaved: dict[bytes, OpenStream] = {}
        self._changes: dict[bytes, bytes | None] = {}
        self._state_bytes = 0
        self._elsewhere = Load()
        self._restore(stored)

    @property
    def load(self) -> Load:
        return Load(len(self._open), self._state_bytes)

    def handle(self, records: Iterable[FetchedRecord], worker: Load) -> None:
        """`worker` is the whole worker's load, this partition's included."""
        self._elsewhere = Load(worker.streams - len(self._open), worker.state_bytes - self._state_bytes)
        find, unsaved, max_bytes = self._open.get, self._unsaved, self._limits.record_bytes // 2
        for record in records:
            stream, chunk = find(record.key), record.value
            try:
                if stream is not None and record.headers == stream.expected and chunk and len(chunk) < max_bytes:
                    stream.feed(record, chunk)
                    if stream.legs:
                        unsaved[stream.key] = stream
                    else:
                        self._settle(stream)
                else:
                    self._dispatch(receive(record, self._publisher.topic, self._limits.record_bytes))
            except Exception as error:
                self._give_up(record, RecordError.of(error))

    def expire(self, silent_before: Callable[[float], float]) -> None:
        timeout = self._publisher.config.idle_timeout
        cutoff = silent_before(timeout)
        silent: list[OpenStream] = []
        for stream in self._open.values():
            if stream.heard_at >= cutoff or len(silent) == _TIMEOUTS_AT_ONCE:
                break
            if stream.key not in self._unsaved:
                silent.append(stream)
        for stream in silent:
            message = f"The provider's stream was silent for {timeout:g} s."
            stream.fail(message, ErrorClass.TIMEOUT, "timeout", stream.opening.offset)
            self._settle(stream)
        cutoff = silent_before(timeout + REMEMBER_SECONDS)
        while self._finished and next(iter(self._finished.values()))[1] < cutoff:
            self._forget_oldest()

    def changes(self, room: int) -> Iterable[Change]:
        now, allowance = time.monotonic(), self._limits.state_bytes - self._elsewhere.state_bytes
        while self._unsaved:
            key, stream = self._unsaved.popitem()
            before = stream.saved_bytes
            try:
                self._changes.update(stream.save(room))
                self._state_bytes += stream.saved_bytes - before
                if self._state_bytes > allowance and stream.saved_bytes > before:
                    raise RecordError(
                        "state-too-large", f"the worker is at limits.state_bytes, {self._limits.state_bytes}"
                    )
            except Exception as error:
                stream.abandon(RecordError.of(error))
                self._settle(stream)
            else:
                stream.heard_at = now
                self._open.move_to_end(key)
        changes, self._changes = self._changes, {}
        return changes.items()

    def _restore(self, stored: Mapping[bytes, bytes]) -> None:
        """Silence counts from now, since nobody knows how long the partition had no owner."""
        now = time.monotonic()
        for key, head in changelog.read_heads(stored).items():
            if isinstance(head, Finished):
                self._finished[key] = (head, now)
                continue
            try:
                stream = self._open[key] = OpenStream.restored(self._publisher, key, head, stored)
            except TranslationError as error:
                # Failing these streams would destroy what the right release or configuration can still finish.
                topic, number = self._publisher.origin
                raise SetupError(f"a stream in {topic}[{number}] cannot be resumed: {error}") from None
            stream.heard_at = now
            self._state_bytes += stream.saved_bytes

    def _dispatch(self, received: InputRecord) -> None:
        kind, key = received.envelope.kind, received.key
        if kind == "request":
            translate_request(self._publisher, received, address(received, self._publisher.topic))
        elif not key:
            self._handle_unkeyed(received)
        elif stream := self._open.get(key):
            self._continue(stream, received)
        elif key in self._finished and self._is_late(key, received):
            self._handle_late(key, received)
        else:
            self._begin(key, received)

    def _handle_unkeyed(self, received: InputRecord) -> None:
        if received.envelope.kind in ("response", "error"):
            translate_answer(self._publisher, received, address(received, self._publisher.topic))
            return
        try:
            require_key(received.key, received.envelope.kind)
        except ContractError as error:
            self._set_aside(received, received.problem or RecordError.of(error))

    def _begin(self, key: bytes, received: InputRecord) -> None:
        publisher, record, envelope = self._publisher, received.record, received.envelope
        where = address(received, publisher.topic)
        checksum = crc32(record.value or b"")
        if envelope.kind in ("response", "error"):
            translate_answer(publisher, received, where)
            # Remembered so that an `end` after it is not taken for an empty stream, nor a repeat for a second one.
            streamed = envelope.kind == "response" and not where.problem and any(map(where.wants_stream, where.targets))
            self._remember(key, Finished(where.source, envelope.attempt or 0, int(streamed), checksum, True))
            return
        if not where.targets:
            self._set_aside(received, where.problem or RecordError("no-target", "the record has no target"))
            return

        source = where.source or where.targets[0]  # with no source, all that follows is the target's own error
        context = envelope.context if where.context else None
        opening = changelog.Opening(
            record.offset, source, envelope.attempt, envelope.model, context, envelope.others, checksum, []
        )
        problem = where.problem or self._overload()
        stream = self._open[key] = OpenStream(publisher, key, opening, where._replace(problem=None))
        self._finished.pop(key, None)
        if lacks_context(envelope):
            publisher.outbox.stats.context_missing(publisher.route)
        for target in where.targets:
            leg = stream.add_leg(target)
            opening.outlets.append((target, leg.outlet.partition))
            leg.note(missing_context(envelope, "chunks"), record.offset)
            try:
                leg.start()
            except Exception as error:
                problem = problem or RecordError.of(error)
        self._advance(stream, received, problem)

    def _continue(self, stream: OpenStream, received: InputRecord) -> None:
        envelope, attempt = received.envelope, received.envelope.attempt or 0
        if attempt < stream.attempt and not received.problem:
            self._handle_superseded(received)
        elif attempt == stream.attempt and envelope.format not in (None, stream.opening.source):
            self._set_aside(received, RecordError("key-in-use", "a stream in another format is open under this key"))
        elif attempt > stream.attempt or envelope.kind == "response" or _restarts(received, stream.opening.first_chunk):
            stream.fail("The provider's call was retried.", ErrorClass.SERVER, "cut", received.record.offset)
            self._settle(stream)
            self._begin(stream.key, received)
        elif _repeats(received, stream.next_seq):
            self._count_repeat(received)
        else:
            self._advance(stream, received, received.problem)

    def _advance(self, stream: OpenStream, received: InputRecord, problem: RecordError | None) -> None:
        record, envelope = received.record, received.envelope
        if not problem and envelope.seq is not None and envelope.seq > stream.next_seq:
            problem = RecordError(
                "gap", f"chunk {stream.next_seq} is missing: the next record has llm-seq {envelope.seq}"
            )
        stream.follow(record, envelope)
        if problem:
            stream.reject(record, envelope.kind, problem)
        elif envelope.kind == "chunk":
            stream.feed(record, record.value or b"")
        elif envelope.kind == "end":
            stream.end(record, envelope)
        else:
            stream.end_in_error(record, envelope)
        if stream.legs:
            self._unsaved[stream.key] = stream
        else:
            self._settle(stream)

    def _is_late(self, key: bytes, received: InputRecord) -> bool:
        """Whether the record belongs to the finished answer under its key, and does not start another."""
        finished, envelope = self._finished[key][0], received.envelope
        attempt = envelope.attempt or 0
        if attempt != finished.attempt:
            return attempt < finished.attempt and not (finished.whole and envelope.kind != "end" and not envelope.seq)
        if envelope.kind == "response":
            return (
                finished.whole and finished.next_seq > 0 and finished.first_chunk == crc32(received.record.value or b"")
            )
        if finished.whole:
            return envelope.kind == "end"
        never_began = envelope.kind == "chunk" and envelope.seq == 0 and not finished.next_seq
        return not (never_began or _restarts(received, finished.first_chunk))

    def _handle_late(self, key: bytes, received: InputRecord) -> None:
        finished, envelope = self._finished[key][0], received.envelope
        self._finished[key] = (finished, time.monotonic())
        self._finished.move_to_end(key)
        if received.problem:
            self._set_aside(received, received.problem)
        elif (envelope.attempt or 0) < finished.attempt:
            self._handle_superseded(received)
        elif envelope.kind == "response" or (
            envelope.format in (None, finished.source) and _repeats(received, finished.next_seq)
        ):
            self._count_repeat(received)
        elif envelope.kind == "end" or (received.record.value or b"").strip() in _TERMINATORS:
            # The output closed at the source's last event, without waiting for these.
            self._publisher.count(received.record, envelope.kind, finished.source, None).clean += 1
        else:
            self._set_aside(received, RecordError("chunk-after-end", "the stream under this key has already ended"))

    def _handle_superseded(self, received: InputRecord) -> None:
        if received.envelope.kind == "end":
            self._count_repeat(received)
        else:
            self._set_aside(received, RecordError("chunk-after-end", "a later attempt has replaced this record's"))

    def _overload(self) -> RecordError | None:
        limits = self._limits
        if self._elsewhere.streams + len(self._open) >= limits.open_streams:
            return RecordError("too-many-streams", f"the worker is at limits.open_streams, {limits.open_streams}")
        if self._elsewhere.state_bytes + self._state_bytes >= _ADMISSION_SHARE * limits.state_bytes:
            return RecordError("too-many-streams", f"the worker is near limits.state_bytes, {limits.state_bytes}")
        return None

    def _set_aside(self, received: InputRecord, problem: RecordError) -> None:
        self._publisher.count(received.record, received.envelope.kind, received.envelope.format, None).rejected += 1
        self._publisher.dead_letter(received.record, problem)

    def _give_up(self, record: FetchedRecord, problem: RecordError) -> None:
        """A failure that nothing foresaw would strike again at each retry, and so block the partition for good."""
        if stream := self._open.get(record.key):
            stream.reject(record, OTHER, problem)
            self._settle(stream)
        else:
            self._publisher.count(record, OTHER, None, None).rejected += 1
            self._publisher.dead_letter(record, problem)

    def _count_repeat(self, received: InputRecord) -> None:
        self._publisher.count(received.record, received.envelope.kind, received.envelope.format, None).duplicate += 1

    def _settle(self, stream: OpenStream) -> None:
        """Replace a stream that is over by the little that its late records need."""
        del self._open[stream.key]
        self._unsaved.pop(stream.key, None)
        self._state_bytes -= stream.saved_bytes
        self._changes.update(stream.deletions())
        opening = stream.opening
        self._remember(stream.key, Finished(opening.source, stream.attempt, stream.next_seq, opening.first_chunk))

    def _remember(self, key: bytes, finished: Finished) -> None:
        self._finished[key] = (finished, time.monotonic())
        self._finished.move_to_end(key)
        self._changes[changelog.head_key(key)] = changelog.encode_head(finished)
        while len(self._finished) > self._limits.finished_streams:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        key, _ = self._finished.popitem(last=False)
        self._changes[changelog.head_key(key)] = None


def _repeats(received: InputRecord, next_seq: int) -> bool:
    envelope = received.envelope
    return envelope.kind == "chunk" and envelope.seq is not None and envelope.seq < next_seq


def _restarts(received: InputRecord, first_chunk: int) -> bool:
    """Chunk 0 again, with other content, is another call: a sender that retried without saying so, or reused a key."""
    envelope = received.envelope
    return envelope.kind == "chunk" and envelope.seq == 0 and crc32(received.record.value or b"") != first_chunk
