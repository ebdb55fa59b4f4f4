"""Where one input partition's results go: outputs, loss reports, dead letters, counts and log lines.

All of it goes into the outbox, and takes effect only when the transaction commits.

A record that a broker refuses fails the whole transaction, and would do so again at every retry. So an output is
measured against its topic's limit before it is added, and one that is too large costs only its own record. Loss reports
and dead letters cannot be refused in that way, since nothing else would tell of the record. They are made smaller until
they fit.
"""

from collections.abc import Sequence

from milena.ir import Loss, Translator
from milena.topics.config import Config
from milena.topics.config.model import OutputKind
from milena.topics.kafka.internals.cluster import Partition
from milena.topics.kafka.internals.records import (
    NO_HEADERS,
    FetchedRecord,
    Headers,
    pack_headers,
    record_size,
)
from milena.topics.reports import DeadLetter, LossReport
from milena.workers.monitoring.logs import at
from milena.workers.monitoring.series import OTHER
from milena.workers.monitoring.transaction_stats import RecordStats
from milena.workers.translator.branches import record_key
from milena.workers.translator.driver.outbox import Outbox
from milena.workers.translator.record_errors import RecordError
from milena.workers.translator.routing import MAX_KEY_BYTES
from milena.workers.translator.translator_cache import Translators


class Publisher:
    def __init__(self, config: Config, translators: Translators, origin: Partition, outbox: Outbox) -> None:
        self.config = config
        self.origin = origin
        self.route = config.inputs[origin.topic].route
        self.outbox = outbox
        self.opening_offset = -1  # of the last record that began a stream
        self.dispatcher = translators.dispatcher
        self._translators = translators
        self._losses_topic = config.losses_topic

    def translator(self, source: str, target: str) -> Translator:
        return self._translators[self.route, source, target]

    def output_topic(self, target: str, side: OutputKind) -> str:
        """For a format that the deployment does not use, this is a topic that takes no record."""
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
            raise RecordError("output-too-large", f"the translation has {size} bytes, and {topic} takes {room}")

    def send(self, topic: str, key: bytes | None, value: bytes, headers: Headers, partition: int | None = None) -> None:
        """Raises RecordError, and writes nothing, if the topic would refuse the record."""
        key, packed_headers = record_key(key), pack_headers(headers)
        self.check_room(topic, key, value, packed_headers)
        self.outbox.appender(topic, self.partition_for(topic, key, partition)).add(key, value, packed_headers)

    def count(self, record: FetchedRecord, kind: str, source: str | None, target: str | None) -> RecordStats:
        """Notes the record's size and age. The caller adds its outcome."""
        counts = self.outbox.stats.of_records(self.route, source or OTHER, target or OTHER, kind)
        counts.note(len(record.value or b""), record.timestamp)
        return counts

    def count_losses(self, offset: int, source: str, target: str, losses: Sequence[Loss]) -> None:
        self.outbox.stats.losses(self.route, source, target, losses, (self.origin.topic, self.origin.partition, offset))

    def warn(self, message: str, offset: int, **facts: object) -> None:
        """Log a line once the transaction has committed, so that work which is done again is logged once."""
        extra = at(self.origin.topic, self.origin.partition, offset, route=self.route, **facts)
        self.outbox.warnings.append((message, extra))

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
        room = self.outbox.destinations.room(self._losses_topic)
        value = report.encode()
        if len(losses) > 1 and record_size(key, value) > room:
            # Too many for one record: several reports of the same origin carry them all.
            middle = len(losses) // 2
            self.report_losses(key, offset, kind, pair, losses[:middle], rejected)
            self.report_losses(key, offset, kind, pair, losses[middle:], rejected)
        elif losses[0].repeats and record_size(key, value) > room:
            for half in losses[0].halves():
                self.report_losses(key, offset, kind, pair, [half], rejected)
        else:
            self._send_regardless(self._losses_topic, key, value, NO_HEADERS)

    def dead_letter(
        self, record: FetchedRecord, problem: RecordError, target: str | None = None, whole: bool = True
    ) -> None:
        """`target` is for a record that its other targets took. Unless `whole`, the value is left out."""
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
        self.outbox.stats.dead_letter(self.route, problem.code)
        self.warn("dead letter", record.offset, reason=problem.code)

        destination = self.config.dead_letters_topic
        room = self.outbox.destinations.room(destination)
        headers = pack_headers(letter.headers(record.headers))
        if whole and record_size(record.key, record.value, headers) <= room:
            self._send_regardless(destination, record.key, record.value, headers)
            return

        # The letter only points at the record, and a replay fetches it from there.
        letter.omitted = True
        key = record.key if len(record.key or b"") <= MAX_KEY_BYTES else None
        headers = pack_headers(letter.headers(record.headers))
        if record_size(key, None, headers) > room:
            headers = pack_headers(letter.headers())
        self._send_regardless(destination, key, None, headers)

    def dead_letters(self, record: FetchedRecord, problems: dict[str, RecordError], targets: int) -> None:
        """One letter if every target failed, else one for each that did, so that a replay repeats no other."""
        if problems and len(problems) == targets:
            self.dead_letter(record, next(iter(problems.values())))
        else:
            for target, problem in problems.items():
                self.dead_letter(record, problem, target)

    def _send_regardless(self, topic: str, key: bytes | None, value: bytes | None, packed_headers: bytes) -> None:
        """If the broker refuses this, the transaction fails: the worker never commits past an unreported record."""
        key = record_key(key)
        self.outbox.appender(topic, self.partition_for(topic, key)).add(key, value, packed_headers)
