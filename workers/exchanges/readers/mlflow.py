"""MLflow's traces, alone or as its search lists them. A trace holds many spans, whose attributes are JSON text."""

import re
from collections.abc import Iterator
from typing import Any

from milena.ir.model import Json
from milena.workers.exchanges.exceptions import Skipped
from milena.workers.exchanges.exchange import Exchange, as_list, as_object, as_text
from milena.workers.exchanges.json_text import parse, parsed
from milena.workers.exchanges.readers.base import NOT_A_CALL, Fetch, Reader
from milena.workers.exchanges.rebuild import langchain
from milena.workers.exchanges.rebuild.answers import AnswerFacts, set_answer
from milena.workers.exchanges.rebuild.endings import BROKEN_OFF
from milena.workers.exchanges.rebuild.failures import set_failure
from milena.workers.exchanges.rebuild.requests import logged_request
from milena.workers.exchanges.rebuild.usage import usage_at

_HOLDS_CALLS = "milena_holds_calls"  # on a span that only repeats those within it
_UNREAD_STREAM = re.compile(r"<[\w.]+ object .*at 0x[0-9a-f]+>")
_USAGE = ("input_tokens", "output_tokens", "cache_read_input_tokens", "reasoning_tokens")


def _is_trace(record: Json) -> bool:
    return "info" in record and "spans" in as_object(record.get("data"))


def _is_page(record: Json) -> bool:
    """What `mlflow traces search --output json` prints."""
    return isinstance(record.get("traces"), list) and "next_page_token" in record


def _is_row(record: Json) -> bool:
    """A row of `search_traces()`. Its `request` and `response` are only the root span's."""
    return record.keys() >= {"trace_id", "trace", "trace_metadata"}


def _matches(record: Json) -> bool:
    attributes = as_object(record.get("attributes"))
    is_span = "mlflow.spanType" in attributes or "mlflow.traceRequestId" in attributes
    return is_span or _is_trace(record) or _is_page(record) or _is_row(record)


def _split(record: Json) -> Iterator[Json] | None:
    if _is_page(record):
        return (span for trace in record["traces"] for span in _spans(as_object(trace)))
    if _is_row(record):
        trace = record["trace"]
        return _spans(as_object(parse(trace, "trace") if isinstance(trace, str) else trace))
    return _spans(record) if _is_trace(record) else None


def _spans(trace: Json) -> Iterator[Json]:
    """Google's SDK, and a framework around any SDK, give a call a span around its own. The innermost is the call."""
    spans = [as_object(span) for span in as_list(as_object(trace.get("data")).get("spans"))]
    parents = {_id_of(span): as_text(span.get("parent_span_id") or span.get("parent_id")) for span in spans}
    outer: set[str] = set()
    for span in filter(_is_call, spans):
        parent = parents[_id_of(span)]
        while parent and parent not in outer:
            outer.add(parent)
            parent = parents.get(parent)
    about = {"trace_info": trace.get("info")}  # for origins.py
    for span in spans:
        if _id_of(span) in outer:
            yield span | {_HOLDS_CALLS: True}
        else:
            yield span | about if _is_call(span) else span


def _id_of(span: Json) -> str:
    return str(span.get("span_id") or as_object(span.get("context")).get("span_id"))


def _is_call(span: Json) -> bool:
    return parsed(as_object(span.get("attributes")).get("mlflow.spanType")) in ("CHAT_MODEL", "LLM")


def _read(span: Json, fetch: Fetch) -> Exchange:
    def attribute(name: str) -> Any:
        """A text that is no JSON was cut off."""
        value = span["attributes"].get(name)
        return parse(value, name) if isinstance(value, str) and value.startswith(("{", "[", '"')) else parsed(value)

    if not _is_call(span):
        raise Skipped(NOT_A_CALL)
    if _HOLDS_CALLS in span:
        raise Skipped("a span around other calls, which only repeats them")
    model, inputs, words = (attribute(f"mlflow.{name}") for name in ("llm.model", "spanInputs", "message.format"))
    messages = _langchains_messages(inputs) if words == "langchain" else []
    parameters, metadata = (as_object(attribute(name)) for name in ("invocation_params", "metadata"))
    if messages:
        exchange = langchain.read_request(messages, parameters, metadata)
    else:
        exchange = logged_request(inputs, {"model": model}, words)
    exchange.id = f"{attribute('mlflow.traceRequestId') or span.get('trace_id')}-{_id_of(span)}"
    status = as_object(span.get("status"))
    if "ERROR" in str(status.get("code") or span.get("status_code")):
        exception = next((each for each in _events(span) if "exception.message" in each), {})
        message = status.get("message") or span.get("status_message") or exception.get("exception.message")
        set_failure(exchange, message, exception.get("exception.type"))
        return exchange
    counts = attribute("mlflow.chat.tokenUsage")
    usage = usage_at(counts, *_USAGE, written="cache_creation_input_tokens", total="total_tokens")
    facts = AnswerFacts(None, model, usage, _endings_in_chunks(span), as_object(inputs).get("stream") is True)
    _set_outputs(exchange, attribute("mlflow.spanOutputs"), facts, from_langchain=bool(messages))
    return exchange


def _langchains_messages(inputs: Any) -> list[Any]:
    """MLflow makes them Chat's. Where it cannot, as with a thought, it saves LangChain's list of conversations."""
    named = {"messages": inputs} if isinstance(inputs, list) else as_object(inputs)
    return langchain.conversation_in(named) or as_list(named.get("messages"))


def _events(span: Json) -> list[Json]:
    """The attributes of each."""
    return [as_object(as_object(event).get("attributes")) for event in as_list(span.get("events"))]


def _endings_in_chunks(span: Json) -> list[str]:
    """MLflow says `stop` of a Chat stream that never ended, and nothing of LangChain's. But it keeps their chunks."""
    events = _events(span)
    of_chat = [as_object(parsed(each.get("mlflow.chunk.value"))) for each in events]
    choices = [as_object(choice) for chunk in of_chat for choice in as_list(chunk.get("choices"))]
    of_langchain = [parsed(each["chunk"]) for each in events if "chunk" in each]
    if not choices and not of_langchain:
        return []
    endings = [choice["finish_reason"] for choice in choices if choice.get("finish_reason")]
    endings += [word for chunk in of_langchain for word in langchain.endings_in(chunk)]
    return endings or [BROKEN_OFF]


def _set_outputs(exchange: Exchange, outputs: Any, facts: AnswerFacts, from_langchain: bool) -> None:
    choices = [as_object(choice) for choice in as_list(as_object(outputs).get("choices"))]
    if isinstance(outputs, str) and _UNREAD_STREAM.fullmatch(outputs):
        exchange.answer.missing = "MLflow does not save this SDK's streams"
    elif langchain.is_result(outputs):
        langchain.set_result(exchange, outputs, facts)
    elif from_langchain and choices:
        facts.endings.append(choices[0].get("finish_reason"))
        langchain.set_messages(exchange, [choice.get("message") for choice in choices], facts)
    else:
        set_answer(exchange, outputs, facts)


READER = Reader("mlflow", _matches, _read, split=_split, is_trace=True)
