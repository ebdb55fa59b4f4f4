"""Steps, which make up both a conversation and an answer. Each is read as a message of its own.

Google signs a `thought` step. It also takes a signature on a `function_call`, which is where the placeholder goes when
another provider made the call. Neither its docs nor its SDK say that generateContent's signatures are valid here, so
each API is an issuer of its own.
"""

from typing import Final

from milena.ir.formats.gemini_interactions.content import NAME, read_content, write_content
from milena.ir.formats.gemini_interactions.tools import read_tool, write_tool
from milena.ir.jsonio import parse_json
from milena.ir.losses.report import Report
from milena.ir.model import (
    Json,
    Message,
    Part,
    Raw,
    Reasoning,
    Role,
    Signature,
    Text,
    ToolCall,
    ToolChange,
    ToolList,
    ToolResult,
)
from milena.ir.wire.reading import json_text, need, spell, take, take_filled, take_joined, take_objects
from milena.ir.wire.writing import arguments_object, lone_text, present, restore, spelled, split_joined

_ROLES: Final[dict[str, Role]] = {"user_input": "user", "model_output": "assistant", "system_input": "system"}
_STEP_OF_ROLE: Final = {"user": "user_input", "assistant": "model_output"}


def read_step(item: Json, path: str) -> Message:
    kind = need(item, "type", str, path)
    if kind in _ROLES:
        parts = [read_content(entry, place) for entry, place in take_objects(item, "content", path)]
        if kind == "system_input":
            parts += _take_tool_changes(item, path)
        return Message(_ROLES[kind], parts, path=path, rest=item or None)
    if kind == "thought":
        return Message("assistant", [read_thought(item, path)], path=path)
    if kind == "function_call":
        return Message("assistant", read_call(item, path), path=path)
    if kind == "function_result":
        return Message("user", [_read_result(item, path)], path=path)
    return Message("assistant", [Raw(NAME, {"type": kind, **item}, path=path)], path=path)


def _take_tool_changes(item: Json, path: str) -> list[Part]:
    changes: list[Part] = []
    if added := take_objects(item, "added_tools", path):
        changes.append(ToolList([read_tool(entry, place) for entry, place in added], path=f"{path}.added_tools"))
    if _all_of_type(item.get("removed_tools"), "function"):
        for entry, place in take_objects(item, "removed_tools", path):
            changes.append(ToolChange(need(entry, "name", str, place), False, path=place, rest=entry))
    return changes


def _all_of_type(entries: object, kind: str) -> bool:
    return type(entries) is list and all(type(entry) is dict and entry.get("type") == kind for entry in entries)


def read_thought(item: Json, path: str) -> Reasoning:
    """A summary that holds images stays in the remainder."""
    thought = Reasoning("", None, True, path=path)
    if item.get("summary") and _all_of_type(item["summary"], "text"):
        thought.text, thought.spelling = take_joined(item, "summary", path, "")
    if value := take_filled(item, "signature", str, path):
        thought.signature = Signature(NAME, value, path=f"{path}.signature")
    thought.rest = item or None
    return thought


def read_call(item: Json, path: str) -> list[Part]:
    """The call, after its signature if it has one."""
    arguments = take(item, "arguments", dict, path)
    call = ToolCall(take_filled(item, "id", str, path) or "", need(item, "name", str, path), "", path=path)
    if arguments is not None:
        call.arguments = json_text(arguments)
    value = take_filled(item, "signature", str, path)
    call.rest = item or None
    if not value:
        return [call]
    signature = Signature(NAME, value, signs="next", path=f"{path}.signature")
    return [Reasoning("", signature, path=signature.path), call]


