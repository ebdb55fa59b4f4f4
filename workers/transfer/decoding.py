"""Turns records into lines of the exchange log: one for a request, one for an answer, however many chunks it has."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from milena.ir import TranslationError
from milena.topics.config import Config
from milena.topics.contract import FORMAT, Envelope, Side, last_header, read_context, read_envelope
from milena.topics.exceptions import ContractError
from milena.topics.kafka.reader import TopicRecord
from milena.topics.reports import DeadLetter, ReportError
from milena.workers.exchanges.exchange import Exchange, LogFacts
from milena.workers.transfer.label import Label, read_label

StreamId = tuple[str, int, bytes | None, int | None, str | None, str | None]


@dataclass
class PartialLine:
    """A request or an answer as a line, and the label that `send` gave it."""

    side: Side
    label: Label | None
    line: bytes
    target: str = ""  # Keeps apart the copies that a fan-out makes of one line; empty on an input topic.


@dataclass
class _Stream:
    first: TopicRecord
    envelope: Envelope
    label: Label | None = None
    chunks: list[Any] = field(default_factory=list)
    losses: set[str] = field(default_factory=set)
    outcome: str | None = None


class Assembler:
    """Holds the chunks of each stream until its `end`."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._of_exchanges = {topic for (_, _, kind), topic in config.outputs.items() if kind == "exchanges"}
        self._streams: dict[StreamId, _Stream] = {}
        self._failovers: set[object] = set()  # whose `end` is still to come

    def add(self, record: TopicRecord) -> PartialLine | None:
        if record.topic in self._of_exchanges:
            return PartialLine("responses", None, (record.value or b"") + b"\n")
        cause = self._cause(record)
        envelope = self._envelope(record, cause.topic if cause else record.topic)
        label = read_label(record.headers)
        if cause:
            return self._dead_letter(record, envelope, label, cause)
        attempt = record.key, envelope.attempt, envelope.call.id
        if envelope.kind == "failover":
            self._failovers.add(attempt)
            label = None  # The line that it was sent as has its request already.
        elif envelope.kind == "end" and attempt in self._failovers:
            self._failovers.remove(attempt)
            return None
        if envelope.kind not in ("chunk", "end"):
            exchange = _exchange(record, envelope, label, set(envelope.losses))
            _set_body(exchange, envelope, record)
            if label and record.topic not in self._config.inputs:  # These are for an executor, not for a sent file.
                exchange.context, exchange.stream = None, exchange.stream or None
            side: Side = "requests" if envelope.is_request else "responses"
            return PartialLine(side, label, exchange.to_line(), self._target(record, envelope))

        identity = _stream_id(record, envelope)
        if identity not in self._streams:
            self._streams[identity] = _Stream(record, envelope)
        stream = self._streams[identity]
        stream.label = stream.label or label
        stream.losses.update(envelope.losses)
        if envelope.kind == "chunk":
            stream.chunks.append(embedded_body(record.value))
            return None
        stream.outcome = envelope.outcome
        return self._stream_part(self._streams.pop(identity))

    def place_in_stream(self, record: TopicRecord) -> tuple[StreamId, Envelope] | None:
        """None for a record that is a line by itself."""
        envelope = self._envelope(record, record.topic)
        is_of_stream = envelope.kind in ("chunk", "end") and not self._cause(record)
        return (_stream_id(record, envelope), envelope) if is_of_stream else None

    def unfinished(self) -> Iterator[PartialLine]:
        """The streams whose `end` has not been read, as far as they go."""
        while self._streams:
            stream = self._streams.pop(next(iter(self._streams)))
            stream.outcome = "open"
            yield self._stream_part(stream)

    def _stream_part(self, stream: _Stream) -> PartialLine:
        exchange = _exchange(stream.first, stream.envelope, stream.label, stream.losses)
        exchange.answer.chunks = stream.chunks
        if stream.outcome not in (None, "complete"):
            exchange.log.members["outcome"] = stream.outcome
        return PartialLine("responses", stream.label, exchange.to_line(), self._target(stream.first, stream.envelope))

    def _target(self, record: TopicRecord, envelope: Envelope) -> str:
        return "" if record.topic in self._config.inputs else envelope.format or ""

    def _cause(self, record: TopicRecord) -> DeadLetter | None:
        try:
            return DeadLetter.from_headers(record.headers) if record.topic == self._config.dead_letters_topic else None
        except ReportError:
            return None

    def _envelope(self, record: TopicRecord, topic: str) -> Envelope:
        input_topic = self._config.inputs.get(topic)
        side: Side = input_topic.side if input_topic else "responses"
        try:
            return read_envelope(
                record.headers, side, input_topic.defaults if input_topic else None, self._config.providers
            )
        except ContractError:  # Such a record is just what someone may be looking for.
            named = (last_header(record.headers, FORMAT) or b"").decode(errors="backslashreplace")
            return Envelope("request" if side == "requests" else "response", named)

    def _dead_letter(
        self, record: TopicRecord, envelope: Envelope, label: Label | None, cause: DeadLetter
    ) -> PartialLine:
        exchange = _exchange(record, envelope, label, set())
        exchange.log.members["dead_letter"] = cause
        if not cause.omitted:
            _set_body(exchange, envelope, record)
        return PartialLine("responses", None, exchange.to_line())


def _stream_id(record: TopicRecord, envelope: Envelope) -> StreamId:
    return record.topic, record.partition, record.key, envelope.attempt, envelope.call.branch, envelope.call.id


def _exchange(record: TopicRecord, envelope: Envelope, label: Label | None, losses: set[str]) -> Exchange:
    members: dict[str, Any] = {}
    if label:
        members |= label.members
    elif record.key:
        members["id"] = record.key.decode(errors="backslashreplace")
    if losses:
        members["loss_codes"] = sorted(losses)
    return Exchange(
        format=envelope.format or "",
        operation=envelope.operation,
        model=envelope.model,
        stream=envelope.stream,
        context=envelope.context,
        log=LogFacts(members),
    )


def _set_body(exchange: Exchange, envelope: Envelope, record: TopicRecord) -> None:
    if envelope.kind == "failover":  # Its llm-format is the provider's, and its value the caller's request.
        exchange.log.members["failover"] = True
        with suppress(TranslationError):
            exchange.format = read_context(envelope.context or "")[0].format
    if envelope.is_request:
        exchange.request = embedded_body(record.value)
    elif envelope.kind in ("chunk", "end"):
        exchange.answer.chunks = [embedded_body(record.value)] if envelope.kind == "chunk" else []
    else:
        exchange.answer.body = embedded_body(record.value)
        # In a log only the status tells an error from a response.
        exchange.answer.status = envelope.status or (500 if envelope.kind == "error" else None)
        exchange.answer.retry_after = envelope.retry_after


def embedded_body(value: bytes | None) -> msgspec.Raw | str:
    """JSON is put on one line and otherwise left as it is. Anything else becomes a string."""
    value = value or b""
    try:
        return msgspec.Raw(msgspec.json.format(value.decode(), indent=-1))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return value.decode(errors="backslashreplace")
