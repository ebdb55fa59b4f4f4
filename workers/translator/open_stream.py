"""One open input stream, with a leg for each of its targets."""

from collections.abc import Callable, Iterator, Mapping
from time import perf_counter

from milena.ir import Context, ErrorClass, Stream, StreamResult
from milena.topics.contract import SEQ, Envelope
from milena.topics.kafka.internals.record_batches import FetchedRecord, Headers
from milena.workers.translator import changelog
from milena.workers.translator.chunk_writer import ChunkWriter, seq_header
from milena.workers.translator.publisher import Publisher
from milena.workers.translator.record_errors import RecordError
from milena.workers.translator.routing import Routing, overlaid
from milena.workers.translator.target_stream import TargetStream

Change = tuple[bytes, bytes | None]


class OpenStream:
    """The stream is over once `legs` is empty."""

    __slots__ = (
        "_address",
        "_entries",
        "_head_bytes",
        "_journal_bytes",
        "_publisher",
        "_seq_at",
        "expected",
        "heard_at",
        "key",
        "legs",
        "next_seq",
        "opening",
        "pieces",
    )

    def __init__(self, publisher: Publisher, key: bytes, opening: changelog.Opening, address: Routing) -> None:
        self._publisher = publisher
        self._address = address
        self.key = key
        self.opening = opening
        self.legs: list[TargetStream] = []
        self.next_seq = 0
        self.heard_at = 0.0
        # The next chunk nearly always has the last one's headers and the next number. Then none needs reading.
        self.expected: Headers | None = None
        self._seq_at = -1
        self._entries = self.pieces = self._head_bytes = self._journal_bytes = 0

    @classmethod
    def restored(
        cls, publisher: Publisher, key: bytes, head: changelog.Head, stored: Mapping[bytes, bytes]
    ) -> "OpenStream":
        opening, additions, size = changelog.read_journal(stored, key, head)
        partitions = dict(opening.outlets)
        context = Context.decode(opening.context) if opening.context else None
        stream = cls(publisher, key, opening, Routing(opening.source, tuple(partitions), context, None))
        stream.next_seq, stream._entries, stream.pieces = head.next_seq, head.entries, head.pieces
        stream._journal_bytes, stream._head_bytes = size, len(stored[changelog.head_key(key)])
        for target, seq, core_head in head.legs:
            leg = stream.add_leg(target, partitions[target])
            leg.outlet.seq = seq
            leg.resume(core_head, [addition for addition in additions if addition.target == target])
        return stream

    @property
    def attempt(self) -> int:
        return self.opening.attempt or 0

    @property
    def saved_bytes(self) -> int:
        return self._head_bytes + self._journal_bytes

    def add_leg(self, target: str, partition: int | None = None) -> TargetStream:
        opening = self.opening
        outlet = ChunkWriter(
            self._publisher, self.key, target, opening.attempt, opening.model, opening.others, partition
        )
        self.legs.append(TargetStream(self._publisher, opening, outlet, self._address))
        return self.legs[-1]

    def follow(self, record: FetchedRecord, envelope: Envelope) -> None:
        """Take on the headers of a record that had to be read."""
        others = overlaid(self.opening.others, envelope.others)
        for leg in self.legs:
            if others != leg.outlet.others:
                leg.outlet.pass_on(others)
        numbered = [index for index, (name, value) in enumerate(record.headers) if name == SEQ and value]
        self.expected, self._seq_at = list(record.headers), numbered[-1] if numbered else -1

    def feed(self, record: FetchedRecord, chunk: bytes) -> None:
        """This runs for every chunk, so the common case makes no call that it can avoid."""
        self.next_seq += 1
        if self._seq_at >= 0:
            self.expected[self._seq_at] = seq_header(self.next_seq)  # type: ignore[index]
        tasks = self._publisher.outbox.stats.records
        problems = None
        for leg in self.legs:
            counts = tasks[leg.labels]
            counts.sizes.append(len(chunk))
            counts.timestamps.append(record.timestamp)
            try:
                started = perf_counter()
                result = leg.core.feed(chunk)
                counts.durations.append(perf_counter() - started)
                data, outlet = result.data, leg.outlet
                if len(data) == 1 and len(data[0]) <= outlet.room and not (result.losses or result.outcome):
                    outlet.headers[-1] = seq_header(outlet.seq)
                    outlet.add(self.key, data[0], outlet.headers)
                    outlet.seq += 1
                    counts.clean += 1
                    continue
                leg.emit(result, record.offset)
            except Exception as error:
                counts.rejected += 1
                problems = problems or {}
                problems[leg.outlet.target] = problem = RecordError.of(error)
                leg.reject(problem, record.offset)
            else:
                if result.losses:
                    counts.lossy += 1
                else:
                    counts.clean += 1
                if leg.closed:
                    problems = problems or {}
        if problems is not None:
            self._publisher.dead_letters(record, problems, len(self.legs))
            self._drop_closed_legs()

    def end(self, record: FetchedRecord, envelope: Envelope) -> None:
        """The source closed. A sender that says it failed is believed, even if the chunks look whole."""
        if envelope.outcome in (None, "complete"):
            self._conclude(record, "end", lambda core: core.end())
        else:
            self._count_all(record, "end")
            error_class = ErrorClass.TIMEOUT if envelope.outcome == "timeout" else ErrorClass.SERVER
            self.fail("The provider's answer was not delivered whole.", error_class, envelope.outcome, record.offset)

    def end_in_error(self, record: FetchedRecord, envelope: Envelope) -> None:
        """An error record in mid-stream. Read as the source's error event, it keeps its class and message."""

        def conclude(core: Stream) -> StreamResult:
            try:
                result = core.feed(record.value or b"")
            except Exception:
                result = None
            if result and result.outcome == "error":
                return result
            raise RecordError(
                "invalid-shape", f"the provider failed with status {envelope.status or 500} in mid-stream"
            )

        self._conclude(record, "error", conclude)

    def fail(self, message: str, error_class: ErrorClass, outcome: str, offset: int) -> None:
        for leg in self.legs:
            leg.fail(message, error_class, outcome, offset)
        self._drop_closed_legs()

    def reject(self, record: FetchedRecord, kind: str, problem: RecordError) -> None:
        """A record of this stream is unusable. Going on would hide a hole in the answer."""
        self._publisher.dead_letter(record, problem)
        for leg in self.legs:
            self._publisher.count(record, kind, self.opening.source, leg.outlet.target).rejected += 1
            leg.reject(problem, record.offset)
        self._drop_closed_legs()

    def abandon(self, problem: RecordError) -> None:
        """No one record is at fault, so the dead letter points at the stream's first."""
        self._publisher.dead_letter(FetchedRecord(self.opening.offset, 0, self.key, None, []), problem, whole=False)
        for leg in self.legs:
            leg.reject(problem, self.opening.offset)
        self._drop_closed_legs()

    def save(self, room: int) -> list[Change]:
        """What changed since the last call. Raises Problem if the head, which cannot be cut, does not fit."""
        journal: list[changelog.Opening | changelog.Addition] = [] if self._entries else [self.opening]
        legs = []
        for leg in self.legs:
            core_head, addition = leg.checkpoint()
            legs.append((leg.outlet.target, leg.outlet.seq, core_head))
            if addition:
                journal.append(addition)
        room -= len(self.key) + 8
        data = changelog.encode_journal(journal) if journal else b""
        changes: list[Change] = [
            (changelog.piece_key(self.key, index), data[start : start + room])
            for index, start in enumerate(range(0, len(data), room), self.pieces)
        ]
        entries, pieces = self._entries + len(journal), self.pieces + len(changes)
        head = changelog.encode_head(changelog.Head(self.next_seq, entries, pieces, legs))
        if len(head) > room:
            raise RecordError(
                "state-too-large", f"the stream's state has {len(head)} bytes; the changelog takes {room}"
            )
        self._entries, self.pieces, self._head_bytes = entries, pieces, len(head)
        self._journal_bytes += len(data)
        changes.append((changelog.head_key(self.key), head))
        return changes

    def deletions(self) -> Iterator[Change]:
        return ((changelog.piece_key(self.key, index), None) for index in range(self.pieces))

    def _conclude(self, record: FetchedRecord, kind: str, last_step: Callable[[Stream], StreamResult]) -> None:
        problems = {}
        for leg in self.legs:
            counts = self._publisher.count(record, kind, self.opening.source, leg.outlet.target)
            try:
                result = last_step(leg.core)
                leg.emit(result, record.offset)
            except Exception as error:
                counts.rejected += 1
                problems[leg.outlet.target] = problem = RecordError.of(error)
                leg.reject(problem, record.offset)
            else:
                counts.lossy += bool(result.losses)
                counts.clean += not result.losses
        self._publisher.dead_letters(record, problems, len(self.legs))
        self._drop_closed_legs()

    def _count_all(self, record: FetchedRecord, kind: str) -> None:
        for leg in self.legs:
            self._publisher.count(record, kind, self.opening.source, leg.outlet.target).clean += 1

    def _drop_closed_legs(self) -> None:
        last, self.legs = self.legs, [leg for leg in self.legs if not leg.closed]
        if last and not self.legs:
            core, context = getattr(last[0], "core", None), self._address.context
            if core:
                model = self.opening.model or (context.provider_model if context else None) or core.model
                self._publisher.outbox.stats.tokens(self._publisher.route, model, core.usage)
