"""The members of a tool's declaration that every format has in some place."""

from typing import Final

from milena.ir.model import FunctionTool, Json, WebSearch
from milena.ir.wire.reading import need, take

_PLACES: Final = ("city", "region", "country", "timezone")


def read_function(source: Json, schema_member: str, path: str) -> FunctionTool:
    """The caller sets the tool's path and remainder, since most formats wrap these members."""
    return FunctionTool(
        need(source, "name", str, path),
        take(source, "description", str, path),
        take(source, schema_member, dict, path),
        take(source, "strict", bool, path),
    )


def write_function(tool: FunctionTool, schema_member: str) -> Json:
    out: Json = {"name": tool.name}
    if tool.description is not None:
        out["description"] = tool.description
    if tool.schema is not None:
        out[schema_member] = tool.schema
    if tool.strict is not None:
        out["strict"] = tool.strict
    return out


def take_location(holder: object, search: WebSearch) -> None:
    if type(holder) is dict:
        search.location = {key: holder.pop(key) for key in _PLACES if type(holder.get(key)) is str} or None
