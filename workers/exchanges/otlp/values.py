"""The values and ids of a span or a log event, in OTLP's JSON or as the SDK's console prints them."""

from typing import Any

from milena.ir.model import Json
from milena.workers.exchanges.exchange import as_list, as_number, as_object, as_text


def attributes_of(given: Any) -> Json:
    if isinstance(given, dict):
        return given
    pairs = map(as_object, as_list(given))
    return {str(pair.get("key")): value_of(pair.get("value")) for pair in pairs}


def value_of(typed: Any) -> Any:
    """OTLP wraps each value in a member that names its type."""
    kind, value = next(iter(as_object(typed).items()), ("", None))
    if kind.startswith("array"):
        return [value_of(item) for item in as_list(as_object(value).get("values"))]
    if kind.startswith("kvlist"):
        return attributes_of(as_list(as_object(value).get("values")))
    if kind.startswith("int") and isinstance(value, str):
        return int(value) if value.removeprefix("-").isdecimal() and len(value) <= 20 else as_number(value)
    return value


def ids_of(record: Json) -> tuple[str, str]:
    """Those of its trace and its span. Either is empty if there is none."""
    ids = record | as_object(record.get("context"))
    given = (as_text(ids.get(f"{kind}Id") or ids.get(f"{kind}_id")) or "" for kind in ("trace", "span"))
    trace, span = (each.removeprefix("0x") for each in given)
    return trace, span
