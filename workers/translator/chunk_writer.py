"""Writes one output stream: numbered chunks, and then exactly one `end`.

Nearly every chunk of a stream has the same headers but for its number. So `headers` and `room` are worked out ahead,
and `OpenStream.feed` uses them with `add` directly. The methods here are for all other cases: several chunks at once, a
chunk with losses, and the ending.
"""

from collections.abc import Sequence

from milena.ir import Loss
from milena.ir.losses.loss import loss_codes
from milena.topics.contract import SEQ, Envelope, Header, Kind, reply_partition
from milena.topics.kafka.internals.record_batches import Headers, record_size
from milena.workers.translator.branches import record_key
from milena.workers.translator.publisher import Publisher

_SEQ_BYTES = 32  # kept free for llm-seq to grow
PREPARED_SEQS = 4096  # Their headers are made once. Most streams are shorter.
SEQ_HEADERS = [(SEQ, b"%d" % number) for number in range(PREPARED_SEQS)]


def seq_header(number: int) -> Header:
    return SEQ_HEADERS[number] if number < PREPARED_SEQS else (SEQ, b"%d" % number)


class ChunkWriter:
    """Each method writes all its records, or raises RecordError and writes none."""

    __slots__ = (
        "_publisher",
        "add",
        "attempt",
        "headers",
        "key",
        "model",
        "others",
        "partition",
        "room",
        "seq",
        "target",
        "topic",
    )

    def __init__(
        self,
        publisher: Publisher,
        key: bytes,
        target: str,
        attempt: int | None,
        model: str | None,
        others: Headers,
        partition: int | None = None,
        topic: str | None = None,
    ) -> None:
        self._publisher = publisher
        self.topic = topic or publisher.output_topic(target, "responses")
        self.key, self.target, self.attempt, self.model = record_key(key), target, attempt, model
        self.seq = 0
        # Both are chosen once and saved, so that a stream stays whole when its route changes or its topic grows.
        destinations = publisher.outbox.destinations
        if partition is None:
            partition = reply_partition(others)
        if partition is None:
            self.partition = destinations.partition(self.topic, self.key, fallback=0)
        else:
            self.partition = destinations.partition(self.topic, None, fallback=partition)
        self.add = publisher.outbox.appender(self.topic, self.partition).add
        self.pass_on(others)

    def pass_on(self, others: Headers) -> None:
        """Set the headers from outside the contract that the next records carry."""
        self.others = others
        self.headers = [*self._headers("chunk"), SEQ_HEADERS[0]]  # of a chunk with no losses; only llm-seq changes
        room = self._publisher.outbox.destinations.room(self.topic)
        self.room = room - record_size(self.key, b"", self.headers) - _SEQ_BYTES  # for a chunk's value

    def chunks(self, chunks: Sequence[bytes], losses: Sequence[Loss]) -> None:
        self._write(self._numbered(chunks, losses))

    def close(self, chunks: Sequence[bytes], outcome: str, losses: Sequence[Loss]) -> None:
        end = [*self._headers("end", losses, outcome), seq_header(self.seq + len(chunks))]
        self._write([*self._numbered(chunks, ()), (b"", end)])
        self._publisher.outbox.stats.stream_ended(self._publisher.route, outcome)

    def close_whole(self, body: bytes, status: int, outcome: str, losses: Sequence[Loss]) -> None:
        """For a caller that wanted no stream: one response or error, as if the provider had sent it so."""
        self._write([(body, self._headers("error" if status >= 400 else "response", losses, outcome, status))])
        self._publisher.outbox.stats.stream_ended(self._publisher.route, outcome)

    def _headers(
        self, kind: Kind, losses: Sequence[Loss] = (), outcome: str | None = None, status: int | None = None
    ) -> Headers:
        return Envelope(
            kind,
            format=self.target,
            attempt=self.attempt,
            model=self.model,
            status=status,
            losses=loss_codes(losses) if losses else (),
            outcome=outcome,
            others=self.others,
        ).headers()

    def _numbered(self, chunks: Sequence[bytes], losses: Sequence[Loss]) -> list[tuple[bytes, Headers]]:
        headers = self._headers("chunk", losses) if losses else self.headers[:-1]
        return [(chunk, [*headers, seq_header(seq)]) for seq, chunk in enumerate(chunks, self.seq)]

    def _write(self, records: list[tuple[bytes, Headers]]) -> None:
        for value, headers in records:
            self._publisher.check_room(self.topic, self.key, value, headers)
        for value, headers in records:
            self.add(self.key, value, headers)
        self.seq += len(records)
