"""Telling chunks from whole bodies, and where one stream ends and the next begins."""

from typing import Any

from milena.ir import TranslationError, parse_json
from milena.workers.files.exchange import Json, as_list, as_object

DONE = "[DONE]"


def parse(data: bytes | str, path: str = "") -> Any:
    """Every body is parsed here, so that numbers keep their digits on the way to the translator."""
    return parse_json(data, path, exact=True)


def parsed(text: str) -> Any:
    """The JSON value, or the text itself if it is not JSON: whoever needs the value then names the fault."""
    try:
        return parse(text.encode(errors="surrogateescape"))
    except TranslationError:
        return text


def opens_stream(chunk: Any) -> bool:
    chunk = as_object(chunk)
    return chunk.get("type") in ("message_start", "response.created") or "messageStart" in chunk


def is_chunk(value: Json) -> bool:
    """Whether this can only be part of a stream. A Gemini chunk cannot be told from a whole response."""
    kind = value.get("type")
    typed_event = isinstance(kind, str) and kind.startswith(("message_", "content_block_", "response."))
    return (
        typed_event
        or opens_stream(value)
        or any("delta" in as_object(choice) for choice in as_list(value.get("choices")))
    )


def is_one_stream(leading: list[str]) -> bool:
    """Whether an array that starts with these one or two elements is a stream rather than a list of records."""
    if not leading:
        return False
    first, *others = (as_object(parsed(text)) for text in leading)
    if is_chunk(first) or first.get("object") == "chat.completion.chunk":
        return True
    if "candidates" not in first:
        return False
    finished = any(
        as_object(c).get("finishReason") or as_object(c).get("finish_reason") for c in as_list(first.get("candidates"))
    )
    same_response = "responseId" in first and all(other.get("responseId") == first["responseId"] for other in others)
    return not finished or not others or same_response
