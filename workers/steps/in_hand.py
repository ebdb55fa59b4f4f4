"""The events that one partition of a step has in hand, from their taking to their output. It does no I/O.

An event's call goes out as soon as the event is taken, whatever else its key has in hand. Order is restored at the
other end: each key has a queue, and only its first event may be written.

    The event                       What becomes of it
    needs a call                    It joins its key's queue, and waits for the answer under its call's key.
    needs none                      It is written at once, or else joins the queue as one that is done.
    gets a good answer              It is done. If it is first it is written, and so are those behind it that are done.
    gets an answer to be repaired   It gets a new call, and keeps its place.
    is in a refused batch           Each half of the batch gets a new call, until the event at fault is alone.
    fails in any way                It is a dead letter at once, and leaves the queue.

Events with no key have no queue. An answer that no event waits for is dropped, so a second one does no harm.

Requests, outputs, dead letters and this state are committed together. So a crash can repeat none of them.
"""

import os
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Final, Protocol

import orjson

from milena.topics.config import Config
from milena.topics.contract import CALL_ID, KIND, OUTCOME, REJECTED, STATUS
from milena.topics.kafka.records import FetchedRecord, Partition
from milena.workers.calls.record_errors import RecordError
from milena.workers.steps import stored
from milena.workers.steps.event_table import EventTable
from milena.workers.steps.exceptions import StepError
from milena.workers.steps.logic import StepLogic, may_be_one_event, refusal
from milena.workers.steps.queues import EventQueues
from milena.workers.steps.stored import Call, Event

_FRAMING_BYTES: Final = 2048  # of an event in the changelog: its key there, its place and its call
_BROKEN_OFF: Final = (b"cut", b"gap", b"timeout")  # of a provider's stream, which reaches a step as one error
_KEPT_BY_KAFKA_SECONDS: Final = 7 * 24 * 3600  # by default. A request that is older has been deleted.


class Writer(Protocol):
    """Where the results go. A method that raises RecordError has written nothing."""

    @property
    def state_room(self) -> int: ...
    def check_output(self, event: Event, value: bytes | None) -> None: ...
    def request(self, key: bytes, body: bytes, is_repair: bool) -> None: ...
    def output(self, event: Event) -> None: ...
    def dead_letter(self, event: Event, problem: RecordError) -> None: ...


