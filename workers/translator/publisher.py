"""Where one input partition's results go: outputs, loss reports, dead letters, counts and log lines.

All of it goes into the outbox, and takes effect only when the transaction commits.

A record that a broker refuses fails the whole transaction, and would do so again at every retry. So an output is
measured against its topic's limit before it is added, and one that is too large costs only its own record. Loss reports
and dead letters cannot be refused in that way, since nothing else would tell of the record. They are made smaller until
they fit.
"""

from collections.abc import Callable, Sequence

from milena.ir import Loss, Translator
from milena.ir.jsonio import dump
from milena.topics.bodies import NO_STORE
from milena.topics.config import Config
from milena.topics.config.model import OutputKind
from milena.topics.contract import CALL_ID, RecordLocation, branch_id, last_header
from milena.topics.kafka.records import NO_HEADERS, FetchedRecord, Headers, Partition, pack_headers, record_size
from milena.topics.ledger import CallRecord
from milena.topics.references import LEAST_BYTES, Owner, is_reference
from milena.topics.reports import DeadLetter, LossReport
from milena.workers.calls.accounting import Subject, Translated, account_for
from milena.workers.calls.record_errors import RecordError
from milena.workers.monitoring.logs import at
from milena.workers.monitoring.series import OTHER
from milena.workers.monitoring.transaction_stats import RecordStats
from milena.workers.translator.driver.outbox import Outbox
from milena.workers.translator.large_bodies import CallBodies, reference_for, takes_references
from milena.workers.translator.routing import MAX_KEY_BYTES, InputRecord
from milena.workers.translator.translator_cache import Translators


