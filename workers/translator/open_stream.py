"""One open input stream, which is translated into one output stream for each of its targets.

Each target has a `TargetStream` of its own, and they succeed or fail apart: a chunk that one target cannot take ends
that target's stream and no other. A target also closes as soon as the source's last event has come, which is usually
before the `end` record. Closed targets are dropped from `targets`, and the stream is over once none is left.

If a call's stream is over while its provider is still sending, the call is cancelled, so that the rest is not paid for.

The stream saves itself as a head and a journal (changelog.py), from which any worker can restore it.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest
from time import perf_counter, time
from typing import Final
from zlib import crc32

from milena.ir import ErrorClass, Stream, StreamResult
from milena.topics.contract import SEQ, CallFacts, Envelope, read_context
from milena.topics.kafka.records import FetchedRecord, NumberedHeaders
from milena.workers.calls.metering import Meter
from milena.workers.calls.record_errors import RecordError
from milena.workers.translator import changelog
from milena.workers.translator.call_endings import StreamAccount
from milena.workers.translator.changelog import Addition, Change, Fingerprint, Finished, Head, Opening
from milena.workers.translator.chunk_writer import ChunkWriter
from milena.workers.translator.publisher import Publisher
from milena.workers.translator.routing import Routing, lacks_context, missing_context, overlaid
from milena.workers.translator.state_keys import record_key
from milena.workers.translator.target_stream import TargetStream

# Compiled code would look these up by name for each chunk.
_clock: Final = perf_counter
_crc32: Final = crc32

_CHUNKS_AFTER_STOP: Final = 16  # An answer that ends within these still tells its usage.
_OWN_ENDINGS: Final = ("error", "gap", "timeout")  # A worker cuts a stream only for a retry, which must go on.


class OpenStream:
    __slots__ = (
        "_account",
        "_checksum",
        "_checksum_before",
        "_chunks_after_stop",
        "_head_bytes",
        "_headers",
        "_journal_bytes",
        "_journal_entries",
        "_journal_pieces",
        "_marks",
        "_meter",
        "_next_mark",
        "_numbered_headers",
        "_owed",
        "_publisher",
        "_routing",
        "closed",
        "displaced_another",
        "failed",
        "heard_at",
        "key",
        "next_seq",
        "opening",
        "record_key",
        "targets",
    )

    def __init__(self, publisher: Publisher, key: bytes, opening: Opening, routing: Routing, call: CallFacts) -> None:
        self._publisher = publisher
        self._routing = routing
        self.key, self.record_key = key, record_key(key)
        self.opening = opening
        self._account = StreamAccount.of(publisher, call, routing.context, self.record_key, opening)
        self._meter: Meter | None = self._account.meter if self._account else None
        self._owed: bytes | None = None
        self.targets: list[TargetStream] = []
        self.next_seq = self._chunks_after_stop = 0
        self.heard_at = 0.0
        self.failed = self.closed = self.displaced_another = False  # as in `Finished`
        # The parts of a `Fingerprint`, kept apart because each chunk changes them.
        self._checksum, self._next_mark = 0, 1
        self._checksum_before: int | None = None
        self._marks: dict[int, int] = {}
        # The next chunk nearly always has the last one's headers and the next number. Then none needs reading.
        self._headers = b""  # packed
        self._numbered_headers: NumberedHeaders | None = None  # in their place, if the chunks have numbers
        self._journal_entries = self._journal_pieces = self._journal_bytes = self._head_bytes = 0

    @property
    def attempt(self) -> int:
        return self.opening.attempt or 0

    @property
    def saved_bytes(self) -> int:
        return self._head_bytes + self._journal_bytes

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self._marks, self._checksum_before, self._checksum)

    def finished(self) -> Finished:
        """What to remember of it, once no target is left."""
        opening = self.opening
        return Finished(
            opening.source,
            self.attempt,
            self.next_seq,
            opening.first_chunk,
            failed=self.failed,
            closed=self.closed,
            displaced_another=self.displaced_another,
            ended_at=int(time()),
            fingerprint=self.fingerprint,
            settled=self._publisher.call_id is not None and not self.failed,
            owed=self._owed,
        )

    def start(self, envelope: Envelope, problem: RecordError | None) -> RecordError | None:
        """Begin a translation for each target. Returns `problem`, or else why one of them could not begin."""
        if lacks_context(envelope):
            self._publisher.outbox.stats.context_missing(self._publisher.route)
        for name in self._routing.targets:
            target = self._add_target(name, envelope.call.reply_partition)
            self.opening.partitions.append((name, target.writer.partition))
            target.note_losses(missing_context(envelope, "chunks"), self.opening.offset)
            try:
                target.start()
            except Exception as error:
                problem = problem or RecordError.of(error)
        return problem

    def adopt_headers(self, record: FetchedRecord, envelope: Envelope) -> None:
        """Expect this record's headers on the next one, and pass on those that a translation keeps."""
        if envelope.account and self._account:
            self._account.latest = envelope.account
        others = overlaid(self.opening.others, envelope.passed_on())
        for target in self.targets:
            if others != target.writer.others:
                target.writer.pass_on(others)
        self._headers, self._numbered_headers = record.packed_headers, None
        if envelope.seq is not None:
            headers = record.headers
            places = [index for index, (name, value) in enumerate(headers) if name == SEQ and value]
            self._numbered_headers = NumberedHeaders(headers, places[-1]) if places else None

    def expects(self, record: FetchedRecord) -> bool:
        """Whether the record has the very headers that the next chunk should have."""
        numbered = self._numbered_headers
        return record.packed_headers == (numbered.packed(self.next_seq) if numbered else self._headers)

    def feed(self, record: FetchedRecord, chunk: bytes) -> None:
        """Translate one chunk for each target."""
        self.next_seq += 1
        if self._numbered_headers:
            self._checksum_before = self._checksum
            self._checksum = _crc32(chunk, self._checksum)
            if self.next_seq >= self._next_mark:
                self._marks[self.next_seq], self._next_mark = self._checksum, 2 * self.next_seq
        if self._meter is not None:
            self._meter.read(chunk)
        problems: dict[str, RecordError] | None = None  # stays None while every target stays open
        for target in self.targets:
            counts = target.chunk_counts()
            counts.note(len(chunk), record.timestamp)
            try:
                started = _clock()
                result = target.chunks.feed(chunk)
                counts.durations.append(_clock() - started)
                is_plain = len(result.data) == 1 and not (result.losses or result.outcome)
                if is_plain and target.writer.try_chunk(result.data[0]):
                    counts.clean += 1
                    continue
                target.emit(result, record.offset)
                if not (result.data or target.outcome):
                    target.keep_alive(record.timestamp)
            except Exception as error:
                counts.rejected += 1
                problems = problems or {}
                problems[target.name] = RecordError.of(error)
                target.reject(problems[target.name], record.offset)
            else:
                counts.translated(result.losses)
                if target.outcome:
                    problems = problems or {}
                elif target.core.is_past_stop:
                    self._note_chunk_after_stop()
        if problems is not None:
            self._publisher.dead_letters(record, problems, len(self.targets))
            self._drop_closed_targets(record.timestamp)

    def _note_chunk_after_stop(self) -> None:
        if self._is_past_stop():
            self._chunks_after_stop += 1
            if self._chunks_after_stop == _CHUNKS_AFTER_STOP:
                self._publisher.cancel_call()

    def _is_past_stop(self) -> bool:
        # A translation that could not begin has no core.
        return all(hasattr(target, "core") and target.core.is_past_stop for target in self.targets)

    # The ways to end. After each of them no target is left.

    def end(self, record: FetchedRecord, envelope: Envelope) -> None:
        """The source closed. A sender that says it failed is believed, unless a stop sequence made the rest moot."""
        if envelope.outcome == "cut" and self._is_past_stop():
            self._conclude(record, "end", lambda core: core.end_at_stop())
            return
        if envelope.outcome in (None, "complete"):
            self._conclude(record, "end", lambda core: core.end())
            return
        for target in self.targets:
            self._publisher.count(record, "end", self.opening.source, target.name).clean += 1
        error_class = ErrorClass.TIMEOUT if envelope.outcome == "timeout" else ErrorClass.SERVER
        self.fail(
            "The provider's answer was not delivered whole.",
            error_class,
            envelope.outcome,
            record.offset,
            record.timestamp,
        )

    def end_in_error(self, record: FetchedRecord, envelope: Envelope) -> None:
        """An error record in mid-stream. Read as the source's error event, it keeps its class and message."""

        def read_as_error_event(core: Stream) -> StreamResult:
            try:
                result = core.feed(record.value or b"")
            except Exception:
                result = None
            if result and result.outcome == "error":
                return result
            status = envelope.status or 500
            raise RecordError("invalid-shape", f"the provider failed with status {status} in mid-stream")

        self._conclude(record, "error", read_as_error_event)

    def fail(self, message: str, error_class: ErrorClass, outcome: str, offset: int, at: int = 0) -> None:
        """The stream was cut, retried or timed out. No record is at fault, so there is no dead letter."""
        for target in self.targets:
            target.fail(message, error_class, outcome, offset)
        self._drop_closed_targets(at)

    def give_way(self, retry: FetchedRecord) -> None:
        if self._account:
            self._account.is_replaced = True
        self.fail("The provider's call was retried.", ErrorClass.SERVER, "cut", retry.offset, retry.timestamp)

    def reject(self, record: FetchedRecord, kind: str, problem: RecordError) -> None:
        """A record of this stream is unusable. Going on would hide a hole in the answer."""
        self._publisher.dead_letter(record, problem)
        for target in self.targets:
            self._publisher.count(record, kind, self.opening.source, target.name).rejected += 1
            target.reject(problem, record.offset)
        self._drop_closed_targets(record.timestamp)

    def abandon(self, problem: RecordError) -> None:
        """The stream cannot be saved. No one record is at fault, so the dead letter points at the first."""
        first = FetchedRecord(self.opening.offset, timestamp=0, key=self.record_key, value=None)
        self._publisher.dead_letter(first, problem, whole=False)
        for target in self.targets:
            target.reject(problem, self.opening.offset)
        self._drop_closed_targets(0)

    def _conclude(self, record: FetchedRecord, kind: str, last_step: Callable[[Stream], StreamResult]) -> None:
        problems = {}
        for target in self.targets:
            counts = self._publisher.count(record, kind, self.opening.source, target.name)
            try:
                result = last_step(target.core)
                target.emit(result, record.offset)
            except Exception as error:
                counts.rejected += 1
                problems[target.name] = RecordError.of(error)
                target.reject(problems[target.name], record.offset)
            else:
                counts.translated(result.losses)
        self._publisher.dead_letters(record, problems, len(self.targets))
        self._drop_closed_targets(record.timestamp, has_source_ended=True)

    def _drop_closed_targets(self, at: int, has_source_ended: bool = False) -> None:
        """`at` is the timestamp of the record that closed them, or 0 if there is none."""
        before = self.targets
        self.targets = [target for target in before if not target.outcome]
        if before and not self.targets:
            self.failed = any(target.outcome != "complete" for target in before)
            self._count_tokens(before[0])
            if self._account:
                has_begun = self.next_seq > 0 or self.opening.timestamp is not None
                self._owed = self._account.close(before[0], has_begun, has_source_ended or self.closed, at)
            if not (has_source_ended or self.closed) and any(target.outcome in _OWN_ENDINGS for target in before):
                self._publisher.cancel_call()

    def _count_tokens(self, target: TargetStream) -> None:
        """Every target has seen the same usage, so it is counted once, for one of the last to close."""
        core = getattr(target, "core", None)  # a translation that could not begin has none
        if not core:
            return
        context = self._routing.context
        requested_model = context.provider_model if context else None
        model = self.opening.model or requested_model or core.model
        self._publisher.outbox.stats.tokens(self._publisher.route, model, core.usage)

    # Saving and restoring.

    def save(self, room: int) -> list[Change]:
        """What changed since the last call. Raises RecordError if the head, which cannot be cut, does not fit."""
        room -= len(self.key) + changelog.KEY_PREFIX_BYTES

        # 1. Collect each target's small head, and the journal's new entries. The first entry is the opening.
        entries: list[Opening | Addition] = [] if self._journal_entries else [self.opening]
        targets = []
        for target in self.targets:
            core_head, addition = target.checkpoint()
            targets.append((target.name, target.writer.seq, core_head))
            if addition:
                entries.append(addition)

        # 2. Cut the new entries into pieces that fit the topic, numbered on from those saved before.
        data = changelog.encode_journal(entries) if entries else b""
        changes: list[Change] = []
        for index, start in enumerate(range(0, len(data), room), self._journal_pieces):
            changes.append((changelog.piece_key(self.key, index), data[start : start + room]))

        # 3. Make the head, which says how long the journal now is.
        entry_count, piece_count = self._journal_entries + len(entries), self._journal_pieces + len(changes)
        head = self._head(entry_count, piece_count, targets)
        if len(head) > room:
            message = f"the stream's state has {len(head)} bytes; the changelog takes {room}"
            raise RecordError("state-too-large", message)
        changes.append((changelog.head_key(self.key), head))

        # 4. Count it as saved only now, so that after a failure `deletions` names only pieces that were written.
        self._journal_entries, self._journal_pieces = entry_count, piece_count
        self._journal_bytes += len(data)
        self._head_bytes = len(head)
        return changes

    def _head(self, entries: int, pieces: int, targets: list[tuple[str, int, bytes]]) -> bytes:
        topics = [target.writer.topic for target in self.targets]
        head = Head(self.next_seq, entries, pieces, targets, topics, self.fingerprint, self.displaced_another)
        head.charges = self._account.charges() if self._account else None
        return changelog.encode_head(head)

    def export(self) -> dict[bytes, bytes]:
        """Its whole state, for `restored`. Unlike `save`, this changes nothing."""
        entries: list[Opening | Addition] = [self.opening, *(target.all_losses() for target in self.targets)]
        targets = [(target.name, target.writer.seq, target.core.save()) for target in self.targets]
        return {
            changelog.head_key(self.key): self._head(len(entries), 1, targets),
            changelog.piece_key(self.key, 0): changelog.encode_journal(entries),
        }

    def forget_saves(self) -> None:
        """For a stream that was restored from an export, of which the changelog has nothing."""
        self._journal_entries = self._journal_pieces = self._journal_bytes = self._head_bytes = 0
        for target in self.targets:
            target.saved_losses = 0

    def deletions(self) -> Iterator[Change]:
        """Deletes the journal. The head needs no deleting, since a `Finished` replaces it."""
        return ((changelog.piece_key(self.key, index), None) for index in range(self._journal_pieces))

    @classmethod
    def restored(cls, publisher: Publisher, key: bytes, head: Head, stored: Mapping[bytes, bytes]) -> "OpenStream":
        opening, additions, journal_bytes = changelog.read_journal(stored, key, head)
        partitions = dict(opening.partitions)
        context, call = read_context(opening.context) if opening.context else (None, CallFacts())
        route = publisher.config.inputs[publisher.origin.topic].routes_served.get(call.route or "")
        publisher = publisher.for_call(route, call.id, call.caller)
        stream = cls(publisher, key, opening, Routing(opening.source, tuple(partitions), context, None), call)
        if stream._account:
            stream._account.earlier_charges = head.charges
        stream.next_seq, stream.displaced_another = head.next_seq, head.displaced_another
        # Version 1 knew only the first chunk's checksum, so later ones that come again will count as another answer.
        fingerprint = head.fingerprint or Fingerprint({1: opening.first_chunk}, None, opening.first_chunk)
        stream._marks, stream._next_mark = fingerprint.marks, 2 * max(fingerprint.marks, default=0)
        stream._checksum_before, stream._checksum = fingerprint.before_last, fingerprint.total
        stream._journal_entries, stream._journal_pieces = head.entries, head.pieces
        stream._journal_bytes, stream._head_bytes = journal_bytes, len(stored[changelog.head_key(key)])
        for (name, seq, core_head), topic in zip_longest(head.targets, head.topics):
            target = stream._add_target(name, partitions[name], topic)
            target.writer.seq = seq
            target.resume(core_head, [addition for addition in additions if addition.target == name])
        return stream

    def _add_target(self, name: str, partition: int | None, topic: str | None = None) -> TargetStream:
        opening = self.opening
        writer = ChunkWriter(
            self._publisher, self.record_key, name, opening.attempt, opening.model, opening.others, partition, topic
        )
        target = TargetStream(self._publisher, opening, writer, self._routing)
        self.targets.append(target)
        return target
