"""Whether a value is a request, a response or a chunk. The formats are asked, so a plug-in's bodies are known too."""

from functools import cache

from milena.ir import detect_operation, format_names
from milena.ir.format import BodyKind, Format
from milena.ir.formats import get_format
from milena.ir.model import Json
from milena.workers.exchanges.exchange import as_list, as_object

IR_MARK = "milena_ir"  # not imported, so that a run that never meets the IR does not load it


# The steps from a document of OTLP down to its spans and log events, each with its spellings.
SPAN_PATH = (
    ("resourceSpans", "resource_spans", "resourceLogs", "resource_logs"),
    ("scopeSpans", "scope_spans", "instrumentationLibrarySpans", "scopeLogs", "scope_logs"),
    ("spans", "logRecords", "log_records"),
)


@cache
def _formats() -> list[Format]:
    return [get_format(name) for name in format_names()]


def _known(body: Json, kind: BodyKind, apart_from: str | None = None) -> bool:
    """`apart_from` is a member that wrappers and data sets use too, and so is nothing to go by."""
    if apart_from in body:
        body = {name: value for name, value in body.items() if name != apart_from}
    return any(each.recognises(body, kind) for each in _formats())


def is_request(body: Json) -> bool:
    if "output" in body and _known(body, "response"):  # a Responses answer echoes members of its request
        return False
    input_is_a_prompt = len(body) == 1 or ("model" in body and "output" not in body)
    if _known(body, "request", apart_from=None if input_is_a_prompt else "input"):
        return True
    return "input" not in body and detect_operation(body, "request") is not None


def is_response(body: Json) -> bool:
    is_chat = _known(body, "response", apart_from="output" if "input" in body else None)
    return is_chat or detect_operation(body, "response") is not None


def is_error(body: object) -> bool:
    return isinstance(body, dict) and "message" in as_object(body.get("error")) and not is_response(body)


def is_chunk(value: Json) -> bool:
    """Whether this can only be part of a stream. A Gemini chunk cannot be told from a whole response."""
    if not _known(value, "chunk", apart_from="metadata"):
        return False
    has_delta = any("delta" in as_object(choice) for choice in as_list(value.get("choices")))
    is_marked = has_delta or value.get("object") == "chat.completion.chunk" or IR_MARK in value
    return is_marked or not (is_response(value) or is_request(value))


def opens_stream(chunk: Json) -> bool:
    return any(each.opens_stream(chunk) for each in _formats())
