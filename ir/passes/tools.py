"""Tools, tool choice and the calls in the history, in the shapes and under the names that the target takes."""

from typing import Final

from milena.ir.context import CallerTool
from milena.ir.jsonio import dump
from milena.ir.model import CustomTool, FunctionTool, Json, Namespace, Raw, Tool, ToolCall, ToolChoice, WebSearch
from milena.ir.passes import schemas
from milena.ir.passes.fitting import Fitting
from milena.ir.passes.names import is_legal, legal_name
from milena.ir.wire.reading import json_text

CUSTOM_ARGUMENT: Final = "input"
"""The one argument of the function that stands in for a custom tool."""
_SEARCH_LOSSES: Final = {
    "allowed_domains": "hosted-tool",
    "blocked_domains": "hosted-tool",
    "max_uses": "setting",
    "context_size": "setting",
    "location": "setting",
}


def fit_tools(fit: Fitting) -> None:
    request = fit.request
    declared = request.tools
    for late in fit.tool_lists:
        fit.report.add("tool-shape", late.path, "Tools from the conversation are offered with the request's own.")
        declared = declared + late.tools
    named: dict[str, Tool] = {}
    others: list[Tool] = []
    for tool in declared:
        _fit_tool(fit, tool, None, named, others)
    request.tools = list(named.values())
    if others:
        request.tools += [tool for tool in others if type(tool) is not WebSearch or _fit_search(fit, tool, bool(named))]

    if fit.calls:
        namespaces = {tool.name for tool in declared if type(tool) is Namespace}
        for call in fit.calls:
            _fit_call(fit, call, namespaces)
        if fit.rules.tools_for_history and not request.tools:
            _declare_history(fit)
    if request.tool_choice:
        request.tool_choice = _fit_choice(fit, request.tool_choice, named)


def rename_own_tools(fit: Fitting) -> None:
    for tool in fit.request.tools:
        if type(tool) is FunctionTool:
            tool.name = legal_name(fit, tool, tool.name)
    if (choice := fit.request.tool_choice) and choice.names:
        choice.names = [legal_name(fit, None, name) for name in choice.names]


def wrap_input(text: str) -> str:
    return json_text({CUSTOM_ARGUMENT: text})


def _fit_tool(fit: Fitting, tool: Tool, group: Namespace | None, named: dict[str, Tool], others: list[Tool]) -> None:
    if tool.rest:
        fit.sweep(tool)
    if tool.cache:
        fit.has_markers = True
    if isinstance(tool, Namespace):
        for member in tool.tools:
            _fit_tool(fit, member, tool, named, others)
    elif isinstance(tool, WebSearch):
        others.append(tool)
    elif isinstance(tool, Raw):
        if fit.keeps_raw(tool):
            others.append(tool)
    else:
        given_name, custom = tool.name, isinstance(tool, CustomTool)
        tool.name = legal_name(fit, tool, tool.name, group.name if group else None, custom)
        if isinstance(tool, FunctionTool) and tool.legacy:
            fit.context.tools[tool.name] = CallerTool(given_name, legacy=True)
        if group and group.description:
            tool.description = f"{group.description}\n\n{tool.description or ''}".rstrip()
        if tool.name in named:
            fit.drop(tool, "tool-shape", "An earlier tool has this name, so this one is left out.")
        elif len(named) == fit.rules.max_tools:
            fit.drop(tool, "tool-limit", "The target takes fewer tools.")
        elif isinstance(tool, FunctionTool):
            if _takes_arguments(fit, _fit_function(fit, tool)):
                named[tool.name] = tool
            else:
                fit.drop(tool, "tool-limit", "The target refuses the name of one of its arguments.")
        else:
            named[tool.name] = tool if fit.rules.custom_tools else _as_function(fit, tool)


def _fit_function(fit: Fitting, tool: FunctionTool) -> FunctionTool:
    if tool.schema is None:
        tool.schema = {"type": "object", "properties": {}}
    elif _fit_schema(tool.schema, tool.openapi, fit.rules.strict_schemas):
        fit.report.add("tool-schema", fit.report.place(tool, "schema"), "The schema was loosened to suit the target.")
    tool.openapi = False
    if tool.strict and not schemas.can_enforce(tool.schema, fit.rules.strict_schemas):
        fit.drop_field(tool, "strict", "tool-schema", "The target cannot enforce this schema.")
    elif not tool.strict:
        tool.strict = None
    return tool


