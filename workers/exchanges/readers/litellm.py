"""LiteLLM's `StandardLoggingPayload` and spend-log rows. The request is rebuilt from the pieces that they keep."""

import re

import msgspec

from milena.ir.model import Json
from milena.workers.exchanges.exceptions import Rejected, Skipped
from milena.workers.exchanges.exchange import Exchange, LoggedAnswer, as_object, as_text
from milena.workers.exchanges.json_text import parsed
from milena.workers.exchanges.readers.base import Fetch, Reader, http_status
from milena.workers.exchanges.rebuild import chat_turns
from milena.workers.exchanges.rebuild.failures import set_failure
from milena.workers.exchanges.rebuild.litellm_turns import without_litellms_members
from milena.workers.exchanges.rebuild.requests import wire_members

_FORMATS = {"completion": "openai-chat", "anthropic_messages": "anthropic", "responses": "openai-responses"}
_NO_CONVERSATION = re.compile(
    "embed|image|moderation|transcription|speech|rerank|batch|file|vector_store|search|ocr|video|mcp|container|skill"
    "|fine_tuning|ingest"
)
_MISSING_CONTENT = {
    b"[base64_data truncated": "LiteLLM cut the inline media",
    b"redacted-by-litellm": "LiteLLM redacted the content",
    b"litellm_truncated": "LiteLLM truncated the content",
}
# LiteLLM logs the usage of a Responses answer under Chat's names.
_RESPONSES_USAGE = {
    "prompt_tokens": "input_tokens",
    "prompt_tokens_details": "input_tokens_details",
    "completion_tokens": "output_tokens",
    "completion_tokens_details": "output_tokens_details",
}


def _matches(record: Json) -> bool:
    return ("call_type" in record and "model_parameters" in record) or (
        "request_id" in record and "proxy_server_request" in record
    )


def _read(record: Json, fetch: Fetch) -> Exchange:
    call_type = str(record.get("call_type") or "completion")
    if "generate_content" in call_type:
        raise Rejected("not-replayable", "LiteLLM logs only the last user message of a generate_content call")
    format_name = _FORMATS.get(call_type) or _FORMATS.get(call_type.removeprefix("a"))
    if format_name is None and _NO_CONVERSATION.search(call_type):
        raise Skipped("not a conversation")
    if format_name is None:
        raise Rejected("unsupported-endpoint", f"call_type: only {', '.join(_FORMATS)} calls can be translated")
    request = _logged_request(record, format_name) if "model_parameters" in record else _proxied_request(record)
    if cause := _missing_content(request):
        raise Rejected("not-replayable", f"{cause} of this request")
    if format_name == "openai-chat":
        request = _as_chat_takes_it(request)
    call_id = record.get("id") or record.get("request_id")
    exchange = Exchange(id=call_id, format=format_name, request=request)
    if record.get("status") == "failure":
        metadata = as_object(parsed(record.get("metadata")))
        error = as_object(record.get("error_information") or metadata.get("error_information"))
        message = as_text(error.get("error_message")) or as_text(record.get("error_str"))
        set_failure(exchange, message, http_status(error.get("error_code")) or error.get("error_class"))
    else:
        exchange.answer = _answer(record)
    return exchange


def _as_chat_takes_it(request: Json) -> Json:
    """Where LiteLLM passes a Chat call on to Responses, it logs the tools and the limit in that API's words."""
    if "max_output_tokens" in request:
        request.setdefault("max_completion_tokens", request.pop("max_output_tokens"))
    if isinstance(request.get("messages"), list):
        request["messages"] = [without_litellms_members(turn) for turn in request["messages"]]
    return chat_turns.mended(request)


def _logged_request(record: Json, format_name: str) -> Json:
    messages = parsed(record.get("messages"))
    if not messages:
        raise Rejected("not-replayable", "LiteLLM did not log the messages of this request")
    model = as_text(record.get("model"))
    request = {"model": model.removeprefix(f"{record.get('custom_llm_provider')}/")} if model else {}
    settings = wire_members(as_object(parsed(record["model_parameters"])))
    if format_name == "anthropic" and isinstance(messages, list) and as_object(messages[0]).get("role") == "system":
        settings["system"], messages = messages[0].get("content"), messages[1:]
    return settings | request | {"input" if format_name == "openai-responses" else "messages": messages}


def _proxied_request(record: Json) -> Json:
    logged = as_object(parsed(record["proxy_server_request"]))
    request = wire_members(as_object(logged.get("body")) or logged)
    request.pop("metadata", None)  # the proxy fills it with the caller's key, team and headers
    if not request.get("messages") and not request.get("input"):
        raise Rejected("not-replayable", "LiteLLM did not store the prompt; see its store_prompts_in_spend_logs")
    return request


def _answer(record: Json) -> LoggedAnswer:
    response = as_object(parsed(record.get("response")))
    if not response:
        return LoggedAnswer(missing="LiteLLM did not log the answer")
    if cause := _missing_content(response):
        return LoggedAnswer(missing=f"{cause} of the answer")
    if "choices" in response:
        return LoggedAnswer(response, format="openai-chat")
    if response.get("object") == "response" and (usage := as_object(response.get("usage"))):
        response["usage"] = {_RESPONSES_USAGE.get(name, name): count for name, count in usage.items()}
    return LoggedAnswer(response)


def _missing_content(body: Json) -> str | None:
    data = msgspec.json.encode(body)
    return next((cause for mark, cause in _MISSING_CONTENT.items() if mark in data), None)


READER = Reader("litellm", _matches, _read, is_trace=True)