class Publisher:
    def __init__(
        self,
        config: Config,
        translators: Translators,
        origin: Partition,
        outbox: Outbox,
        route: str,
        call_id: str | None = None,
        caller: str | None = None,
    ) -> None:
        self.config, self.translators, self.origin, self.outbox = config, translators, origin, outbox
        self.route, self.call_id = route, call_id
        self.caller = caller  # if the call is of a key at the gateway
        self.opening_offset = -1  # of the record that began its stream
        # What a whole record has had so far, by its calls' branches, so that `give_up` repeats none of it.
        self.forwarded: set[str | None] = set()
        self.told: dict[str | None, bool] = {}  # True for an error
        self.recorded: set[str | None] = set()
        self.has_dead_letter = False

    def for_call(self, route: str | None, call_id: str | None, caller: str | None = None) -> "Publisher":
        """One that writes to that call's own route, and names the call in what it reports."""
        return Publisher(self.config, self.translators, self.origin, self.outbox, route or self.route, call_id, caller)

    @property
    def owner(self) -> Owner:
        return Owner(self.route, self.caller)

    @property
    def bodies(self) -> CallBodies:
        return CallBodies(self.outbox, self.origin, self.owner)

    def place(self, offset: int) -> RecordLocation:
        return RecordLocation(self.origin.topic, self.origin.partition, offset)

    def translate_each(
        self,
        received: InputRecord,
        kind: str,
        source: str,
        targets: Sequence[str],
        translate: Callable[[str], Translated],
    ) -> dict[str, RecordError]:
        """Counts and reports what `translate` does for each target, and gives the targets that failed."""
        record, problems = received.record, {}
        place = self.place(record.offset)
        for target in targets:
            named = self._for_one_of_several(target) if len(targets) > 1 else self
            subject = Subject(record, received.envelope, place, self.route, kind, source, named.call_id)
            done = account_for(self.outbox.stats, subject, target, self.config, translate)
            if done.problem:
                problems[target] = done.problem
            if done.losses:
                named.report_losses(
                    received.own_key, record.offset, kind, (source, done.format), done.losses, bool(done.problem)
                )
        return problems

    def translator(self, source: str, target: str) -> Translator:
        return self.translators[self.route, source, target]

    def output_topic(self, target: str, side: OutputKind) -> str:
        """For a format that the deployment does not use, this is a topic that takes no record."""
        if self.caller and side == "responses":
            return self.config.gateway_topic(self.route, "responses")
        return self.config.outputs.get((self.route, target, side)) or self.config.standard_output(target, side)

    def partition_for(self, topic: str, key: bytes | None, chosen: int | None = None) -> int:
        if chosen is not None:
            return self.outbox.destinations.partition(topic, None, chosen)
        return self.outbox.destinations.partition(topic, key, self.origin.partition)

    def check_room(self, topic: str, key: bytes | None, value: bytes | None, packed_headers: bytes) -> None:
        room = self.outbox.destinations.room(topic)
        if not room:
            raise RecordError(
                "unknown-topic", f"the topic {topic} is missing, closed to the worker, or not in `formats`"
            )
        if (size := record_size(key, value, packed_headers)) > room:
            advice = "" if self.config.store else f". {NO_STORE}"
            raise RecordError("output-too-large", f"the translation has {size} bytes, and {topic} takes {room}{advice}")

    def can_set_aside(self, problem: RecordError, value: bytes) -> bool:
        """Whether an output that `check_room` has refused may go to the store."""
        is_within_limits = LEAST_BYTES <= len(value) <= self.config.limits.record_bytes
        return problem.code == "output-too-large" and self.config.store is not None and is_within_limits

    def answer_value(
        self, topic: str, key: bytes | None, value: bytes, packed_headers: bytes, others: Headers
    ) -> bytes:
        """The value if it fits, or else a reference, whose body is still to be kept. Raises RecordError."""
        try:
            self.check_room(topic, key, value, packed_headers)
        except RecordError as problem:
            if not (takes_references(others) and self.can_set_aside(problem, value)):
                raise
            value = reference_for(key, value, packed_headers)
            self.check_room(topic, key, value, packed_headers)
        return value

    def send_answer(self, topic: str, key: bytes | None, value: bytes, headers: Headers, partition: int | None) -> None:
        """As `send`, but a caller that takes references gets one for a value that is too large."""
        packed_headers = pack_headers(headers)
        written = self.answer_value(topic, key, value, packed_headers, headers)
        self.outbox.appender(topic, self.partition_for(topic, key, partition)).add(key, written, packed_headers)
        if written is not value:
            self.bodies.keep_answer(written, value, headers)

    def send(self, topic: str, key: bytes | None, value: bytes, headers: Headers, partition: int | None = None) -> None:
        """Raises RecordError, and writes nothing, if the topic would refuse the record."""
        packed_headers = pack_headers(headers)
        self.check_room(topic, key, value, packed_headers)
        self.outbox.appender(topic, self.partition_for(topic, key, partition)).add(key, value, packed_headers)

    def count(self, record: FetchedRecord, kind: str, source: str | None, target: str | None) -> RecordStats:
        """Notes the record's size and age. The caller adds its outcome."""
        counts = self.outbox.stats.of_records(self.route, source or OTHER, target or OTHER, kind)
        counts.note(len(record.value or b""), record.timestamp)
        return counts

    def count_losses(self, offset: int, source: str, target: str, losses: Sequence[Loss]) -> None:
        self.outbox.stats.losses(self.route, source, target, losses, self.place(offset))

    def warn(self, message: str, offset: int, **facts: object) -> None:
        """Log a line once the transaction has committed, so that work which is done again is logged once."""
        extra = at(self.origin.topic, self.origin.partition, offset, route=self.route, **facts)
        self.outbox.warnings.append((message, extra | {"call_id": self.call_id} if self.call_id else extra))

    def report_losses(
        self, key: bytes | None, offset: int, kind: str, pair: tuple[str, str], losses: Sequence[Loss], rejected: bool
    ) -> None:
        topic, partition = self.origin
        report = LossReport(
            topic=topic,
            partition=partition,
            offset=offset,
            route=self.route,
            kind=kind,
            source=pair[0],
            target=pair[1],
            rejected=rejected,
            losses=losses,
        )
        headers = pack_headers(self._naming_call([])) if self.call_id else NO_HEADERS
        room = self.outbox.destinations.room(self.config.losses_topic) - len(headers)
        value: bytes = dump(report)
        if len(losses) > 1 and record_size(key, value) > room:
            # Too many for one record: several reports of the same origin carry them all.
            middle = len(losses) // 2
            self.report_losses(key, offset, kind, pair, losses[:middle], rejected)
            self.report_losses(key, offset, kind, pair, losses[middle:], rejected)
        elif losses[0].repeats and record_size(key, value) > room:
            for half in losses[0].halves():
                self.report_losses(key, offset, kind, pair, [half], rejected)
        else:
            self._send_regardless(self.config.losses_topic, key, value, headers)

    def dead_letter(
        self, record: FetchedRecord, problem: RecordError, target: str | None = None, whole: bool = True
    ) -> None:
        """`target` is for a record that its other targets took. Unless `whole`, the value is left out."""
        self.outbox.stats.dead_letter(self.route, problem.code)
        self.write_letter(record, problem, target, whole)

    def write_letter(
        self, record: FetchedRecord, problem: RecordError, target: str | None = None, whole: bool = True
    ) -> None:
        """A dead letter that its caller counts."""
        topic, partition = self.origin
        letter = DeadLetter(
            code=problem.code,
            message=str(problem),
            topic=topic,
            partition=partition,
            offset=record.offset,
            route=self.route,
            target=target,
            first=record.offset == self.opening_offset,
        )
        self.warn("dead letter", record.offset, reason=problem.code)

        destination = self.config.dead_letters_topic
        room = self.outbox.destinations.room(destination)
        own_headers = self._naming_call(record.headers)
        headers = pack_headers(letter.headers(own_headers))
        value = record.value
        if record.reference or is_reference(value):
            value = self.bodies.for_letter(record, target)
        if whole and record_size(record.key, value, headers) <= room:
            self._send_regardless(destination, record.key, value, headers)
            return

        # The letter only points at the record, and a replay fetches it from there.
        letter.omitted = True
        key = record.key if len(record.key or b"") <= MAX_KEY_BYTES else None
        headers = pack_headers(letter.headers(own_headers))
        if record_size(key, None, headers) > room:
            headers = pack_headers(letter.headers())
        self._send_regardless(destination, key, None, headers)

    def dead_letters(self, record: FetchedRecord, problems: dict[str, RecordError], targets: int) -> None:
        """One letter if every target failed, else one for each that did, so that a replay repeats no other."""
        self.has_dead_letter = self.has_dead_letter or bool(problems)
        if problems and self._tells_a_step():
            return
        if problems and len(problems) == targets:
            self.dead_letter(record, next(iter(problems.values())))
        else:
            for target, problem in problems.items():
                self._for_one_of_several(target).dead_letter(record, problem, target)

    def _tells_a_step(self) -> bool:
        """A step is sent the error, and makes its event the one dead letter."""
        is_of_step = self.route in self.config.step_routes
        return is_of_step and self.outbox.destinations.room(self.config.step_topic(self.route, "answers")) > 0

    def _for_one_of_several(self, target: str) -> "Publisher":
        """Each of a request's targets is a call of its own. An answer's are all of one call."""
        if self.call_id and self.config.inputs[self.origin.topic].side == "requests":
            return self.for_call(None, branch_id(self.call_id, target), self.caller)
        return self

    def record_call(self, record: CallRecord) -> None:
        """Write a call's record to the ledger, or leave it for unwritten.py to keep."""
        value, stats = record.encode(), self.outbox.stats
        stats.calls.append(record)
        self.recorded.add(record.target)
        if not self.try_ledger(record.call_id, value):
            stats.unwritten.append(value)

    def try_ledger(self, call_id: str, value: bytes) -> bool:
        topic, key = self.config.ledger_topic, call_id.encode()
        headers = pack_headers([(CALL_ID, key)])
        if record_size(key, value, headers) > self.outbox.destinations.room(topic):
            return False
        stats = self.outbox.stats
        if stats.ledger_partition is None:  # Each partition that a transaction writes to adds to its cost.
            stats.ledger_partition = self.partition_for(topic, None)
        self.outbox.appender(topic, stats.ledger_partition).add(key, value, headers)
        return True

    def cancel_call(self) -> None:
        """Have its executor stop reading an answer that nobody will get. Older ACLs may not let a worker do that."""
        topic = self.config.cancellations_topic
        if self.call_id and self.outbox.destinations.room(topic):
            # It has no key, which an executor could take for other calls' too.
            self.outbox.appender(topic, 0).add(None, b"", pack_headers(self._naming_call([])))

    def _naming_call(self, headers: Headers) -> Headers:
        named = self.call_id.encode() if self.call_id else None
        return headers if named is None or last_header(headers, CALL_ID) == named else [*headers, (CALL_ID, named)]

    def _send_regardless(self, topic: str, key: bytes | None, value: bytes | None, packed_headers: bytes) -> None:
        """If the broker refuses this, the transaction fails: the worker never commits past an unreported record."""
        self.outbox.appender(topic, self.partition_for(topic, key)).add(key, value, packed_headers)
