"""Translates the records of one input partition, in order. Start here to follow a record through the worker.

A record takes three steps, which are the three methods at the top of `PartitionTranslator`:

1. `handle` reads its headers.
2. `_translate` looks up its key in the table, and asks the state machine what to do.
3. `_act` does it. Output goes to the publisher, and changes of state to the table.

Most records are chunks that simply continue a stream, and they skip all three. A stream knows which headers its next
chunk should have: those of the last one, with llm-seq one higher. A record with exactly those headers could only be
judged CONTINUE_STREAM, so `handle` feeds it to the stream at once.

No record may stop a partition. Whatever goes wrong with one, a fault in Milena included, makes it a dead letter,
and its call still gets an ending and a record in the ledger.

`handle` stops at two kinds of record, and leaves it to the driver to go on. A *heavy* one is translated by another
process (heavy_job.py), as is one whose body is in the store (large_bodies.py). And before a chunk with no number may
open a stream, the driver must find out whether that stream began in another partition (driver/moved_streams.py).

Nothing here reaches Kafka by itself. After a batch, the driver calls `changes` and commits them with the output.
"""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Final, NamedTuple, assert_never

from milena.ir.native import replace
from milena.topics.config import Config
from milena.topics.contract import require_key
from milena.topics.exceptions import ContractError
from milena.topics.kafka.records import FetchedRecord, Partition
from milena.topics.provision.plan import CHANGELOG_RECORD_BYTES
from milena.topics.references import PREFIX, Owner, is_readable, is_reference
from milena.workers.calls.record_errors import RecordError
from milena.workers.monitoring.series import OTHER
from milena.workers.monitoring.transaction_stats import RecordStats
from milena.workers.translator.call_endings import follow_earlier_answer
from milena.workers.translator.changelog import Announced, Change, Finished, Opening
from milena.workers.translator.driver.outbox import Outbox
from milena.workers.translator.expiry import Expiry
from milena.workers.translator.large_bodies import Removals
from milena.workers.translator.logged_exchanges import translate_logged
from milena.workers.translator.open_stream import OpenStream
from milena.workers.translator.publisher import Publisher
from milena.workers.translator.routing import (
    LIGHT_BYTES,
    InputRecord,
    Routing,
    is_heavy,
    lacks_context,
    name_call,
    receive,
    resolve_routing,
    with_least_headers,
)
from milena.workers.translator.state_machine import (
    Decision,
    Held,
    KeyState,
    Open,
    checksum,
    decide,
    first_seq,
    is_from_displaced_sender,
    is_keep_alive,
    is_late,
)
from milena.workers.translator.stream_states import StreamStates
from milena.workers.translator.table import StreamTable
from milena.workers.translator.translator_cache import Translators
from milena.workers.translator.unrouted import WAIT_SECONDS, UnroutedAnswers
from milena.workers.translator.unwritten import UnwrittenRecords
from milena.workers.translator.whole_records import (
    count_request_losses,
    give_up,
    translate_answer,
    translate_failover,
    translate_request,
)

_UNKNOWN_ROUTE: Final = RecordError("unknown-route", "its call's route is unknown, or does not take answers from here")
_UNRESOLVED: Final = RecordError("store-unavailable", "it had waited for its route, and its body was not fetched")
_REFERENCE_START: Final[int] = PREFIX[0]  # No JSON begins so.
_ADMISSION_SHARE = 0.9  # of limits.state_bytes; the rest is for open streams to grow into


class Deferred(NamedTuple):
    """The record at which `handle` stopped. It is heavy, or else it would open a stream that may have moved here."""

    record: FetchedRecord
    heavy: bool


