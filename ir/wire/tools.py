"""The members of a tool's declaration that every format has in some place."""

from typing import Final

from milena.ir.model import FunctionTool, Json, McpServer, WebSearch
from milena.ir.wire.reading import need, spell, take, take_filled, wrong_shape

_BEARER: Final = "Bearer "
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
    if tool.deferred is not None:
        out["defer_loading"] = tool.deferred
    return out


def take_location(holder: object, search: WebSearch) -> None:
    if type(holder) is dict:
        search.location = {key: holder.pop(key) for key in _PLACES if type(holder.get(key)) is str} or None


def take_headers(source: Json, server: McpServer, path: str) -> None:
    """A lone bearer token is kept apart from other headers, since it is all that Anthropic can send."""
    headers = take_filled(source, "headers", dict, path)
    for name, value in (headers or {}).items():
        if type(value) is not str:
            raise wrong_shape(f"{path}.headers.{name}", str, value)
    if (
        headers
        and headers.keys() == {"Authorization"}
        and headers["Authorization"].startswith(_BEARER)
        and server.token is None
    ):
        server.token = headers["Authorization"].removeprefix(_BEARER)
        spell(server, "token", "headers")
    else:
        server.headers = headers


def headers_with_token(server: McpServer) -> dict[str, str] | None:
    if server.token is None:
        return server.headers
    return {**(server.headers or {}), "Authorization": _BEARER + server.token}
