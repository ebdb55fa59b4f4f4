"""Builds a request in the IR, turn by turn, for a log that has its own words for a conversation."""

from typing import Any

import msgspec

from milena.ir.jsonio import dump
from milena.ir.model import (
    Document,
    FunctionTool,
    Json,
    Message,
    Part,
    Raw,
    Request,
    Role,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from milena.workers.exchanges.exceptions import Rejected
from milena.workers.exchanges.exchange import as_list, as_object, as_text
from milena.workers.exchanges.json_text import decoded, parse
from milena.workers.exchanges.rebuild.chat_turns import arguments_text
from milena.workers.exchanges.rebuild.sdk_values import as_on_the_wire
from milena.workers.exchanges.recognition import IR_MARK

_SCHEMA_MEMBERS = ("parameters", "input_schema", "inputSchema", "parameters_json_schema", "parametersJsonSchema")


def ir_body(kind: str, document: Document) -> Json:
    """The document as a body of the format `ir`."""
    return {IR_MARK: 1, kind: parse(dump(document), kind)}


def text_of(value: Any) -> str:
    """Text as it is, and any other value as its JSON."""
    if isinstance(value, msgspec.Raw) and bytes(value).startswith(b'"'):
        raise Rejected("invalid-encoding", "the text holds half of a UTF-16 surrogate pair")
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


class Conversation:
    """Each `path` names the place in the log, for losses. Calls that have no id are paired by their order."""

    def __init__(self) -> None:
        self.request = Request([], [], path="request")
        self._waiting: list[str] = []
        self._calls = 0

    def add(self, role: Role, parts: list[Part], path: str) -> Message:
        message = Message(role, parts, path=path)
        opens = role in ("system", "developer") and not self.request.messages
        (self.request.system if opens else self.request.messages).append(message)
        return message

    def say(self, role: Role, text: Any, path: str) -> None:
        """Add a turn of only text, unless it is empty."""
        if text not in (None, ""):
            self.add(role, [Text(text_of(text), path=path)], path)

    def call(self, call: Any, path: str) -> ToolCall:
        """From an object with `name`, `arguments` and perhaps `id`."""
        name = as_text(as_object(call).get("name"))
        if name is None:
            raise Rejected("invalid-shape", f"{path}: expected a call, as an object with a name and arguments")
        self._calls += 1
        call_id = as_text(call.get("id")) or f"call_{self._calls}"
        self._waiting.append(call_id)
        return ToolCall(call_id, name, arguments_text(call.get("arguments")), path=path)

    @property
    def waiting_calls(self) -> int:
        return len(self._waiting)

    def result(self, parts: list[Part], path: str, call_id: str | None = None) -> ToolResult:
        call_id = call_id or next(iter(self._waiting), "")
        if call_id in self._waiting:
            self._waiting.remove(call_id)
        return ToolResult(call_id, parts, path=path)

    def offer(self, tools: Any, path: str) -> None:
        """Function tools in any provider's shape, as a list or as its JSON text."""
        tools = parse(tools, path) if isinstance(tools, str) and tools.strip() else tools
        if not isinstance(tools or [], list):
            raise Rejected("invalid-shape", f"{path}: expected a list of tools")
        self.request.tools = [
            _tool(tool, f"{path}.{position}")
            for position, entry in enumerate(as_object(decoded(entry)) for entry in tools or [])
            for tool in as_list(entry.get("function_declarations") or entry.get("functionDeclarations")) or [entry]
        ]

    def body(self) -> Json:
        return ir_body("request", self.request)


def _tool(entry: Any, path: str) -> Tool:
    entry = as_object(entry)
    tool = as_object(entry.get("function") or entry.get("toolSpec")) or entry
    name = as_text(tool.get("name"))
    schema = decoded(next(filter(None, map(tool.get, _SCHEMA_MEMBERS)), None))
    is_function = entry.get("type") in (None, "function") or schema is not None
    if name is None or not is_function:
        return Raw("ir", entry, "hosted-tool", path=path)
    has_other_schema = any("properties" in as_object(decoded(value)) for value in tool.values())
    if not isinstance(schema, dict) and (schema is not None or has_other_schema):
        raise Rejected("not-replayable", f"{path}: this tool's schema is cut off, or where Milena does not read it")
    schema = as_object(as_object(schema).get("json") if "toolSpec" in entry else schema)
    is_googles = str(schema.get("type")) == "OBJECT"
    schema = as_on_the_wire(schema) if is_googles else schema
    return FunctionTool(name, as_text(tool.get("description")), schema or None, openapi=is_googles, path=path)
