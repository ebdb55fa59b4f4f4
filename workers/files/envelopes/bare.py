"""No envelope: the record is a request, a response or an error."""

from milena.workers.files.containers.streams import is_chunk
from milena.workers.files.envelopes.base import Envelope
from milena.workers.files.exchange import Exchange, Json, as_object
from milena.workers.files.problems import Rejected


def _is_response(body: Json) -> bool:
    return (
        any(name in body for name in ("choices", "candidates", "promptFeedback", "stopReason", "stop_reason"))
        or body.get("object") == "response"
        or (body.get("type") == "message" and "content" in body)
    )


def _is_request(body: Json) -> bool:
    # `input` alone is too common a name to go by: observability exports and data sets use it.
    names_input = any(name in body for name in ("input", "prompt")) and "model" in body and "output" not in body
    return "messages" in body or "contents" in body or names_input or set(body) == {"input"}


def is_error(body: object) -> bool:
    return isinstance(body, dict) and "message" in as_object(body.get("error")) and not _is_response(body)


def _matches(record: Json) -> bool:
    return is_chunk(record) or _is_response(record) or _is_request(record) or is_error(record)


def _read(record: Json, file: str) -> Exchange:
    if is_chunk(record):
        raise Rejected("invalid-shape", "this is one chunk of a stream; put a stream's chunks in one JSON array")
    if _is_response(record) or not _is_request(record):
        return Exchange(response=record)
    return Exchange(request=record)


ENVELOPE = Envelope("bare", _matches, _read)
