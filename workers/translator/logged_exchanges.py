"""Translates the records of a route's `logs`: calls that a gateway or a collector has logged, with no headers or key.

The readers of logs take each record apart, so a topic may hold whatever one record of a file may. Each call becomes
one line of the exchange log for each target. That needs no state, and goes into the outbox like any other output, so it
is committed exactly once with the record's offset.

A call that fails is a dead letter of its own, which holds that call alone. So a replay repeats none of its neighbours.
"""

import io
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from milena.ir import Loss, Options, Translator
from milena.ir.exceptions import LIBRARY_OPTIONS
from milena.ir.losses.report import loss_codes
from milena.ir.native import replace
from milena.topics.config.model import InputTopic, Target
from milena.topics.contract import FORMAT, LOSSES, Header
from milena.topics.exceptions import SetupError
from milena.topics.kafka.records import NO_HEADERS, FetchedRecord
from milena.workers.calls.accounting import Translated
from milena.workers.calls.record_errors import REASONS, RecordError
from milena.workers.exchanges.convert import Converter, Translation, model_named
from milena.workers.exchanges.exceptions import UNUSABLE, Problem, Rejected, Vocabulary, problem_of
from milena.workers.exchanges.exchange import REJECTION_MEMBER, Exchange
from milena.workers.exchanges.otlp import protobuf
from milena.workers.exchanges.readers import origin_in
from milena.workers.exchanges.reading import parse_record, read_call, split_calls
from milena.workers.extras import import_extra
from milena.workers.monitoring.series import OTHER
from milena.workers.translator.publisher import Publisher
from milena.workers.translator.routing import InputRecord

KIND = "exchange"

_FRAMING_BYTES = 5  # a zero, and the schema's id in the registry
_NOT_JSON = "the value is neither JSON nor OTLP; Avro and other Protobuf are not read, so have the producer write JSON"
_REASON_FOR = {"unknown-envelope": "unknown-format", "invalid-encoding": "invalid-json"}
_ROUTES_WORDS = Vocabulary(LIBRARY_OPTIONS._replace(format="the llm-format header"), "`fields`", "the route's fields")


def translate_logged(publisher: Publisher, received: InputRecord, topic: InputTopic) -> None:
    record = received.record
    if received.problem:
        _reject(publisher, record, received.problem)
        return
    try:
        texts = _json_records(record.value or b"")
    except RecordError as problem:
        _reject(publisher, record, problem)
        return
    if not texts:
        publisher.count(record, OTHER, None, None).clean += 1
    fields = publisher.config.route(topic.route).fields
    for text in texts:
        for own_text, item in _calls(text, record.offset, received.envelope.format, fields):
            is_whole = own_text is text and len(texts) == 1
            alone = record if is_whole else _with_value(record, own_text)
            if isinstance(item, Exchange):
                _translate_call(publisher, replace(received, record=alone), item, received.envelope.to or topic.to)
            elif item.skipped:
                publisher.count(alone, OTHER, None, None).clean += 1
            else:
                code = _REASON_FOR.get(item.code, item.code)
                _reject(publisher, alone, RecordError(code if code in REASONS else "invalid-shape", item.cause))


def _calls(
    text: str, offset: int, source: str | None, fields: Mapping[str, str]
) -> Iterator[tuple[str, Exchange | Problem]]:
    """Each call of a record, after a text that holds it alone."""
    try:
        value = parse_record(text)
        value.pop(REJECTION_MEMBER, None)
        calls = split_calls(text, value, fields)
    except UNUSABLE as error:
        yield text, problem_of(error, _ROUTES_WORDS)
        return
    for own_text, call in calls:
        try:
            yield own_text, read_call(call, offset, source, fields)
        except UNUSABLE as error:
            problem = problem_of(error, _ROUTES_WORDS)
            if not problem.skipped and (span := origin_in(call).get("span_id")):
                problem.cause = f"span {span[:64]}: {problem.cause}"
            yield own_text, problem


def _json_records(value: bytes) -> list[str]:
    """None for a tombstone, and several for a producer that writes a list of records."""
    if value.startswith(b"\n") and protobuf.START.match(value):
        return [_as_otlp_json(value)]
    if value.startswith(b"\0"):
        value = value[_FRAMING_BYTES:]
    try:
        text = value.decode("utf-8-sig").strip()
        if text.startswith("["):
            return [bytes(each).decode() for each in msgspec.json.decode(text, type=list[msgspec.Raw])]
    except (ValueError, RecursionError):
        raise RecordError("invalid-json", _NOT_JSON) from None
    if text and not text.startswith(("{", '"')):
        raise RecordError("invalid-json", _NOT_JSON)
    return [text] if text else []


def _as_otlp_json(value: bytes) -> str:
    """One document, so that the log events of a call stay together."""
    try:
        import_extra(protobuf.MODULE, protobuf.EXTRA)
        listed = list(protobuf.decode(io.BytesIO(value).read))
    except (SetupError, Rejected) as error:
        raise RecordError("invalid-json", f"the value cannot be read as OTLP's protobuf: {error}") from None
    return msgspec.json.encode({"resourceSpans": [{"scopeSpans": [{"spans": listed}]}]}).decode()


def _with_value(record: FetchedRecord, text: str) -> FetchedRecord:
    return FetchedRecord(record.offset, record.timestamp, record.key, text.encode(), record.packed_headers)


def _translate_call(publisher: Publisher, received: InputRecord, exchange: Exchange, targets: Sequence[str]) -> None:
    translations: list[Translation] = []

    def translate(target: str) -> Translated:
        translations.append(_send(publisher, received, exchange, target))
        return Translated(target, translations[-1].losses)

    problems = publisher.translate_each(received, KIND, exchange.format, targets, translate)
    publisher.dead_letters(received.record, problems, len(targets))
    if translations:  # The provider answered once, however many targets there are.
        model = model_named([exchange.answer.body, exchange.answer.chunks, exchange.request]) or exchange.model
        publisher.outbox.stats.tokens(publisher.route, model, translations[-1].usage)


def _send(publisher: Publisher, received: InputRecord, exchange: Exchange, target: str) -> Translation:
    if exchange.training:
        raise RecordError("invalid-shape", "workers do not take fine-tuning lines; use `milena translate`")
    publisher.check_room(topic := publisher.output_topic(target, "exchanges"), None, None, NO_HEADERS)
    translation = _RouteConverter(publisher, target).translate(exchange, target)
    headers = [*received.envelope.passed_on(), *_headers(target, translation.losses)]
    publisher.send(topic, received.own_key, translation.exchange.to_line().rstrip(b"\n"), headers)
    return translation


def _headers(target: str, losses: Sequence[Loss]) -> Iterator[Header]:
    yield FORMAT, target.encode()
    if losses:
        yield LOSSES, ",".join(loss_codes(losses)).encode()


class _RouteConverter(Converter):
    """Takes its translators from the worker, which has made them with the route's options."""

    def __init__(self, publisher: Publisher, target: str) -> None:
        route = publisher.config.route(publisher.route)
        super().__init__(Options(profile=route.targets.get(target, Target()).profile or route.profile))
        self._publisher = publisher

    def translator(self, source: str, target: str, training: bool = False) -> Translator:
        return self._publisher.translator(source, target)


def _reject(publisher: Publisher, record: FetchedRecord, problem: RecordError) -> None:
    publisher.count(record, KIND, None, None).rejected += 1
    publisher.dead_letter(record, problem)