class PartitionTranslator:
    def __init__(
        self, config: Config, translators: Translators, states: StreamStates, origin: Partition, outbox: Outbox
    ) -> None:
        # The driver has looked for moved streams below this offset. It leaves a test of a key and an attempt.
        self.checked_until = sys.maxsize
        self.began_elsewhere: Callable[[bytes | None, int], bool] | None = None
        self.heavy_offsets: set[int] = set()  # The driver has found these records to be heavy, however short.
        self.removals = Removals(outbox, origin)
        self._config, self._limits = config, config.limits
        self._topic = config.inputs[origin.topic]
        self.states = states
        self.publisher = Publisher(config, translators, origin, outbox, self._topic.route)
        self.table = StreamTable(states, self.publisher)
        self.expiry = Expiry(self.table, self.publisher)
        self.unrouted = UnroutedAnswers()
        self._unwritten = UnwrittenRecords(self.publisher, states)
        self._has_just_restored = False

    def handle(self, records: list[FetchedRecord]) -> Deferred | None:
        if self._has_just_restored:
            self._has_just_restored = False
            for record in self.unrouted.take(math.inf):  # This worker may know their routes.
                self.translate_at_once(record)
        open_streams, latest, unsaved = self.table.open, self.table.latest, self.table.unsaved
        surely_fits = min(self._limits.record_bytes // 2, LIGHT_BYTES)  # a larger chunk is measured exactly
        if self.heavy_offsets:
            surely_fits = 0
        outbox = self.publisher.outbox
        new_bodies = outbox.bodies
        for record in records:
            key, chunk = latest.get(record.key), record.value
            stream = open_streams.get(key)
            try:
                if (
                    stream is not None
                    and stream.expects(record)
                    and chunk
                    and len(chunk) < surely_fits
                    and chunk[0] != _REFERENCE_START
                ):
                    stream.feed(record, chunk)
                    # This is `StreamTable.update`, written out to save its calls for each chunk.
                    if stream.targets:
                        unsaved[stream.key] = None
                    else:
                        self.table.finish(stream)
                else:
                    received = self.receive(record)
                    key = received.key
                    if deferred := self._translate(received):
                        return deferred
            except Exception as error:
                self._give_up(record, key, RecordError.of(error))
            if new_bodies:
                outbox.note_source_of_bodies(self.publisher.origin, record.offset)
        return None

    def owner_of(self, record: FetchedRecord) -> Owner | None:
        """Whose body the record may refer to. A log holds what others sent, and so never a reference."""
        return None if self._topic.logged else self._publisher_for(self.receive(record)).owner

    def receive(self, record: FetchedRecord) -> InputRecord:
        try:
            return self._read_headers(record)
        except Exception as error:
            received = self._read_headers(with_least_headers(record))
            received.record, received.problem = record, RecordError.of(error)
            return received

    def _read_headers(self, record: FetchedRecord) -> InputRecord:
        received = receive(record, self._topic, self._limits.record_bytes)
        envelope = received.envelope
        if envelope.kind == "request" and not self._topic.logged:
            name_call(received, self.publisher.place(record.offset), self._topic, self._config)
        elif received.key and lacks_context(envelope) and envelope.seq != 0 and envelope.kind != "response":
            # An executor may copy llm-context onto a stream's first record alone.
            latest = self.table.latest.get(received.key)
            if latest in self.table.open or (latest and envelope.kind != "error"):
                received.key = latest
            if self.unrouted.has_key(record.key):
                received.route = None
        return received

    def _translate(self, received: InputRecord, at_once: bool = False) -> Deferred | None:
        record, state = received.record, self.table.state_of(received.key)
        refers = is_reference(record.value) and record.reference is None
        is_deferred = not (at_once or received.problem) and (refers or is_heavy(record))
        if self.heavy_offsets and record.offset in self.heavy_offsets:
            is_deferred = not at_once
        if self._topic.logged:  # A logged call is whole, so the table and the state machine have no part in it.
            if is_deferred:
                return Deferred(record, heavy=True)
            translate_logged(self.publisher, received, self._topic)
            return None
        if received.route is None and self._needs_its_route(state, received):
            self._await_route(received)
            return None
        held = self.table.held.get(received.key)
        action = decide(state, received, Held(held.count, held.checksum) if held else None)
        may_have_moved = received.envelope.seq is None and record.offset >= self.checked_until and not at_once
        if action is Decision.OPEN_STREAM and may_have_moved:
            return Deferred(record, heavy=False)
        # A repeat needs no body, and that of its call's request may have been removed.
        if is_deferred and not (refers and action is Decision.DROP_REPEAT):
            self.heavy_offsets.discard(record.offset)
            return Deferred(record, heavy=True)
        if refers and not (received.problem or action is Decision.DROP_REPEAT):
            return self._translate(replace(received, problem=_UNRESOLVED), at_once=True)
        if isinstance(state, Finished) and state.owed and received.key and _is_its_end(state, received):
            state = self.expiry.record_owed(received.key, state, received.envelope.account)
        self._note_sender(state, received)
        self._act(action, received)
        if refers or record.reference:
            self._remove_unless_needed(received, record.reference or record.value or b"")
        return None

    def _remove_unless_needed(self, received: InputRecord, reference: bytes) -> None:
        needed, envelope = self.publisher.outbox.still_needed, received.envelope
        is_its_calls = envelope.kind == "failover" and envelope.call.request_body == reference.decode("latin-1")
        if is_readable(reference) and not (reference in needed or is_its_calls):
            self._publisher_for(received).bodies.remove(reference)
        needed.clear()

    def translate_at_once(self, record: FetchedRecord, problem: RecordError | None = None) -> None:
        received = self.receive(record)
        try:
            self._translate(replace(received, problem=problem) if problem else received, at_once=True)
        except Exception as error:
            self._give_up(record, received.key, RecordError.of(error))

    def _needs_its_route(self, state: KeyState, received: InputRecord) -> bool:
        """A late record must not wait until its call's ending is forgotten, since it would then end the call again."""
        if isinstance(state, Finished):
            may_follow_a_retry = not (state.settled or received.envelope.keep_first)
            return may_follow_a_retry and self.unrouted.has_key(received.record.key)
        return not isinstance(state, Open)

    def _await_route(self, received: InputRecord) -> None:
        room = min(self.publisher.outbox.destinations.room(self._config.changelog_topic), CHANGELOG_RECORD_BYTES)
        if not self.unrouted.add(received.record, room):
            self._reject(received, _UNKNOWN_ROUTE)
        elif not received.envelope.seq:
            self._publisher_for(received).warn(
                "an answer waits for a worker that knows its route", received.record.offset
            )

    def _publisher_for(self, received: InputRecord) -> Publisher:
        return self.publisher.for_call(received.route, received.envelope.call.id, received.envelope.call.caller)

    def _routing(self, received: InputRecord) -> Routing:
        try:
            return resolve_routing(received, self._config, self._topic)
        except Exception as error:
            envelope, context = received.envelope, received.context
            targets = (context.format,) if context else envelope.to if envelope.kind == "request" else ()
            return Routing(envelope.format, targets, context, RecordError.of(error))

    def _translate_whole(
        self, translate: Callable[[Publisher, InputRecord, Routing], object], received: InputRecord, routing: Routing
    ) -> bool:
        publisher = self._publisher_for(received)
        try:
            return bool(translate(publisher, received, routing))
        except Exception as error:
            give_up(publisher, received, routing, RecordError.of(error))
            return False

    def _note_sender(self, state: KeyState, received: InputRecord) -> None:
        """Keep track of who may still write under this key: its answer's own sender, and any that it has displaced."""
        key, is_end = received.key, received.envelope.kind == "end"
        if key and isinstance(state, Open) and is_from_displaced_sender(state, received):
            self.table.open[key].displaced_another = not is_end
            self.table.update(self.table.open[key])
        elif key and isinstance(state, Finished) and is_late(state, received):
            if is_from_displaced_sender(state, received) or (is_end and state.whole):
                state = replace(state, displaced_another=not is_end, failed=state.failed and not state.whole)
            elif is_end:
                state = replace(state, closed=True)
            self.table.remember(key, state)  # Where one late record came more may follow, so it is kept longer.

    def _act(self, action: Decision, received: InputRecord) -> None:
        if received.route is None and action in (Decision.TRANSLATE_ANSWER, Decision.OPEN_STREAM, Decision.OPEN_AT_GAP):
            self._await_route(received)  # It replaces a stream that a worker with its route had opened.
            return
        match action:
            case Decision.TRANSLATE_REQUEST:
                self._translate_whole(translate_request, received, self._routing(received))
            case Decision.TRANSLATE_FAILOVER:
                self._translate_failover(received)
            case Decision.TRANSLATE_ANSWER:
                self._translate_answer(received)
            case Decision.OPEN_STREAM:
                self._open_stream(received, gap=self._gap_if_moved(received))
            case Decision.OPEN_AT_GAP:
                next_seq = first_seq(self.table.state_of(received.key), received)
                self._open_stream(received, gap=_gap(received, next_seq))
            case Decision.CONTINUE_STREAM | Decision.FAIL_UNREADABLE:
                self._advance(self.table.open[received.key], received, received.problem)
            case Decision.FAIL_AT_GAP:
                stream = self.table.open[received.key]
                self._advance(stream, received, _gap(received, stream.next_seq))
            case Decision.FAIL_MIXED:
                problem = RecordError("gap", "a chunk came again with other content, so two answers share this key")
                self._advance(self.table.open[received.key], received, problem)
            case Decision.RESTART:
                self._cut(received)
                self._act(decide(None, received), received)
            case Decision.HOLD_REPEAT:
                self._hold(received)
            case Decision.START_FROM_HELD:
                self._start_from_held(received)
            case Decision.DROP_REPEAT:
                self._count(received, received.envelope.format).duplicate += 1
            case Decision.DROP_TERMINATOR:
                finished = self.table.state_of(received.key)
                assert isinstance(finished, Finished)
                self._count(received, finished.source).clean += 1
            case Decision.REJECT_UNREADABLE:
                assert received.problem is not None
                self._reject(received, received.problem)
            case Decision.REJECT_NO_KEY:
                self._reject_unkeyed(received)
            case Decision.REJECT_KEY_IN_USE:
                self._reject(received, RecordError("key-in-use", "a stream in another format is open under this key"))
            case Decision.REJECT_SUPERSEDED:
                self._reject(received, RecordError("chunk-after-end", "a later attempt has replaced this record's"))
            case Decision.REJECT_AFTER_END:
                self._reject(received, RecordError("chunk-after-end", "the stream under this key has already ended"))
            case _:
                assert_never(action)

    def _cut(self, received: InputRecord) -> None:
        """End the open stream under this record's key, if there is one, to make way for another answer."""
        if stream := self.table.open.get(received.key):
            stream.give_way(received.record)
            self.table.finish(stream)

    def _hold(self, received: InputRecord) -> None:
        key, state = received.key, self.table.state_of(received.key)
        assert key is not None and state is not None
        if received.envelope.seq == 0:
            self.table.release_held(key)
        held = self.table.hold(key)
        held.add(received.record)
        self._count(received, received.envelope.format).duplicate += 1
        # They have all come again. But a retry may go on beyond the point at which a stream failed.
        if held.count == state.next_seq and not (isinstance(state, Finished) and state.failed):
            self.table.release_held(key)

    def _start_from_held(self, received: InputRecord) -> None:
        assert received.key is not None
        held = self.table.release_held(received.key)
        assert held is not None
        self._cut(received)
        first, *rest = [*map(self.receive, held.records()), received]
        self._act(decide(None, first), first)
        for following in rest:
            self._translate(following, at_once=True)

    def has_moved(self, received: InputRecord) -> bool:
        if received.envelope.seq is not None or not self.began_elsewhere:
            return False
        return self.began_elsewhere(received.key, received.attempt)

    def _gap_if_moved(self, received: InputRecord) -> RecordError | None:
        if not self.has_moved(received):
            return None
        return RecordError("gap", "the stream began in another partition, before its topic was given more")

    def _translate_failover(self, received: InputRecord) -> None:
        routing = self._routing(received)
        self._translate_whole(translate_failover, received, routing)
        if received.key:
            handed_back = Finished(routing.source, received.attempt, 0, 0, whole=True, failed=True, settled=True)
            handed_back.ended_at = int(time.time())
            self.table.remember(received.key, handed_back)

    def _translate_answer(self, received: InputRecord) -> None:
        before = self.table.state_of(received.key)
        if isinstance(before, Finished) and received.envelope.call.id:
            follow_earlier_answer(before, received)
        routing = self._routing(received)
        is_good = self._translate_whole(translate_answer, received, routing)
        if not received.key:
            return
        # Remembered so that an `end` after it is not taken for an empty stream, nor a repeat for a second one.
        is_response = received.envelope.kind == "response" and not routing.problem
        became_a_stream = is_response and any(map(routing.wants_stream, routing.targets))
        finished = Finished(routing.source, received.attempt, int(became_a_stream), checksum(received), whole=True)
        finished.settled = is_good and received.envelope.call.id is not None
        if isinstance(before, Finished) and before.awaits_tail:
            finished.displaced_another, finished.ended_at = True, int(time.time())
        self.table.release_held(received.key)
        self.table.remember(received.key, finished)

    def _open_stream(self, received: InputRecord, gap: RecordError | None) -> None:
        """A stream that cannot be translated is opened all the same, so that each target gets an error and an end."""
        assert received.key is not None
        envelope, before = received.envelope, self.table.state_of(received.key)
        if isinstance(before, Finished) and envelope.call.id:
            follow_earlier_answer(before, received)
        routing, publisher = self._routing(received), self._publisher_for(received)
        if routing.problem and is_keep_alive(received) and not (received.problem or gap):
            # It has no content to tell the format by. The first real chunk will open the stream.
            self._count(received, routing.source).clean += 1
            if envelope.seq is not None:
                self.table.remember(received.key, Announced(received.attempt, envelope.seq + 1))
            return
        if not routing.targets:
            self._reject(received, routing.problem or RecordError("no-target", "the record has no target"))
            return
        if not gap:
            publisher.opening_offset = received.record.offset
        if not isinstance(before, Finished):
            count_request_losses(publisher, received, routing)
        opening = Opening(
            offset=received.record.offset,
            source=routing.source or routing.targets[0],  # with no source, all that follows is the target's own error
            attempt=envelope.attempt,
            model=envelope.model,
            context=envelope.context if routing.context else None,
            others=envelope.passed_on(),
            first_chunk=checksum(received),
            partitions=[],
            timestamp=received.record.timestamp if envelope.kind == "chunk" else None,
            account=envelope.account,
        )
        problem = routing.problem or self._overload()
        stream = OpenStream(publisher, received.key, opening, routing, envelope.call)
        stream.next_seq = min(first_seq(before, received), envelope.seq or 0)
        stream.displaced_another = (
            isinstance(before, Finished) and before.awaits_tail and before.attempt < received.attempt
        )
        self.table.add(stream)
        problem_at_start = stream.start(envelope, problem)
        # An executor that crashed ends a call in this way, even a count or an embedding, which has no stream to start.
        is_only_a_failure = envelope.kind == "end" and envelope.outcome not in (None, "complete")
        self._advance(stream, received, (problem if is_only_a_failure else problem_at_start) or gap)

    def _advance(self, stream: OpenStream, received: InputRecord, problem: RecordError | None) -> None:
        """Give an open stream its next record. With a `problem`, the stream ends in an error instead."""
        record, envelope = received.record, received.envelope
        stream.adopt_headers(record, envelope)
        stream.closed = envelope.kind == "end"
        if problem:
            stream.reject(record, envelope.kind, problem)
        elif envelope.kind == "chunk":
            stream.feed(record, record.value or b"")
        elif envelope.kind == "end":
            stream.end(record, envelope)
        else:
            stream.end_in_error(record, envelope)
        self.table.update(stream)

    def _overload(self) -> RecordError | None:
        """Why the worker cannot take one more stream, if it cannot."""
        limits = self._limits
        if self.states.open_streams >= limits.open_streams:
            return RecordError("too-many-streams", f"the worker is at limits.open_streams, {limits.open_streams}")
        if self.states.state_bytes >= _ADMISSION_SHARE * limits.state_bytes:
            return RecordError("too-many-streams", f"the worker is near limits.state_bytes, {limits.state_bytes}")
        return None

    def _reject(self, received: InputRecord, problem: RecordError) -> None:
        self._count(received, received.envelope.format).rejected += 1
        self._publisher_for(received).dead_letter(received.record, problem)

    def _reject_unkeyed(self, received: InputRecord) -> None:
        try:
            require_key(received.key, received.envelope.kind)
        except ContractError as error:
            self._reject(received, RecordError.of(error))

    def _count(self, received: InputRecord, source: str | None) -> RecordStats:
        """For a record that goes to no target."""
        kind = "request" if received.envelope.is_request else received.envelope.kind
        return self._publisher_for(received).count(received.record, kind, source, None)

    def _give_up(self, record: FetchedRecord, key: bytes | None, problem: RecordError) -> None:
        """A failure that nothing foresaw would strike again at each retry, and so block the partition for good."""
        if stream := self.table.open.get(key):
            stream.reject(record, OTHER, problem)
            self.table.finish(stream)
        else:
            self.publisher.count(record, OTHER, None, None).rejected += 1
            self.publisher.dead_letter(record, problem)

    # What the agent and the driver ask for between records.

    def restore(self, stored: Mapping[bytes, bytes]) -> Iterator[None]:
        """Load the partition's part of the changelog, one stream at each step."""
        self.unrouted.restore(stored)
        self._unwritten.restore(stored)
        self.removals.restore(stored)
        self._has_just_restored = True
        return self.table.restore(stored)

    def expire(self, silent_before: Callable[[float], float], most: int) -> int:
        """End up to `most` streams that have been silent for too long, and give their number. Forget old ones.

        `silent_before` turns a length of silence into a point in time. See `FetchCursor.silent_before`.
        """
        timeouts = self.expiry.expire(silent_before, most)
        self._unwritten.write()
        for record in self.unrouted.take(time.time() - WAIT_SECONDS):
            self._reject(self.receive(record), _UNKNOWN_ROUTE)
        return timeouts

    def changes(self, room: int) -> Iterable[Change]:
        """What to write to the changelog, in records of at most `room` bytes."""
        waiting, self.unrouted.changes = self.unrouted.changes, {}
        changes = [*self.table.take_changes(room), *waiting.items()]
        changes += self._unwritten.take_changes().items()  # This comes last, because saving a stream can end it.
        return changes + self.removals.take_changes()


def _is_its_end(finished: Finished, received: InputRecord) -> bool:
    return received.envelope.kind == "end" and received.attempt == finished.attempt


def _gap(received: InputRecord, next_seq: int) -> RecordError:
    return RecordError("gap", f"chunk {next_seq} is missing: the next record has llm-seq {received.envelope.seq}")
