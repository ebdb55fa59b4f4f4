"""A request's top level: its turns and its generation settings. The model and the wish to stream are in the URL.

`generationConfig` holds more than settings. It has the output format, in an older and a newer spelling, and the wish
for images, which the IR has as a hosted tool. Those are taken first, and the table of settings takes the rest.
"""

from typing import Final, cast

from milena.ir.formats.gemini import tools
from milena.ir.formats.gemini.content import read_parts, write_parts
from milena.ir.losses.report import Report
from milena.ir.model import HostedTool, Json, Message, OutputFormat, Request, Role, Text
from milena.ir.profiles.rules import Rules
from milena.ir.wire.gemini_spelling import put_listed, take_listed, to_camel_case, to_source_case
from milena.ir.wire.google import asks_for_images, makes_images, take_safety
from milena.ir.wire.reading import (
    leave,
    object_at,
    one_of,
    spell,
    take,
    take_filled,
    take_inside,
    take_usual,
    wrong_shape,
)
from milena.ir.wire.settings import SettingsTable
from milena.ir.wire.writing import lone_text, parts_of, put, restore, spelled

_THINKING: Final = "generationConfig.thinkingConfig"
SETTINGS: Final = SettingsTable(
    {
        "generationConfig.maxOutputTokens": "max_tokens",
        "generationConfig.temperature": "temperature",
        "generationConfig.topP": "top_p",
        "generationConfig.topK": "top_k",
        "generationConfig.stopSequences": "stop",
        "generationConfig.seed": "seed",
        "generationConfig.frequencyPenalty": "frequency_penalty",
        "generationConfig.presencePenalty": "presence_penalty",
        "generationConfig.candidateCount": "choices",
        "generationConfig.responseLogprobs": "logprobs",
        "generationConfig.logprobs": "top_logprobs",
        "serviceTier": "service_tier",
        "store": "store",
        f"{_THINKING}.thinkingBudget": "reasoning_budget",
        f"{_THINKING}.thinkingLevel": "effort",
    }
)
_ROLES: Final[dict[str, Role]] = {
    "user": "user",
    "model": "assistant",
    "function": "user",
    "tool": "user",
    "system": "system",
}
# Enumerations, which Google takes in either case, and the key of the spelling that remembers it.
_UPPER_CASE: Final = {"effort": "level", "service_tier": "tier"}
_SYSTEM, _CONFIG = "request.systemInstruction", "request.generationConfig"


def read_request(body: Json, model: str | None) -> Request:
    request = Request([], [], path="request", respelled=to_camel_case(body, "request"))
    if body.get("contents") is None:
        raise wrong_shape("request.contents", list, None)
    request.messages = [_read_turn(item, path) for item, path in take_listed(body, "contents", "request", request)]
    if type(body.get("systemInstruction")) is str:
        text = Text(body.pop("systemInstruction"), path=_SYSTEM)
        request.system = [Message("system", [text], path=_SYSTEM, spelling={"parts_form": "string"})]
    elif instruction := take_filled(body, "systemInstruction", dict, "request"):
        request.system = [_fill(Message("system", [], path=_SYSTEM), instruction)]
    if type(body.get("model")) is str:  # In batch files.
        request.model = body["model"].removeprefix("models/")
        spell(request, "model_in_body", body.pop("model").removesuffix(request.model))
    tools.take_tools(body, request)
    request.tool_choice = tools.take_choice(body)
    if object_at(body, "generationConfig"):
        _take_config(body, request)
    SETTINGS.read(body, request)
    if "safetySettings" in body:
        take_safety(body, "safetySettings", _write_safety, request)
    for name in _UPPER_CASE:
        if type(word := request.settings.get(name)) is str:
            cast(Json, request.settings)[name] = word.lower()
            spell(request, _UPPER_CASE[name], word)
    request.rest = body or None
    return request


def _read_turn(item: Json, path: str) -> Message:
    message = Message(one_of(str(item.get("role") or "user").lower(), _ROLES, path, "role"), [], path=path)
    take_usual(item, "role", _write_role(message), message)
    return _fill(message, item)


def _fill(message: Message, content: Json) -> Message:
    message.parts = read_parts(take_listed(content, "parts", message.path, message))
    message.rest = content or None
    return message


def _write_role(message: Message) -> str:
    # Gemini has only these two roles.
    return "model" if message.role == "assistant" else "user"


def _take_config(body: Json, request: Request) -> None:
    config, settings = body["generationConfig"], request.settings
    if config.get("responseMimeType") == "application/json":
        request.output_format = _take_output_format(config)
    elif config.get("responseFormat"):
        request.output_format = _take_response_format(config)
    if asks_for_images(config.get("responseModalities")):
        tool = HostedTool("image_generation", path=f"{_CONFIG}.responseModalities")
        spell(tool, "modalities", " ".join(config.pop("responseModalities")))
        request.tools.append(tool)
    if (shown := take_inside(config, "thinkingConfig", "includeThoughts", bool, _CONFIG)) is not None:
        settings["reasoning_summary"] = "auto" if shown else "none"
        spell(request, "reasoning_summary", f"{_THINKING}.includeThoughts")
    leave(body, "generationConfig", body.pop("generationConfig"))