def _read_result(item: Json, path: str) -> ToolResult:
    """A result is a string, a list of content, or any other JSON."""
    result = ToolResult(take_filled(item, "call_id", str, path) or "", [], take(item, "name", str, path), path=path)
    result.is_error = take(item, "is_error", bool, path)
    given, place = item.get("result"), f"{path}.result"
    if type(given) is list and all(type(entry) is dict and type(entry.get("type")) is str for entry in given):
        result.parts = [read_content(entry, where) for entry, where in take_objects(item, "result", path)]
        spell(result, "form", "list")
    elif given is not None:
        del item["result"]
        result.parts = [Text(given if type(given) is str else json_text(given), path=place)]
        if type(given) is not str:
            result.spelling = {"form": "json", "json": json_text(given)}
    result.rest = item or None
    return result


def is_step(raw: Raw) -> bool:
    """Otherwise it is content within a step."""
    return ".content." not in raw.path


def signs_next_call(part: Reasoning) -> bool:
    """Another provider's signature travels in a thought, since that is where every client keeps one."""
    signature = part.signature
    return signature is not None and signature.signs == "next" and signature.issuer == NAME and not part.text


def write_steps(messages: list[Message], own: bool, report: Report) -> list[Json]:
    steps: list[Json] = []
    for message in messages:
        holders = _add_steps(message, steps, own, report)
        if own and not message.parts:
            holders.append(_add_holder(message, steps))
        if own and holders:
            restore(holders[0], message, own)
    return steps


def _add_steps(message: Message, steps: list[Json], own: bool, report: Report) -> list[Json]:
    """Returns those of the new steps that hold the message's content."""
    holders: list[Json] = []
    signatures: list[str] = []
    for part in message.parts:
        if type(part) is Reasoning and part.signature and signs_next_call(part):
            signatures.append(part.signature.value)
        elif type(part) is Reasoning:
            steps.append(_write_thought(part, own))
        elif type(part) is ToolCall:
            steps.append(_write_call(part, signatures.pop() if signatures else None, own, report))
        elif type(part) is ToolResult:
            steps.append(_write_result(part, own))
        elif type(part) is Raw and is_step(part):
            steps.append(write_content(part, own))
        else:
            if not holders or holders[-1] is not steps[-1]:
                holders.append(_add_holder(message, steps))
            _add_to_holder(holders[-1], part, own)
    steps += [{"type": "thought", "signature": value} for value in signatures]
    return holders


def _add_holder(message: Message, steps: list[Json]) -> Json:
    steps.append({"type": _STEP_OF_ROLE.get(message.role, "system_input")})
    return steps[-1]


def _add_to_holder(holder: Json, part: Part, own: bool) -> None:
    if type(part) is ToolList:
        holder.setdefault("added_tools", []).extend([write_tool(tool, own) for tool in part.tools])
    elif type(part) is ToolChange and not part.available:
        holder.setdefault("removed_tools", []).append(restore({"type": "function", "name": part.name}, part, own))
    else:
        holder.setdefault("content", []).append(write_content(part, own))


def _write_thought(thought: Reasoning, own: bool) -> Json:
    out: Json = {"type": "thought"}
    if thought.signature:
        out["signature"] = thought.signature.value
    lengths = spelled(thought, "lengths", own)
    if thought.text or lengths:
        out["summary"] = [{"type": "text", "text": text} for text in split_joined(thought.text, lengths, "")]
    return restore(out, thought, own)


def _write_call(call: ToolCall, signature: str | None, own: bool, report: Report) -> Json:
    arguments = arguments_object(call, report) if call.arguments or not own else None
    out = present(type="function_call", id=call.id or None, name=call.name, arguments=arguments, signature=signature)
    return restore(out, call, own)


def _write_result(result: ToolResult, own: bool) -> Json:
    out = present(type="function_result", call_id=result.call_id or None, name=result.name, is_error=result.is_error)
    first = result.parts[0] if len(result.parts) == 1 else None
    if type(first) is Text and first.text == spelled(result, "json", own):
        out["result"] = parse_json(first.text, exact=True)
    elif (text := lone_text(result.parts, result, own)) is not None:
        out["result"] = text
    elif result.parts:
        out["result"] = [write_content(part, own) for part in result.parts]
    elif not own:
        out["result"] = ""
    return restore(out, result, own)