def _fit_schema(schema: Json, openapi: bool, conditions: str) -> bool:
    text = dump(schema)
    loosened = schemas.to_json_schema(schema, text, openapi) | schemas.to_plain_object(schema)
    if conditions == "openai" and (openapi or b'"array"' in text):
        schemas.give_arrays_items(schema)
    return loosened


def _takes_arguments(fit: Fitting, tool: FunctionTool) -> bool:
    pattern = fit.rules.argument_name
    return not (pattern and tool.schema) or all(is_legal(name, pattern) for name in tool.schema["properties"])


def _as_function(fit: Fitting, tool: CustomTool) -> FunctionTool:
    fit.report.add("tool-shape", tool.path, "A custom tool is offered as a function with one string argument.")
    description = "The tool's whole input, as plain text."
    if tool.grammar:
        description += f" It must follow this {tool.syntax} grammar:\n{tool.grammar}"
    schema = {
        "type": "object",
        "properties": {CUSTOM_ARGUMENT: {"type": "string", "description": description}},
        "required": [CUSTOM_ARGUMENT],
    }
    return FunctionTool(tool.name, tool.description, schema, path=tool.path, cache=tool.cache)


def _fit_search(fit: Fitting, search: WebSearch, beside_functions: bool) -> bool:
    if fit.rules.web_search == "none" or (fit.rules.web_search == "alone" and beside_functions):
        fit.drop(search, "hosted-tool", "This model has no hosted web search, or none beside function tools.")
        return False
    fit.report.add("tool-shape", search.path, "The target's own web search stands in.")
    for field, code in _SEARCH_LOSSES.items():
        if getattr(search, field) and f"WebSearch.{field}" in fit.target.lacks:
            fit.drop_field(search, field, code, "The target's web search has no such option.")
    return True


def _fit_call(fit: Fitting, call: ToolCall, namespaces: set[str]) -> None:
    if call.namespace and call.namespace not in namespaces:
        fit.drop_field(call, "namespace", "metadata", "The request declares no such namespace.")
    call.name, call.namespace, call.legacy = legal_name(fit, call, call.name, call.namespace), None, False
    if call.custom:
        if not fit.rules.custom_tools:
            fit.report.add("tool-shape", call.path, "A custom call is replayed with one string argument.")
            call.custom, call.arguments = False, wrap_input(call.arguments)
    elif not call.arguments.strip():
        call.arguments = "{}"


def _declare_history(fit: Fitting) -> None:
    names = dict.fromkeys(call.name for call in fit.calls)
    schema = {"type": "object", "properties": {}}
    fit.request.tools = [FunctionTool(name, "No longer available. Do not call it.", schema) for name in names]
    fit.report.add("tool-shape", fit.calls[0].path, "The history's tools are declared, as they must be.", "synthesized")


def _fit_choice(fit: Fitting, choice: ToolChoice, named: dict[str, Tool]) -> ToolChoice | None:
    fit.sweep(choice)
    accepted = fit.rules.tool_choices
    if not named and (not fit.request.tools or choice.mode == "required"):
        if choice.mode != "auto":
            code = "tool-choice" if choice.mode == "required" else "setting"
            fit.report.add(code, choice.path, "No tool is left to choose from.")
        return None
    if choice.names:
        _fit_chosen_names(fit, choice, choice.names, named)
    if choice.mode == "none" and "none" not in accepted and not (fit.calls and fit.rules.tools_for_history):
        fit.report.add("setting", choice.path, "The target cannot forbid calls, so no tool is offered.", "approximated")
        for tool in fit.request.tools:
            fit.drop(tool, "tool-shape", "It is left out, since it may not be called.")
        fit.request.tools = []
        return None
    if choice.mode != "auto" and choice.mode not in accepted:
        fit.report.add("tool-choice", choice.path)
        return None
    return choice


def _fit_chosen_names(fit: Fitting, choice: ToolChoice, names: list[str], named: dict[str, Tool]) -> None:
    renamed = {tool.name: name for name, tool in fit.context.tools.items()}
    choice.names = [name if name in named else renamed.get(name, name) for name in names]
    forced = choice.mode == "required" and len(names) == 1
    if not named.keys() >= set(choice.names):
        fit.drop_field(choice, "names", "tool-choice", "The choice names a tool that is not offered.")
    elif forced and "named" in fit.rules.tool_choices:
        return
    elif named.keys() == set(choice.names):
        fit.drop_field(choice, "names", "setting", "The choice lists every tool, so the list is left out.")
    elif "subset" not in fit.rules.tool_choices:
        fit.drop_field(choice, "names", "tool-choice")
