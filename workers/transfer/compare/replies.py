"""What one answer, logged or new, amounts to."""

import json
from collections import Counter
from collections.abc import Hashable
from hashlib import sha256
from typing import Any, Literal, TypeAlias

from msgspec import Raw, Struct
from msgspec.structs import replace

from milena.ir import LOSS_CODES, TranslationError, parse_json
from milena.ir.formats import get_format
from milena.ir.jsonio import dump
from milena.ir.model import NORMAL_ENDINGS, Choice, Json, Media, Part, Refusal, Text, ToolCall
from milena.ir.model import Raw as RawPart
from milena.ir.wire.errors import is_error, read_error, why_no_answer
from milena.ir.wire.reading import object_at
from milena.workers.transfer.compare.fitting import NotJson, Schemas, arguments_of, full_name, json_value
from milena.workers.transfer.run_output import Answer, RunCall

Ending: TypeAlias = Literal["whole", "refused", "cut", "empty", "failed"]
_NO_ARGUMENTS = ("type", "id", "call_id", "status", "pending_safety_checks", "environment", "created_by", "caller")


class Reply(Struct, gc=False):
    facts: Answer
    """Its cost, time, tokens and losses, without its body."""
    ending: Ending
    shown: str = ""
    """Its text and tool calls for a reader, or its error."""
    tools: Counter[str] | None = None
    """How often it called each. None if it is no chat's answer."""
    tool_calls: Counter[Hashable] | None = None
    structure: Hashable = None
    """Its JSON, if the request asked for that."""
    valid_arguments: bool | None = None
    valid_structure: bool | None = None

    @property
    def is_invalid_request(self) -> bool:
        return self.facts.status in (400, 413, 422)

    @property
    def losses(self) -> list[str]:
        """Those of its request that are more than bookkeeping."""
        codes = self.facts.request_losses
        return [code for code in codes if code not in LOSS_CODES or LOSS_CODES[code].severity != "info"]

    @property
    def faults(self) -> set[str]:
        faults: set[str] = set() if self.ending == "whole" else {self.ending}
        if self.valid_arguments is False:
            faults.add("invalid arguments")
        if self.valid_structure is False:
            faults.add("invalid structure")
        return faults


def read_reply(answer: Answer, call: RunCall, schemas: Schemas | None) -> Reply:
    """There are no schemas for a request that is no chat's, or cannot be read."""
    facts = replace(answer, response=Raw())
    try:
        body = parse_json(bytes(answer.response) or b"null", "response")
        if (answer.status or 200) >= 400 or is_error(body):
            return Reply(facts, "failed", read_error(body, answer.status, "response").message)
        if schemas is None:
            return Reply(facts, "whole")
        if not isinstance(body, dict):
            return Reply(facts, "failed", "The answer is not a JSON object.")
        response = get_format(call.format).read_response(body, call.model)
    except TranslationError as error:
        return Reply(facts, "failed", f"The answer cannot be read: {error}")
    if cause := why_no_answer(response):
        return Reply(facts, "failed", f"The provider failed: {cause}")
    return _read_choice(facts, response.choices[0], schemas)


def _read_choice(facts: Answer, choice: Choice, schemas: Schemas) -> Reply:
    parts = [part for message in choice.messages for part in message.parts]
    calls = (
        [part for part in parts if isinstance(part, ToolCall)]
        + _calls_of_built_in_tools(parts)
        + _calls_to_approve(parts)
    )
    text = "".join(part.text for part in parts if isinstance(part, Text) and part.phase != "commentary")
    others = [describe_part(part) for part in parts if isinstance(part, Refusal | Media)]
    others += [str(spoken.get("transcript") or "[audio]") for spoken in _spoken(choice)]
    reply = Reply(facts, "whole", valid_arguments=schemas.calls_fit(calls))
    reply.tools = Counter(full_name(call.namespace, call.name) for call in calls)
    reply.tool_calls = Counter((full_name(c.namespace, c.name), _comparable(arguments_of(c))) for c in calls)
    if schemas.output and not calls:
        value = json_value(text)
        reply.structure, reply.valid_structure = ("json", _comparable(value)), schemas.structure_fits(value)
        text = _indented(text, value)
    reply.shown = "\n".join(filter(None, [text.strip(), *others, *sorted(map(describe_part, calls))]))

    reason = choice.finish.reason if choice.finish else "stop"  # Many logs keep no ending.
    if reason == "filter" or any(isinstance(part, Refusal) and part.text for part in parts):
        reply.ending = "refused"
    elif reason not in NORMAL_ENDINGS:
        reply.ending = "cut"
    elif not reply.shown:
        reply.ending = "empty"
    return reply


def _calls_of_built_in_tools(parts: list[Part]) -> list[ToolCall]:
    """Those that the caller is to run, such as a click or a shell's command. The provider's own come with a result."""
    items = [part.data for part in parts if isinstance(part, RawPart) and isinstance(part.data.get("call_id"), str)]
    times_named = Counter(item["call_id"] for item in items)
    return [
        ToolCall(
            id=item["call_id"],
            name=item["type"].removesuffix("_call"),
            arguments=dump({name: value for name, value in item.items() if name not in _NO_ARGUMENTS}).decode(),
        )
        for item in items
        if str(item.get("type")).endswith("_call") and times_named[item["call_id"]] == 1
    ]


def _calls_to_approve(parts: list[Part]) -> list[ToolCall]:
    items = [part.data for part in parts if isinstance(part, RawPart)]
    return [
        ToolCall(id="", name=str(item.get("name")), arguments=str(item.get("arguments") or "{}"))
        for item in items
        if item.get("type") == "mcp_approval_request"
    ]


def _spoken(choice: Choice) -> list[Json]:
    """Chat keeps an answer's audio beside its content."""
    return [audio for message in choice.messages if (audio := object_at(message.rest or {}, "audio"))]


def describe_part(part: Part) -> str:
    """Empty for what a reader need not see, such as reasoning."""
    if isinstance(part, Text | Refusal):
        return part.text
    if isinstance(part, ToolCall):
        return f"Calls {full_name(part.namespace, part.name)} {_indented(part.arguments, arguments_of(part))}"
    if isinstance(part, Media):  # The digest keeps two pictures from passing for the same answer.
        return f"[{part.kind} {sha256((part.data or part.url or part.file_id or '').encode()).hexdigest()[:8]}]"
    return "\n".join(filter(None, map(describe_part, getattr(part, "parts", ()))))


def _indented(text: str, value: Any) -> str:
    """With sorted members, one to a line, so that two answers can be compared by eye."""
    if isinstance(value, NotJson):
        return text
    return json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False, default=float)


def _comparable(value: Any) -> Hashable:
    """Equal for equal JSON values. Python would take `true` for 1."""
    if isinstance(value, dict):
        return frozenset((name, _comparable(member)) for name, member in value.items())
    if isinstance(value, list):
        return ("list", *map(_comparable, value))
    if isinstance(value, bool | NotJson):
        return (type(value).__name__, value)
    scalar: Hashable = value
    return scalar
