"""Tools and tool choice."""

from typing import Final

from milena.ir.model import CustomTool, FunctionTool, Json, Namespace, Raw, Request, Tool, ToolChoice, WebSearch
from milena.ir.wire.openai.members import kinds_of_tools, take_grammar
from milena.ir.wire.reading import leave, need, take, take_objects, take_strings, take_usual
from milena.ir.wire.tools import read_function, take_location, write_function
from milena.ir.wire.writing import present, raw_data, restore, spelled

_NAMED: Final = ("function", "custom")


def read_tool(item: Json, path: str) -> Tool:
    kind = need(item, "type", str, path)
    tool: Tool
    if kind == "function":
        tool = read_function(item, "parameters", path)
    elif kind == "custom":
        tool = CustomTool(need(item, "name", str, path), take(item, "description", str, path))
        take_grammar(item.get("format"), tool)
    elif kind == "namespace":
        members = [read_tool(*entry) for entry in take_objects(item, "tools", path)]
        tool = Namespace(need(item, "name", str, path), take(item, "description", str, path), members)
    elif kind.startswith("web_search"):
        tool = _read_search({"type": kind, **item}, path)
        item = tool.rest or {}
    else:
        return Raw("openai-responses", {"type": kind, **item}, "hosted-tool", path=path)
    tool.path, tool.rest = path, item or None
    return tool


def _read_search(item: Json, path: str) -> WebSearch:
    search = WebSearch(context_size=take(item, "search_context_size", str, path), rest=item)
    take_usual(item, "type", "web_search", search)
    take_location(item.get("user_location"), search)
    if type(item.get("filters")) is dict and item["filters"]:
        search.allowed_domains = take_strings(item["filters"], "allowed_domains", f"{path}.filters")
        leave(item, "filters", item.pop("filters"))
    return search


def write_tool(tool: Tool, own: bool) -> Json:
    out: Json
    if type(tool) is FunctionTool:
        out = {"type": "function", **write_function(tool, "parameters")}
        if not own:
            out.setdefault("strict", False)  # Left out, it would mean strict.
    elif type(tool) is CustomTool:
        out = present(type="custom", name=tool.name, description=tool.description)
        if tool.grammar is not None:
            out["format"] = {"type": "grammar", "syntax": tool.syntax, "definition": tool.grammar}
    elif type(tool) is Namespace:
        members = [write_tool(member, own) for member in tool.tools] or None
        out = present(type="namespace", name=tool.name, description=tool.description, tools=members)
    elif type(tool) is WebSearch:
        out = present(
            type="web_search",
            search_context_size=tool.context_size,
            filters=tool.allowed_domains and {"allowed_domains": tool.allowed_domains},
            user_location=tool.location and {"type": "approximate", **tool.location},
        )
    else:
        out = raw_data(tool, "openai-responses")
    return restore(out, tool, own)


def take_choice(body: Json) -> ToolChoice | None:
    """A choice of a hosted tool stays in the remainder."""
    given, choice = body["tool_choice"], None
    if given == "auto" or given == "none" or given == "required":
        choice = ToolChoice(given)
    elif _names_tool(given):
        choice = ToolChoice("required", [given.pop("name")], rest=given, absent=["type"])
    elif type(given) is dict and given.get("type") == "allowed_tools" and given.get("mode") in ("auto", "required"):
        entries = given.get("tools")
        if type(entries) is list and entries and all(map(_names_tool, entries)):
            names = [entry.pop("name") for entry in entries]
            choice = ToolChoice(given.pop("mode"), names, rest=given, spelling={"form": "allowed"})
    if choice:
        choice.path = "request.tool_choice"
        del body["tool_choice"]
    return choice


def _names_tool(entry: object) -> bool:
    return type(entry) is dict and entry.get("type") in _NAMED and type(entry.get("name")) is str


def write_choice(choice: ToolChoice, request: Request, own: bool) -> Json | str:
    if not choice.names:
        return choice.mode
    entries = [{"type": kind, "name": name} for name, kind in kinds_of_tools(request, choice.names)]
    if choice.mode == "required" and len(entries) == 1 and not spelled(choice, "form", own):
        return restore(entries[0], choice, own)
    return restore({"type": "allowed_tools", "mode": choice.mode, "tools": entries}, choice, own)
