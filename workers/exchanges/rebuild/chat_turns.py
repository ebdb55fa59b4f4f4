"""Chat's turns and tools as data sets and tracers bend them, put back into the shape that OpenAI takes.

Hugging Face's chat templates want a call's arguments as an object and need no ids, and many data sets keep tools flat
or as JSON text. The core passes a body on unchanged to its own format, so these are mended as the row is read.
"""

from typing import Any

import msgspec

from milena.ir.model import Json
from milena.workers.exchanges.exchange import as_list, as_object
from milena.workers.exchanges.json_text import parse


def has_chat_calls(turns: list[Any]) -> bool:
    return any(turn.get("tool_calls") or turn.get("role") == "tool" for turn in map(as_object, turns))


def has_flat_tools(tools: Any) -> bool:
    """Anthropic's tools are flat too, but they have `input_schema` where these have `parameters`."""
    return any("name" in tool and "parameters" in tool for tool in map(as_object, as_list(tools)))


def with_parsed_tools(request: Json) -> Json:
    tools = request.get("tools")
    if not isinstance(tools, str):
        return request
    others = {name: value for name, value in request.items() if name != "tools"}
    listed = parse(tools, "tools") if tools.strip() else None
    return others | {"tools": listed} if listed else others


def mended(request: Json) -> Json:
    """The same request with nested tools, arguments as text, and an id on every call and result."""
    request = dict(with_parsed_tools(request))
    if isinstance(request.get("tools"), list):
        request["tools"] = [_nested_tool(tool) for tool in request["tools"]]
    if isinstance(request.get("messages"), list):
        request["messages"] = _paired(request["messages"])
    return request


def _nested_tool(tool: Any) -> Any:
    if not isinstance(tool, dict) or "name" not in tool or tool.get("type", "function") != "function":
        return tool
    function = {name: value for name, value in tool.items() if name not in ("type", "input_schema")}
    if "input_schema" in tool:
        function["parameters"] = tool["input_schema"]
    if isinstance(function.get("parameters"), str):
        function["parameters"] = parse(function["parameters"], "tools.parameters")
    return {"type": "function", "function": function}


def nested_call(call: Any) -> Any:
    """A call may be flat, with `arguments` or LangChain's `args`."""
    if not isinstance(call, dict) or "custom" in call:
        return call
    if isinstance(call.get("function"), dict):
        function = call["function"]
        call = {name: value for name, value in call.items() if name != "index"}  # left by a stream, and echoed
    elif "name" in call:
        function = {"name": call["name"], "arguments": call.get("arguments", call.get("args"))}
        call = {"id": call["id"]} if call.get("id") else {}
    else:
        return call
    return call | {"type": "function", "function": function | {"arguments": arguments_text(function.get("arguments"))}}


def arguments_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else msgspec.json.encode(arguments or {}).decode()


def _paired(turns: list[Any]) -> list[Any]:
    """A result with no id answers the first waiting call of its name, or else the first waiting call."""
    paired = []
    waiting: list[Json] = []
    for position, turn in enumerate(turns):
        if calls := as_list(as_object(turn).get("tool_calls")):
            calls = [_with_id(nested_call(call), f"call_{position}_{number}") for number, call in enumerate(calls)]
            waiting = [call for call in calls if isinstance(call, dict)]
            turn = turn | {"tool_calls": calls}
        elif as_object(turn).get("role") == "tool":
            turn = _answering(turn, waiting)
        paired.append(turn)
    return paired


def _with_id(call: Any, made_up: str) -> Any:
    return call | {"id": made_up} if isinstance(call, dict) and not call.get("id") else call


def _answering(result: Json, waiting: list[Json]) -> Json:
    content = result.get("content")
    is_parts = isinstance(content, list) and all("type" in as_object(part) for part in content)
    if not (is_parts or isinstance(content, str | msgspec.Raw | None)):
        result = result | {"content": msgspec.json.encode(content).decode()}
    if call_id := result.get("tool_call_id"):
        others = [call for call in waiting if call["id"] != call_id]
        waiting[:] = others if len(others) < len(waiting) else waiting[1:]  # An id of no call still takes its turn.
        return result
    if not waiting:
        return result
    named = (call for call in waiting if as_object(call.get("function")).get("name") == result.get("name"))
    call = next(named, waiting[0])
    waiting.remove(call)
    return {name: value for name, value in result.items() if name != "name"} | {"tool_call_id": call["id"]}
