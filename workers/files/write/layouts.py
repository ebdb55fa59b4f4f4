"""What `--as` chooses: which parts of an exchange are translated, and the bytes that they become."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec

from milena.workers.files.batch.side_file import Entry
from milena.workers.files.convert import Answer, Converter, Translation, model_named
from milena.workers.files.exchange import Exchange, json_line
from milena.workers.files.read.containers.sse import write_sse
from milena.workers.files.read.sources import BATCHES, OWN_BATCH
from milena.workers.files.read.sources.base import Batch
from milena.workers.files.records import Rejected, Skipped
from milena.workers.files.write.training import training_line

_NAMED_EVENTS = ("anthropic", "openai-responses")


@dataclass(slots=True)
class Rendered:
    data: bytes
    translation: Translation
    is_error: bool = False  # belongs in a batch's separate error file


Layout = Callable[[Converter, Exchange, str], Rendered]


def log(converter: Converter, source: Exchange, target: str) -> Rendered:
    translation = converter.translate(source, target)
    return Rendered(translation.exchange.to_line(), translation)


def bodies(converter: Converter, source: Exchange, target: str) -> Rendered:
    _refuse_preferences(source)
    translation = converter.translate(source, target)
    exchange = translation.exchange
    present = (body for body in (exchange.request, exchange.response, exchange.chunks) if body is not None)
    return Rendered(b"".join(map(json_line, present)), translation)


def requests(converter: Converter, source: Exchange, target: str) -> Rendered:
    translation = converter.translate(_request_alone(source), target)
    return Rendered(json_line(translation.exchange.request), translation)


def responses(converter: Converter, source: Exchange, target: str) -> Rendered:
    translation = _translate_answer(converter, source, target, Answer.WHOLE)
    return Rendered(json_line(translation.exchange.response), translation)


def sse(converter: Converter, source: Exchange, target: str) -> Rendered:
    translation = _translate_answer(converter, source, target, Answer.STREAMED)
    exchange = translation.exchange
    return Rendered(write_sse(exchange, named_events=target in _NAMED_EVENTS), translation)


def fine_tuning(converter: Converter, source: Exchange, target: str) -> Rendered:
    line, translation = training_line(converter, source, target)
    return Rendered(json_line(line), translation)


def batch_request(batch: Batch, converter: Converter, source: Exchange, target: str) -> Rendered:
    """The body alone. Its id must differ from every other, so the line is finished where they all meet: the sink."""
    if source.training:
        raise Rejected("unsupported-layout", "a fine-tuning example ends on its answer; write it --as fine-tuning")
    alone = _request_alone(source)
    alone.stream = False if source.format == "ir" else None
    if isinstance(alone.request, dict) and source.format != "ir":
        alone.request = {
            name: value for name, value in alone.request.items() if name not in ("stream", "stream_options")
        }
    translation = converter.translate(alone, target)
    _check_model(batch, converter.policy.model, source, translation)
    return Rendered(bytes(translation.exchange.request), translation)


def batch_result(entry: Entry, converter: Converter, source: Exchange, as_log: bool) -> Rendered:
    """A provider's result, as the provider that the request was first written for would have given it."""
    answer = msgspec.structs.replace(
        source, id=entry.id, request=None, context=entry.context, model=source.model or entry.model, members={}
    )
    translation = converter.translate(answer, entry.format, Answer.WHOLE)
    exchange = translation.exchange
    batch = BATCHES.get(entry.envelope) or BATCHES.get(OWN_BATCH.get(entry.format, ""))
    if as_log or batch is None:
        return Rendered(exchange.to_line(), translation)
    exchange.key, exchange.request = entry.key, entry.request
    return Rendered(json_line(batch.result_line(exchange)), translation, batch.errors_apart and exchange.failed)


LAYOUTS: dict[str, Layout] = {
    "log": log,
    "bodies": bodies,
    "requests": requests,
    "responses": responses,
    "sse": sse,
    "fine-tuning": fine_tuning,
}


def _request_alone(source: Exchange) -> Exchange:
    if source.request is None:
        raise Skipped("no request")
    _refuse_preferences(source)
    return msgspec.structs.replace(source, response=None, chunks=None)


def _translate_answer(converter: Converter, source: Exchange, target: str, answer: Answer) -> Translation:
    """The request is not written, so its losses do not count and it renames nothing."""
    if not source.answered:
        raise Skipped("no answer")
    model = source.model or model_named(source.request)
    return converter.translate(msgspec.structs.replace(source, request=None, model=model), target, answer)


def _refuse_preferences(source: Exchange) -> None:
    if source.non_preferred is not None:
        raise Rejected("unsupported-layout", "a pair of preferences has two endings; write it --as fine-tuning")


def _check_model(
    batch: Batch, chosen: str | Mapping[str, str] | None, source: Exchange, translation: Translation
) -> None:
    """A batch is refused hours after it was sent. Another provider's model name is caught here instead."""
    model = translation.model
    if batch.own_models is None or isinstance(chosen, str) or (chosen and model in chosen.values()):
        return
    same_provider = OWN_BATCH.get(source.format) == OWN_BATCH[translation.exchange.format]
    if not model or not (same_provider or batch.own_models.match(model)):
        named = f"model {model[:100]!r} is not this provider's" if model else "the request names no model"
        raise Rejected("model-unmapped", f"{named}; choose one with --model NAME or --model FROM=TO")
