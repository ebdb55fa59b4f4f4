"""Answers. A stream's chunks have the same shape.

Gemini ends a turn of calls with a plain `STOP`, and reports a blocked prompt in `promptFeedback`, with no candidate at
all. That becomes a choice that a filter ended, so that it cannot pass for an empty answer.
"""

from typing import Final

from milena.ir.formats.gemini import grounding
from milena.ir.formats.gemini.content import read_parts, write_parts
from milena.ir.formats.gemini.logprobs import take_logprobs, write_logprobs
from milena.ir.losses.report import Report
from milena.ir.model import Choice, Finish, FinishReason, Json, Message, Response, Text, Usage
from milena.ir.wire.gemini_spelling import to_camel_case, to_source_case
from milena.ir.wire.google import CountNames, take_counts, write_counts
from milena.ir.wire.reading import (
    object_at,
    spell,
    take,
    take_filled,
    take_inside,
    take_objects,
    take_tier,
    take_usual,
    wrong_shape,
)
from milena.ir.wire.writing import finish_word, first_text, logprobs_in, parts_of, present, restore, spelled

_FILTERED: Final = """SAFETY RECITATION LANGUAGE BLOCKLIST PROHIBITED_CONTENT SPII IMAGE_SAFETY IMAGE_PROHIBITED_CONTENT
    IMAGE_RECITATION MODEL_ARMOR ESCALATION PUP_LIMITED_DISABLED"""
_MALFORMED: Final = """MALFORMED_FUNCTION_CALL MALFORMED_RESPONSE UNEXPECTED_TOOL_CALL TOO_MANY_TOOL_CALLS
    MISSING_THOUGHT_SIGNATURE"""
_REASONS: Final[dict[str, FinishReason]] = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "pause",
    **dict.fromkeys(_FILTERED.split(), "filter"),
    **dict.fromkeys(_MALFORMED.split(), "malformed"),
    # Clients that are built on protobuf get numbers. From 9 on, the Gemini API and Vertex mean different things.
    "1": "stop",
    "2": "length",
    **dict.fromkeys(("3", "4", "6", "7", "8"), "filter"),
}
_WORDS: Final[dict[FinishReason, str]] = {
    "stop": "STOP",
    "tool_calls": "STOP",
    "length": "MAX_TOKENS",
    "filter": "SAFETY",
    "malformed": "MALFORMED_FUNCTION_CALL",
    "pause": "OTHER",
    "other": "OTHER",
}
_COUNTS: Final = CountNames(
    input="promptTokenCount",
    read_by_tools="toolUsePromptTokenCount",
    cached="cachedContentTokenCount",
    thoughts="thoughtsTokenCount",
    output="candidatesTokenCount",
    total="totalTokenCount",
)
_BLOCKED: Final = "promptFeedback.blockReason"


def read_response(body: Json, model: str | None) -> Response:
    response = read_chunk(body, "response", streamed=False)
    if not (response.choices or response.usage or "candidates" in body or "promptFeedback" in body):
        raise wrong_shape("response.candidates", list, None)
    for choice in response.choices:
        if choice.rest and "groundingMetadata" in choice.rest:
            grounding.attach(grounding.read_grounding(choice.rest, choice.path), parts_of(choice.messages))
    return response


def read_chunk(body: Json, path: str, streamed: bool) -> Response:
    response = Response([], path=path, respelled=to_camel_case(body, path))
    response.id, response.model = take(body, "responseId", str, path), take(body, "modelVersion", str, path)
    response.choices = [
        _read_candidate(item, place, streamed) for item, place in take_objects(body, "candidates", path)
    ]
    if not response.choices and (blocked := _take_block(body, path)):
        response.choices = [Choice([], blocked, path=path)]
    if object_at(body, "usageMetadata").get("promptTokenCount") is not None:  # Vertex's early chunks hold no counts.
        response.usage = _read_usage(body.pop("usageMetadata"), f"{path}.usageMetadata")
    response.rest = body or None
    return response


