"""OpenInference, the convention of Arize Phoenix. Where a span has the provider's whole bodies, they are preferred."""

from typing import Any

from milena.ir.model import Json
from milena.workers.exchanges.exceptions import Rejected, Skipped
from milena.workers.exchanges.exchange import Exchange, as_list, as_object
from milena.workers.exchanges.json_text import decoded
from milena.workers.exchanges.readers.base import NOT_A_CALL
from milena.workers.exchanges.readers.conventions.attributes import CUT, NO_MESSAGES, numbered, whole_turns
from milena.workers.exchanges.rebuild import langchain
from milena.workers.exchanges.rebuild.answers import AnswerFacts, is_whole_answer, set_answer
from milena.workers.exchanges.rebuild.checks import unread
from milena.workers.exchanges.rebuild.requests import CONVERSATION_MEMBERS, is_turns, logged_request
from milena.workers.exchanges.rebuild.usage import usage_at

_USAGE = ("prompt", "completion", "prompt_details.cache_read", "completion_details.reasoning")
_CONVERSE_SETTINGS = ("maxTokens", "temperature", "topP", "stopSequences")
_HIDDEN = "__REDACTED__"


def read(attributes: Json, is_cut: bool) -> Exchange:
    if attributes["openinference.span.kind"] != "LLM":
        raise Skipped(NOT_A_CALL)
    parameters = as_object(decoded(attributes.get("llm.invocation_parameters")))
    exchange = _request(attributes, {"model": attributes.get("llm.model_name")} | parameters, is_cut)
    counts = {name.removeprefix("llm.token_count."): value for name, value in attributes.items()}
    usage = usage_at(counts, *_USAGE, written="prompt_details.cache_write", total="total")
    facts = AnswerFacts(None, attributes.get("llm.model_name"), usage, [attributes.get("llm.finish_reason")])
    answer = decoded(attributes.get("output.value"))
    if langchain.is_result(answer):
        langchain.set_result(exchange, answer, facts)
        return exchange
    facts.saves_ending = parameters.get("stream") is True or exchange.format == "bedrock"  # Converse always says.
    if not is_whole_answer(answer) and not (exchange.format == "bedrock" and _is_converse([answer])):
        _refuse_cut_texts(attributes, "output")
        messages = numbered(attributes, "llm.output_messages")
        answer = _one_answer([_turn(turn) | _thoughts(turn) for turn in messages])
    set_answer(exchange, answer, facts)
    return exchange


def _request(attributes: Json, members: Json, is_cut: bool) -> Exchange:
    provider = attributes.get("llm.system") or attributes.get("llm.provider")
    given = decoded(attributes.get("input.value"))
    body = as_object(given)
    if messages := langchain.conversation_in(body):
        metadata = {"ls_provider": provider} | as_object(decoded(attributes.get("metadata")))
        return langchain.read_request(messages, members, metadata)
    is_responses_prompt = "model" in body and isinstance(body.get("input"), str)
    if is_responses_prompt or any(is_turns(body.get(name)) for name in CONVERSATION_MEMBERS):
        in_config = as_object(body.get("generation_config"))  # Gemini's parameters repeat these
        return logged_request(body, {name: members[name] for name in members if name not in in_config}, provider)

    if is_cut:
        raise Rejected("not-replayable", CUT)
    _refuse_cut_texts(attributes, "input")
    flat_turns = whole_turns(attributes, "llm.input_messages")
    tools = [decoded(tool.get("tool.json_schema")) for tool in numbered(attributes, "llm.tools")]
    if _is_converse(given):
        return _converse_request(given, flat_turns, tools, members)
    if not flat_turns:
        raise Skipped(NO_MESSAGES)
    return logged_request([_turn(turn) for turn in flat_turns], members | ({"tools": tools} if tools else {}), provider)


