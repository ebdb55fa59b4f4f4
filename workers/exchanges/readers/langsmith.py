"""LangSmith's runs, from its wrappers around the providers' SDKs and from LangChain's own chat models."""

from typing import Any

from milena.ir.model import Json
from milena.workers.exchanges.exceptions import Rejected, Skipped
from milena.workers.exchanges.exchange import Exchange, as_list, as_object
from milena.workers.exchanges.json_text import decoded
from milena.workers.exchanges.readers.base import NOT_A_CALL, Fetch, Reader
from milena.workers.exchanges.rebuild import langchain
from milena.workers.exchanges.rebuild.answers import AnswerFacts, is_answer, set_answer
from milena.workers.exchanges.rebuild.checks import unread
from milena.workers.exchanges.rebuild.endings import BROKEN_OFF
from milena.workers.exchanges.rebuild.failures import set_failure
from milena.workers.exchanges.rebuild.requests import logged_request


def _matches(record: Json) -> bool:
    return "run_type" in record and ("inputs" in record or "trace_id" in record)


def _read(record: Json, fetch: Fetch) -> Exchange:
    if record["run_type"] != "llm":
        raise Skipped(NOT_A_CALL)
    inputs, outputs, extra = (as_object(decoded(record.get(name))) for name in ("inputs", "outputs", "extra"))
    metadata, parameters = as_object(extra.get("metadata")), as_object(extra.get("invocation_params"))
    model, provider = metadata.get("ls_model_name"), metadata.get("ls_provider")
    messages = langchain.conversation_in(inputs)
    is_from_googles_sdk = messages is None and provider == "google" and "messages" in inputs
    if messages is not None:
        exchange = langchain.read_request(messages, parameters, metadata)
    else:
        exchange = logged_request(
            _for_gemini(inputs) if is_from_googles_sdk else inputs, {"model": model} | parameters, provider
        )
    exchange.id = record.get("id")
    if record.get("error"):
        set_failure(exchange, str(record["error"]))
        return exchange
    usage = langchain.usage_of(outputs.pop("usage_metadata", None) or metadata.get("usage_metadata"))
    facts = AnswerFacts(model=model, usage=usage)
    facts.saves_ending = inputs.get("stream") is True or (provider == "anthropic" and "id" in outputs)
    if langchain.is_result(outputs):
        langchain.set_result(exchange, outputs, facts)
    elif is_from_googles_sdk and "content" in outputs:
        set_answer(exchange, _geminis_answer(outputs, inputs, facts), facts)
    elif is_answer(outputs):
        set_answer(exchange, outputs, facts)
    else:  # A traced function's value is wrapped.
        set_answer(exchange, outputs.get("output") or outputs.get("message") or outputs, facts)
    return exchange


def _for_gemini(inputs: Json) -> Json:
    """The wrapper turns `contents` into something like Chat's turns, and leaves the SDK's `config` as it is."""
    contents = []
    for position, turn in enumerate(map(as_object, as_list(inputs["messages"]))):
        content = turn.get("content")
        blocks = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
        parts = [_geminis_part(as_object(block), f"request.contents.{position}.parts") for block in blocks]
        contents.append({"role": "model" if turn.get("role") == "assistant" else turn.get("role"), "parts": parts})
    if contents and contents[-1]["role"] == "model":
        raise Rejected("not-replayable", "request.contents: LangSmith does not save the last turn if it is a bare text")
    return {name: value for name, value in inputs.items() if name != "messages"} | {"contents": contents}


def _geminis_part(block: Json, path: str) -> Json:
    kind = block.get("type")
    inner = as_object(block.get(str(kind)))
    match kind:
        case "text":
            return {"text": block.get("text")}
        case "image_url":
            head, _, data = str(inner.get("url")).partition(";base64,")
            return {"inline_data": {"mime_type": head.removeprefix("data:"), "data": data}}
        case "function_call":
            return {kind: {"id": inner.get("id"), "name": inner.get("name"), "args": inner.get("arguments")}}
        case "function_response":
            return {kind: inner}
    raise unread(path, kind)


def _geminis_answer(outputs: Json, inputs: Json, facts: AnswerFacts) -> Any:
    config, is_stream = as_object(inputs.get("config")), "role" not in outputs
    has_thought = facts.usage is not None and facts.usage.reasoning_tokens
    shows_thoughts = as_object(config.get("thinking_config")).get("include_thoughts")
    texts = [block for block in as_list(outputs["content"]) if as_object(block).get("type") == "text"]
    # A stream's text leaves its thoughts out, but that of an earlier turn does not.
    may_hold_thoughts = not is_stream or len(as_list(inputs["messages"])) > 1
    if has_thought and may_hold_thoughts and (shows_thoughts or len(texts) > 1):
        raise Rejected("not-replayable", "response: LangSmith saves Gemini's thoughts as if they were its answer")
    has_usage = facts.usage is not None and facts.usage.output_tokens > 0  # It comes in the last chunk.
    if is_stream and (config.get("tools") or not has_usage):  # Only its text is saved, so there may have been calls.
        facts.endings.append(BROKEN_OFF)
    return outputs | {"role": "assistant"}


READER = Reader("langsmith", _matches, _read, is_trace=True)