def _take_block(body: Json, path: str) -> Finish | None:
    given = object_at(body, "promptFeedback").get("blockReason")
    if given is None or given == 0:
        return None
    word = take_inside(body, "promptFeedback", "blockReason", int if type(given) is int else str, path)
    finish = Finish("filter", str(word), path=path, spelling={"reason": _BLOCKED})
    if type(given) is int:
        spell(finish, "form", "number")
    return finish


def _take_finish(item: Json, path: str) -> Finish | None:
    given = item.get("finishReason")
    if given == 0 or given == "FINISH_REASON_UNSPECIFIED":
        return None
    word = str(item.pop("finishReason")) if type(given) is int else take_filled(item, "finishReason", str, path)
    if not word:
        return None
    finish = Finish(_REASONS.get(word, "other"), word, None, take(item, "finishMessage", str, path), path=path)
    if type(given) is int:
        spell(finish, "form", "number")
    return finish


def _read_candidate(item: Json, path: str, streamed: bool) -> Choice:
    choice = Choice([], path=path)
    if content := take_filled(item, "content", dict, path):
        place = f"{path}.content"
        message = Message("assistant", read_parts(take_objects(content, "parts", place), streamed), path=place)
        take_usual(content, "role", "model", message)
        message.rest = content or None
        choice.messages.append(message)
        if "logprobsResult" in item and (text := first_text(message.parts)):
            text.logprobs = take_logprobs(item, path) or None
    choice.finish = _take_finish(item, path)
    choice.rest = item or None
    return choice


def _read_usage(counts: Json, path: str) -> Usage:
    usage = take_counts(counts, _COUNTS, path)
    take_tier(counts, "serviceTier", usage, path)
    usage.rest = counts or None
    return usage


def write_usage(usage: Usage, own: bool) -> Json:
    return restore(write_counts(usage, _COUNTS, own, None) | present(serviceTier=usage.service_tier), usage, own)


def write_finish(finish: Finish, own: bool) -> object:
    return _as_spelled(finish_word(finish, own, _REASONS, _WORDS), finish, own)


def _as_spelled(word: str | None, finish: Finish, own: bool) -> object:
    is_number = word and word.isdecimal() and len(word) < 20 and spelled(finish, "form", own)
    return int(word) if word and is_number else word


def write_response(response: Response, own: bool, report: Report) -> Json:
    out: Json = {}
    first = response.choices[0].finish if response.choices else None
    if first and first.reason == "filter" and spelled(first, "reason", own):
        out["promptFeedback"] = {"blockReason": _as_spelled(first.word, first, own)}
    elif response.choices:
        out["candidates"] = [_write_candidate(choice, n, own, report) for n, choice in enumerate(response.choices)]
    if response.usage:
        out["usageMetadata"] = write_usage(response.usage, own)
    out = restore(out | present(modelVersion=response.model, responseId=response.id), response, own)
    return to_source_case(out, "response", response.respelled) if own and response.respelled else out


def _write_candidate(choice: Choice, index: int, own: bool, report: Report) -> Json:
    out: Json = {} if own else {"index": index}
    given = parts_of(choice.messages)
    parts = write_parts(given, own, report)
    if not own:
        out["content"] = {"role": "model", "parts": parts or [{"text": ""}]}
        if citations := [cited for part in given if type(part) is Text for cited in part.citations or ()]:
            out["groundingMetadata"] = grounding.write_grounding(citations)
    elif choice.messages:
        out["content"] = restore(present(role="model", parts=parts or None), choice.messages[0], own)
    if choice.finish:
        out |= present(finishReason=write_finish(choice.finish, own), finishMessage=choice.finish.message)
    if logprobs := logprobs_in(given):
        out["logprobsResult"] = write_logprobs(logprobs, own)
    return restore(out, choice, own)
