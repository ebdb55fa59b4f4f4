"""Phoenix's spans, from `get_spans` or as the rows of `get_spans_dataframe`. Each is made the span that it once was."""

from collections.abc import Iterator
from typing import Any

from milena.ir.model import Json
from milena.workers.exchanges.exceptions import Rejected
from milena.workers.exchanges.exchange import Exchange, as_object
from milena.workers.exchanges.json_text import decoded
from milena.workers.exchanges.readers import otel
from milena.workers.exchanges.readers.base import Fetch, Reader
from milena.workers.exchanges.rebuild.answers import is_whole_answer

_COLUMN = "attributes."
# Phoenix gathers numbered attributes into lists, and dotted ones into objects. These values were never taken apart.
_WHOLE_VALUES = (".value", ".invocation_parameters", ".json_schema", ".arguments", "metadata", "_schema")
_NUMBERED = ("llm.input_messages", "llm.output_messages", "llm.tools", "message.contents", "message.tool_calls")


def _matches(record: Json) -> bool:
    return "span_kind" in record and ("context.span_id" in record or "span_id" in as_object(record.get("context")))


def as_span(row: Json) -> Json:
    columns = {name.removeprefix(_COLUMN): cell for name, cell in row.items() if name.startswith(_COLUMN)}
    attributes = dict(_flattened("", as_object(decoded(row.get("attributes"))) | columns))
    if row["span_kind"] != "UNKNOWN" and "gen_ai.input.messages" not in attributes:
        attributes.setdefault("openinference.span.kind", row["span_kind"])
    context = {name: row.get(f"context.{name}") for name in ("trace_id", "span_id")} | as_object(row.get("context"))
    status = {"code": row.get("status_code"), "message": row.get("status_message")}
    kept = {name: row.get(name) for name in ("name", "start_time", "parent_id", "events")}
    return kept | {"context": context, "status": status, "attributes": attributes}


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    prefix = f"{name}." if name else ""
    if isinstance(value, dict) and not name.endswith(_WHOLE_VALUES):
        for member, inner in value.items():
            yield from _flattened(prefix + member, inner)
    elif isinstance(value, list) and name.endswith(_NUMBERED):
        for position, item in enumerate(value):
            yield from _flattened(f"{prefix}{position}", item)
    elif value is not None:
        yield name, value


def _read(row: Json, fetch: Fetch) -> Exchange:
    span = as_span(row)
    attributes = span["attributes"]
    unread = [name for name in _NUMBERED if isinstance(attributes.get(name), str)]
    if unread and not _has_whole_bodies(attributes):
        advice = "save the data frame as Parquet or JSON Lines"
        raise Rejected("invalid-json", f"attributes.{unread[0]}: this is Python's spelling; {advice}")
    return otel.READER.read(span, fetch)


def _has_whole_bodies(attributes: Json) -> bool:
    request, answer = (decoded(attributes.get(f"{side}.value")) for side in ("input", "output"))
    return "model" in as_object(request) and (answer is None or is_whole_answer(answer))


READER = Reader("phoenix", _matches, _read, is_trace=True)