def _take_response_format(config: Json) -> OutputFormat | None:
    """The newer spelling: one object or a list of them. A wish for anything but JSON stays in the remainder."""
    given = config["responseFormat"]
    is_listed = type(given) is list and len(given) == 1
    entry = given[0] if is_listed else given
    text = entry.get("text") if type(entry) is dict and len(entry) == 1 else None
    if type(text) is not dict or str(text.get("mimeType")).lower().replace("_", "/") != "application/json":
        return None
    del config["responseFormat"]
    path = f"{_CONFIG}.responseFormat.0.text" if is_listed else f"{_CONFIG}.responseFormat.text"
    output = OutputFormat("json", path=path)
    output.spelling = {"form": "list" if is_listed else "object", "mime_type": text.pop("mimeType")}
    member = "schema" if "schema" in text else "jsonSchema"
    if (schema := take(text, member, dict, path)) is not None:
        output.kind, output.schema, output.strict = "schema", schema, True
        spell(output, "schema", member)
    output.rest = text or None
    return output


def _take_output_format(config: Json) -> OutputFormat:
    del config["responseMimeType"]
    for member in ("responseJsonSchema", "responseSchema"):
        if (schema := take(config, member, dict, _CONFIG)) is not None:
            openapi = member == "responseSchema"
            return OutputFormat("schema", schema, strict=True, openapi=openapi, path=f"{_CONFIG}.{member}")
    return OutputFormat("json", path=f"{_CONFIG}.responseMimeType")


def write_request(request: Request, own: bool, rules: Rules, report: Report) -> Json:
    out: Json = {}
    if (prefix := spelled(request, "model_in_body", own)) is not None:
        out["model"] = f"{prefix}{request.model}"
    if system := request.system:
        parts = parts_of(system)
        text = lone_text(parts, system[0], own) if spelled(system[0], "parts_form", own) == "string" else None
        whole = Message("system", parts, rest=system[0].rest, spelling=system[0].spelling)
        out["systemInstruction"] = _write_content({}, whole, own, report) if text is None else text
    turns = [_write_content({"role": _write_role(turn)}, turn, own, report) for turn in request.messages]
    put_listed(out, "contents", turns, request, own)
    tools.add_tools(out, request, own, rules)
    _add_config(out, request, own)
    if thresholds := request.settings.get("safety"):
        out["safetySettings"] = _write_safety(thresholds)
    restore(out, request, own)
    return to_source_case(out, "request", request.respelled) if own and request.respelled else out


def _write_safety(thresholds: dict[str, str]) -> list[Json]:
    return [
        {"category": f"HARM_CATEGORY_{harm.upper()}", "threshold": word.upper()} for harm, word in thresholds.items()
    ]


def _write_content(out: Json, message: Message, own: bool, report: Report) -> Json:
    put_listed(out, "parts", write_parts(message.parts, own, report), message, own)
    return restore(out, message, own)


def _add_config(out: Json, request: Request, own: bool) -> None:
    settings = request.settings
    if "effort" in settings:
        settings["effort"] = _as_spelled(request, "level", settings["effort"], own) or settings["effort"].upper()
    if tier := settings.get("service_tier"):
        settings["service_tier"] = _as_spelled(request, "tier", tier, own) or tier
    SETTINGS.write(request, own, out)
    if summary := settings.get("reasoning_summary"):
        put(out, f"{_THINKING}.includeThoughts", summary != "none")
    for tool in request.tools:
        if makes_images(tool):
            put(out, "generationConfig.responseModalities", (spelled(tool, "modalities", own) or "TEXT IMAGE").split())
    if request.output_format:
        _add_output_format(out, request.output_format, own)


def _add_output_format(out: Json, output: OutputFormat, own: bool) -> None:
    if form := spelled(output, "form", own):
        text: Json = {"mimeType": spelled(output, "mime_type", own)}
        if output.schema is not None:
            text[spelled(output, "schema", own) or "schema"] = output.schema
        entry = {"text": restore(text, output, own)}
        put(out, "generationConfig.responseFormat", [entry] if form == "list" else entry)
    else:  # A schema is refused without this type.
        put(out, "generationConfig.responseMimeType", "application/json")
        if output.schema is not None:
            put(out, f"generationConfig.{'responseSchema' if output.openapi else 'responseJsonSchema'}", output.schema)


def _as_spelled(request: Request, key: str, word: str, own: bool) -> str | None:
    """The source's own case of a word, unless the word was changed since."""
    given = spelled(request, key, own)
    return given if given is not None and given.lower() == word else None
