"""Tools and tool choice. One entry of `tools` can hold many tools, so each remembers its entry."""

from typing import Final

from milena.ir.model import (
    FunctionTool,
    HostedKind,
    HostedTool,
    Json,
    McpServer,
    Raw,
    Request,
    Tool,
    ToolChoice,
    WebSearch,
)
from milena.ir.profiles.rules import Rules
from milena.ir.wire.gemini_spelling import put_listed, take_listed
from milena.ir.wire.google import CALLING_MODES, calling_mode, makes_images
from milena.ir.wire.reading import leave, need, object_at, spell, take, take_objects, take_strings, take_usual
from milena.ir.wire.tools import headers_with_token, take_headers
from milena.ir.wire.writing import present, put, raw_data, restore, spelled

_HOSTED: Final[dict[HostedKind, str]] = {"code_execution": "codeExecution", "web_fetch": "urlContext"}
_MODES: Final = {word.upper(): mode for word, mode in CALLING_MODES.items()}
# Clients that are built on protobuf write numbers. Higher ones differ between the Gemini API and Vertex.
_MODES.update({"MODE_UNSPECIFIED": "auto", "1": "auto", "2": "required", "3": "none"})


def take_tools(body: Json, request: Request) -> None:
    for index, (entry, path) in enumerate(take_listed(body, "tools", "request", request)):
        tools: list[Tool] = [_read_function(*each) for each in take_objects(entry, "functionDeclarations", path)]
        if (search := take(entry, "googleSearch", dict, path)) is not None:
            tools.append(WebSearch(path=f"{path}.googleSearch", rest=search or None))
        for kind, member in _HOSTED.items():
            if (options := take(entry, member, dict, path)) is not None:
                tools.append(HostedTool(kind, path=f"{path}.{member}", rest=options or None))
        tools += [_read_server(*each) for each in take_objects(entry, "mcpServers", path)]
        tools += [Raw("gemini", {key: value}, "hosted-tool", path=f"{path}.{key}") for key, value in entry.items()]
        for tool in tools or [Raw("gemini", {}, path=path)]:
            spell(tool, "entry", str(index))
            request.tools.append(tool)


def _read_function(item: Json, path: str) -> FunctionTool:
    tool = FunctionTool(need(item, "name", str, path), take(item, "description", str, path), path=path)
    tool.schema = take(item, "parametersJsonSchema", dict, path)
    if tool.schema is None and item.get("parameters") is not None:
        tool.schema, tool.openapi = take(item, "parameters", dict, path), True
        spell(tool, "schema", "parameters")
    tool.rest = item or None
    return tool


def _read_server(item: Json, path: str) -> McpServer:
    transport, place = need(item, "streamableHttpTransport", dict, path), f"{path}.streamableHttpTransport"
    server = McpServer(need(item, "name", str, path), need(transport, "url", str, place), path=path)
    take_headers(transport, server, place)
    leave(item, "streamableHttpTransport", transport)
    server.rest = item or None
    return server


def take_choice(body: Json) -> ToolChoice | None:
    config, path = object_at(body, "toolConfig"), "request.toolConfig.functionCallingConfig"
    given = object_at(config, "functionCallingConfig")
    mode = _MODES.get(str(given.get("mode") or "AUTO").upper())
    if not given or mode is None:
        return None
    del body["toolConfig"]["functionCallingConfig"]
    leave(body, "toolConfig", body.pop("toolConfig"))
    choice = ToolChoice(mode, take_strings(given, "allowedFunctionNames", path), path=path)
    if type(given.get("mode")) is int and given["mode"]:
        spell(choice, "number", str(given.pop("mode")))
    else:
        take_usual(given, "mode", calling_mode(choice).upper(), choice)
    choice.rest = given or None
    return choice


def add_tools(out: Json, request: Request, own: bool, rules: Rules) -> None:
    entries: dict[str, Json] = {}
    for tool in request.tools:
        if not makes_images(tool):  # That is a setting here.
            _add_tool(entries.setdefault(spelled(tool, "entry", own) or type(tool).__name__, {}), tool, own)
    put_listed(out, "tools", list(entries.values()), request, own)
    # The Gemini API refuses hosted tools beside functions without this flag, and Vertex refuses the flag.
    if rules.hosted_tools_flag and not own and "FunctionTool" in entries and len(entries) > 1:
        put(out, "toolConfig.includeServerSideToolInvocations", True)
    if choice := request.tool_choice:
        written = present(mode=calling_mode(choice).upper(), allowedFunctionNames=choice.names)
        if (number := spelled(choice, "number", own)) and number.isdecimal() and _MODES.get(number) == choice.mode:
            written["mode"] = int(number)
        put(out, "toolConfig.functionCallingConfig", restore(written, choice, own))


def _add_tool(entry: Json, tool: Tool, own: bool) -> None:
    if type(tool) is FunctionTool:
        written = present(name=tool.name, description=tool.description)
        if tool.schema is not None:  # `parameters` refuses every keyword that is not in its subset of OpenAPI.
            written["parameters" if tool.openapi else "parametersJsonSchema"] = tool.schema
        entry.setdefault("functionDeclarations", []).append(restore(written, tool, own))
    elif type(tool) is WebSearch:
        entry["googleSearch"] = restore({}, tool, own)
    elif type(tool) is HostedTool and tool.kind in _HOSTED:
        entry[_HOSTED[tool.kind]] = restore({}, tool, own)
    elif type(tool) is McpServer:
        transport = present(url=tool.url, headers=headers_with_token(tool))
        written = {"name": tool.name, "streamableHttpTransport": transport}
        entry.setdefault("mcpServers", []).append(restore(written, tool, own))
    else:
        entry |= raw_data(tool, "gemini")