def _refuse_cut_texts(attributes: Json, side: str) -> None:
    """A limit on the length of attributes leaves the whole body as broken JSON, and any text as long as that is cut."""
    whole = attributes.get(f"{side}.value")
    if isinstance(whole, str) and attributes.get(f"{side}.mime_type") == "application/json" and decoded(whole) is whole:
        texts = (value for name, value in attributes.items() if name.startswith(f"llm.{side}_messages."))
        if whole != _HIDDEN and any(len(str(text)) >= len(whole) for text in texts):
            raise Rejected("not-replayable", f"the span's {side} is cut; raise OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT")


def _is_converse(turns: Any) -> bool:
    """Its blocks have no `type`."""
    blocks = [block for turn in as_list(turns) for block in as_list(as_object(turn).get("content"))]
    return bool(blocks) and all(isinstance(block, dict) and "type" not in block for block in blocks)


def _converse_request(turns: list[Any], flat_turns: list[Json], tools: list[Any], members: Json) -> Exchange:
    """The body has the turns alone. The system prompt is only among the flat ones."""
    system = [flat for flat in flat_turns if flat.get("message.role") == "system"]
    texts = [each.get("message_content.text") for flat in system for each in numbered(flat, "message.contents")]
    texts = texts or [flat.get("message.content") for flat in system]
    choice = members.pop("toolChoice", None) or members.pop("tool_choice", None)
    settings = {name: members.pop(name) for name in _CONVERSE_SETTINGS if name in members}
    members |= {
        "inferenceConfig": settings,
        "system": [{"text": text} for text in texts] or None,
        "toolConfig": {"tools": tools, "toolChoice": choice} if tools else None,
    }
    return logged_request(turns, members)


def _turn(flat: Json) -> Json:
    turn = {"role": flat.get("message.role"), "content": flat.get("message.content")}
    parts = [part for part in map(_part, numbered(flat, "message.contents")) if part]
    if parts and not turn["content"]:
        only_text = all(part["type"] == "text" for part in parts)
        turn["content"] = "".join(str(part["text"]) for part in parts) if only_text else parts
    if calls := numbered(flat, "message.tool_calls"):
        turn["tool_calls"] = [_call(call) for call in calls]
    if call_id := flat.get("message.tool_call_id"):
        turn |= {"role": "tool", "tool_call_id": call_id}
    return turn


def _call(flat: Json) -> Json:
    function = {name: flat.get(f"tool_call.function.{name}") for name in ("name", "arguments")}
    return {"id": flat.get("tool_call.id")} | function


def _part(flat: Json) -> Json | None:
    """None for the model's reasoning, and for a call, which `tool_calls` has too."""
    if url := flat.get("message_content.image.image.url"):
        return {"type": "image_url", "image_url": {"url": url}}
    kind = flat.get("message_content.type", "text")
    if kind == "text" and "message_content.text" in flat:
        return {"type": "text", "text": flat["message_content.text"]}
    if kind in ("reasoning", "tool_use"):
        return None
    raise unread("llm.messages.contents", kind)


def _thoughts(flat: Json) -> Json:
    parts = (part for part in numbered(flat, "message.contents") if part.get("message_content.type") == "reasoning")
    text = "".join(str(part.get("message_content.text", "")) for part in parts)
    return {"reasoning_content": text} if text else {}


def _one_answer(turns: list[Json]) -> Json | list[Json]:
    """Several messages are the choices of a Chat answer, or if one is only calls, the items of a Responses answer."""
    turns = [turn | {"role": "assistant"} for turn in turns if turn["content"] != _HIDDEN]
    if len(turns) < 2 or all(turn["content"] for turn in turns):
        return turns
    calls = [call for turn in turns for call in turn.get("tool_calls", ())]
    text = "".join(turn["content"] for turn in turns if isinstance(turn["content"], str))
    thoughts = "".join(turn.get("reasoning_content", "") for turn in turns)
    return {"role": "assistant", "content": text or None, "tool_calls": calls, "reasoning_content": thoughts or None}
