"""The nulls with which Parquet fills a struct with the other rows' members. They survive an export to JSON Lines."""

import math
from typing import Any

from milena.workers.files.exchange import as_list, as_object

_NEVER_NULL_IN_A_SCHEMA = ("type", "enum", "items", "properties", "required")


def without_padding(value: Any) -> Any:
    """Without null members, and with the integers back that pandas made floats because their column had nulls."""
    if isinstance(value, dict):
        return {name: without_padding(member) for name, member in value.items() if not _is_null(member)}
    if isinstance(value, list):
        return [without_padding(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def has_padded_tools(request: Any) -> bool:
    """Whether a tool's schema has a null where no valid schema has one."""
    for entry in map(as_object, as_list(as_object(request).get("tools"))):
        for tool in map(as_object, as_list(entry.get("functionDeclarations")) or [entry.get("function") or entry]):
            if _is_padded(tool.get("parameters") or tool.get("input_schema")):
                return True
    return False


def _is_padded(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    if any(schema.get(keyword, "") is None for keyword in _NEVER_NULL_IN_A_SCHEMA):
        return True
    members = as_object(schema.get("properties")).values()
    return any(member is None or _is_padded(member) for member in members) or _is_padded(schema.get("items"))


def has_padded_turns(turns: Any) -> bool:
    """Only the assistant makes calls, so on another turn the member comes from a struct's padding."""
    others = (turn for turn in map(as_object, as_list(turns)) if turn.get("role") != "assistant")
    return any("tool_calls" in turn and not as_list(turn["tool_calls"]) for turn in others)