class EventsInHand:
    """`home` is the partition of the step's answers that these events' calls are answered in."""

    def __init__(self, config: Config, logic: StepLogic, table: EventTable, home: Partition, writer: Writer) -> None:
        name = config.steps_by_answers[home.topic]
        self._config, self._logic, self._table, self._home, self._writer = config, logic, table, home, writer
        self.queues = EventQueues(table.loads[name], logic.step)
        self._next_number = 0
        self._by_call: dict[bytes | None, list[Event]] = {}
        self._unblocked: deque[bytes | None] = deque()  # keys whose first event may be done
        self._unanswerable: deque[Event] = deque()  # restored with calls whose topic has gone
        self._unbatched: list[tuple[Event, bytes]] = []  # each with its input to be embedded
        self._saved_outputs: set[int] = set()
        self._first_new_number = 0

    @property
    def can_go_on(self) -> bool:
        """Whether `go_on` has work."""
        return bool(self._unblocked or self._unanswerable)

    @property
    def has_restored_events(self) -> bool:
        return any(event.number < self._first_new_number for event in self.queues.oldest().values())

    def take(self, source: Partition, record: FetchedRecord, decoded: bytes | RecordError | None) -> None:
        """Call `send_batches` after the last of a run of these."""
        number, self._next_number = self._next_number, self._next_number + 1
        event = Event(number, source, record.offset, record.timestamp, record.key, record.value, record.packed_headers)
        try:
            if isinstance(decoded, RecordError):
                raise decoded
            event.decoded = decoded
            self._writer.check_output(event, event.json)  # Before a call is paid for.
            request = None if record.value is None else self._logic.prepare(event.json)
            event.passes = request is None
            if event.passes and self.queues.first_of(event.key) is None:
                self._writer.output(event)
                return
            self._check_storable("event", event.size)
        except Exception as error:
            self._writer.dead_letter(event, _problem(error))
            return
        self._table[self._home, number] = event
        self.queues.add(event)
        if request is not None:
            self._ask(event, request)

    def send_batches(self) -> None:
        """Make the calls for the events to be embedded that have none yet."""
        if not self._unbatched:
            return
        unbatched, self._unbatched = self._unbatched, []
        events = [event for event, _ in unbatched]
        try:
            batches = list(self._logic.batches([text for _, text in unbatched]))
        except Exception as error:
            self._refuse(events, _problem(error), may_be_one=True)
            return
        start = 0
        for count, body in batches:
            self._call(events[start : start + count], body)
            start += count

    def answer(self, record: FetchedRecord) -> None:
        headers = dict(record.headers)
        if headers.get(KIND) == b"chunk" or not (events := self._by_call.pop(record.key, None)):
            return
        if headers.get(OUTCOME) in _BROKEN_OFF:
            self._repair_cut(events)
        elif headers.get(KIND) != b"response":
            status = int(headers.get(STATUS) or 500)
            problem = _problem_of_call(headers, status, record.value)
            self._refuse(events, problem, may_be_one_event(status) and problem.code != "cancelled")
        elif events[0].call and events[0].call.operation != self._logic.operation:
            self._start_again(events)
        elif self._logic.operation == "chat":
            self._finish_chat(events[0], record.value or b"")
        else:
            self._finish_batch(events, record.value or b"")

    def go_on(self) -> None:
        """Write one event that had waited for an earlier one, or give one up. All may not fit a transaction."""
        if not self._unblocked:
            cause = "its call is answered in a topic of the step's former name, which is gone or closed to the workers"
            self._fail(self._unanswerable.popleft(), RecordError("no-answer", cause))
        elif (first := self.queues.first_of(self._unblocked.popleft())) and first.is_done:
            self._write(first)

    def expire(self, now: float) -> None:
        """Give up the calls whose answer cannot come any more. The caller has read all the answers up to `now`.

        Every call ends by itself, unless its request or its answer is deleted unread, or is itself a dead letter.
        """
        longest_outage = 3600 * max(provider.wait_hours for provider in self._config.providers.values())
        asked_before = now - _KEPT_BY_KAFKA_SECONDS - longest_outage
        for key, events in list(self._by_call.items()):
            if events[0].call and events[0].call.asked_at < asked_before:
                del self._by_call[key]
                problem = RecordError("no-answer", "its call's request or answer is no longer in Kafka")
                self._refuse(events, problem, may_be_one=False)

    # Calls.

    def _ask(self, event: Event, request: bytes) -> None:
        if self._logic.operation == "chat":
            self._call([event], request)
        else:
            self._unbatched.append((event, request))

    def _call(self, events: list[Event], body: bytes) -> None:
        call = Call(os.urandom(12).hex().encode(), self._logic.operation, int(time.time()))
        try:
            self._writer.request(call.key, body, is_repair=events[0].repairs > 0)
        except RecordError as problem:
            self._refuse(events, problem, may_be_one=True)
            return
        self._by_call[call.key] = events
        for event in events:
            event.call = call
            self._table[self._home, event.number] = event

    def _refuse(self, events: list[Event], problem: RecordError, may_be_one: bool) -> None:
        if may_be_one and len(events) > 1:
            self._start_again(events[: len(events) // 2])
            self._start_again(events[len(events) // 2 :])
        else:
            for event in events:
                self._fail(event, problem)

    def _repair_cut(self, events: list[Event]) -> None:
        if events[0].repairs < self._logic.step.repairs:
            self._start_again(events, events[0].repairs + 1)
        else:
            self._refuse(events, RecordError("answer-cut", "the answer broke off on its way"), may_be_one=False)

    def _start_again(self, events: list[Event], repairs: int = 0) -> None:
        """The step may have been edited since these were taken."""
        for event in events:
            try:
                request = self._logic.prepare(event.json)
            except Exception as error:
                self._fail(event, _problem(error))
                continue
            event.repairs = repairs
            if request is None:
                event.passes = True
                self._table[self._home, event.number] = event
                if self.queues.is_first(event):
                    self._write(event)
            else:
                self._ask(event, request)
        self.send_batches()

    def _finish_chat(self, event: Event, answer: bytes) -> None:
        try:
            outcome = self._logic.finish(event.json, answer, event.repairs)
        except Exception as error:
            self._fail(event, _problem(error))
            return
        if isinstance(outcome, bytes):
            self._finish(event, outcome)
        else:
            event.repairs += 1
            self._call([event], outcome.body)

    def _finish_batch(self, events: list[Event], answer: bytes) -> None:
        try:
            outcomes = self._logic.finish_batch([event.json for event in events], answer)
        except Exception as error:
            self._refuse(events, _problem(error), may_be_one=False)  # Halving would pay for them again and again.
            return
        for event, outcome in zip(events, outcomes, strict=True):
            if isinstance(outcome, bytes):
                self._finish(event, outcome)
            else:
                self._fail(event, _problem(outcome))

    # Endings.

    def _finish(self, event: Event, output: bytes) -> None:
        self.queues.set_output(event, output)
        if self.queues.is_first(event):
            self._write(event)
            return
        try:
            self._check_storable("output", len(output))
        except RecordError as problem:
            self._fail(event, problem)
        else:
            self._table[self._home, event.number] = event

    def _write(self, event: Event) -> None:
        try:
            self._writer.output(event)
        except RecordError as problem:
            self._writer.dead_letter(event, problem)
        self._remove(event)

    def _fail(self, event: Event, problem: RecordError) -> None:
        self._writer.dead_letter(event, problem)
        self._remove(event)

    def _check_storable(self, what: str, size: int) -> None:
        if size > (room := self._writer.state_room - _FRAMING_BYTES):
            raise RecordError("too-large", f"the {what} has {size} bytes, and one that waits may have {room}")

    def _remove(self, event: Event) -> None:
        del self._table[self._home, event.number]
        if self.queues.remove(event):
            self._unblocked.append(event.key)

    # Saving and restoring.

    def take_changes(self) -> Iterator[tuple[bytes, bytes | None]]:
        """All that the changelog lacks. A value of None deletes its key."""
        for number in self._table.unsaved.pop(self._home, ()):
            event = self._table.data.get((self._home, number))
            if event is None:
                yield stored.event_key(number), None
                if number in self._saved_outputs:
                    self._saved_outputs.remove(number)
                    yield stored.output_key(number), None
            elif event.output is None:
                yield stored.event_key(number), stored.encode(event)
            else:  # Its request was committed before it could be answered, and the event with it.
                self._saved_outputs.add(number)
                yield stored.output_key(number), stored.encode_output(event.output)

    def restore(self, entries: Mapping[bytes, bytes], topics_read: Collection[str]) -> None:
        """A call that would be answered in any other topic is given up, since it may have been paid for."""
        for event in stored.read_events(entries):
            self._table.data[self._home, event.number] = event
            self.queues.add(event)
            self._next_number = self._first_new_number = event.number + 1
            if event.output is not None:
                self._saved_outputs.add(event.number)
            if event.is_done and self.queues.is_first(event):
                self._unblocked.append(event.key)
            elif event.call and event.call.answered_in in topics_read and not event.is_done:
                self._by_call.setdefault(event.call.key, []).append(event)
            elif not event.is_done:
                self._unanswerable.append(event)


def _problem(error: Exception) -> RecordError:
    return RecordError(error.code, str(error)) if isinstance(error, StepError) else RecordError.of(error)


def _problem_of_call(headers: Mapping[str, bytes | None], status: int, error: bytes | None) -> RecordError:
    """A provider's message may quote the event, so only Milena's own is kept."""
    call = (headers.get(CALL_ID) or b"").decode()
    if code := headers.get(REJECTED):
        return RecordError(code.decode(), f"{orjson.loads(error or b'')['error']['message']} (call {call})")
    problem = refusal(status)
    return RecordError(problem.code, f"{problem}; `milena calls show {call}` tells more")
