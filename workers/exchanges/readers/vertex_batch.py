"""Vertex AI batch prediction, for Gemini, Gemini's embeddings and Claude."""

import re

import msgspec

from milena.ir.model import Json, Operation
from milena.workers.exchanges.exchange import Exchange, LoggedAnswer, as_number, as_object
from milena.workers.exchanges.json_text import parsed
from milena.workers.exchanges.readers.base import MB, Batch, Fetch, Reader, snake_case
from milena.workers.exchanges.readers.gemini_batch import read_rpc_status, rpc_status

# A Gemini line has no id of its own. Vertex echoes the request, so a label carries one.
_OWN_LABEL = "milena_id"
_OTHER_ID_LABEL = re.compile(r"id|key|\w*custom_id")

# A line of embeddings has a `key`, and its options lie in one member of the request, under these names.
_CONFIG = "embed_content_config"
_OPTIONS = ("output_dimensionality", "task_type", "title")


def _matches(record: Json) -> bool:
    """Vertex's lines look like the exchange log's. But their status is text, where the log's is a number."""
    request = as_object(record.get("request"))
    if as_number(record.get("status")) is not None:
        return False
    if not request:  # Claude's results may leave it out.
        return "request" not in record and record.keys() >= {"custom_id", "processed_time"}
    return _is_input(record, request) or _is_output(record)


def _is_input(record: Json, request: Json) -> bool:
    if len(record) == 1:
        return "labels" in request
    if record.keys() == {"key", "request"}:
        return _CONFIG in request  # With no options, it is a line of the Gemini API's too.
    return "custom_id" in record and "anthropic_version" in request


def _is_output(record: Json) -> bool:
    if "processed_time" in record:
        return True
    members = {"custom_id", "key", "request", "response", "status"}
    return isinstance(record.get("status"), str) and record.keys() <= members


def _read(record: Json, fetch: Fetch) -> Exchange:
    request = record.get("request")
    format_name = "anthropic" if request is None or "messages" in request else "gemini"
    if (exchange_id := _take_label(request or {})) is None:
        exchange_id = record.get("custom_id", record.get("key"))
    failure = record.get("status")
    answer = read_rpc_status(_status_object(failure)) if failure else LoggedAnswer(record.get("response") or None)
    return Exchange(id=exchange_id, format=format_name, request=request, answer=answer)


def _take_label(request: Json) -> object:
    labels = as_object(request.get("labels"))
    if _OWN_LABEL not in labels:
        return next((value for name, value in labels.items() if _OTHER_ID_LABEL.fullmatch(name)), None)
    if len(labels) == 1:
        del request["labels"]
    return labels.pop(_OWN_LABEL)


def _status_object(status: object) -> object:
    """The status is text, often with JSON after a prefix such as `Bad Request: `."""
    if isinstance(status, str) and isinstance(found := parsed(status[max(0, status.find("{")) :]), dict):
        return found.get("error", found)
    return status


def _request_line(request_id: str, body: msgspec.Raw, format_name: str, operation: Operation) -> Json:
    if format_name == "anthropic":
        return {"custom_id": request_id, "request": body}
    request = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    if operation == "embeddings":
        return {"key": request_id, "request": _embedding_request(request)}
    labels = as_object(msgspec.json.decode(request["labels"])) if "labels" in request else {}
    return {"request": request | {"labels": labels | {_OWN_LABEL: request_id}}}


def _embedding_request(given: dict[str, msgspec.Raw]) -> Json:
    request: Json = {snake_case(name): value for name, value in given.items() if name != "model"}  # The job names it.
    config = {name: request.pop(name) for name in _OPTIONS if name in request}
    if _CONFIG in request:
        given_config = as_object(msgspec.json.decode(request.pop(_CONFIG)))
        config |= {snake_case(name): value for name, value in given_config.items()}
    return request | ({_CONFIG: config} if config else {})


def _result_line(exchange: Exchange) -> Json:
    line = {"custom_id" if exchange.format == "anthropic" else "key": exchange.key, "request": exchange.request}
    if exchange.failed:
        status = rpc_status(exchange) | ({} if exchange.format == "gemini" else {"code": exchange.answer.status})
        return line | {"response": {}, "status": msgspec.json.encode(status).decode()}
    return line | {"response": exchange.answer.body, "status": ""}


_BATCH = Batch(
    formats=("gemini", "anthropic"),
    max_requests=200_000,
    max_bytes=1000 * MB,
    request_line=_request_line,
    result_line=_result_line,
    operations=("chat", "embeddings"),
    several_inputs=False,
    max_inputs=1_000_000,
    illegal_in_id=re.compile(r"[^a-z0-9_-]"),
    max_id_length=63,
    claude_profile="claude-vertex",
    echoes_request=True,
)
READER = Reader("vertex-batch", _matches, _read, _BATCH)
