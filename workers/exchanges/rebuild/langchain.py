"""LangChain's messages and results, which LangSmith, OpenInference, Langfuse and MLflow each save in their own way.

A message has LangChain's members, such as `tool_calls`, around the provider's own blocks, which may repeat the calls
and keep what a stream left in them. The settings are in the provider's words too. So a call to Claude is put back into
Anthropic's format, and any other into Chat's.
"""

from typing import Any

from milena.ir.model import Json, Usage
from milena.workers.exchanges.exceptions import Rejected
from milena.workers.exchanges.exchange import Exchange, as_list, as_object, as_text
from milena.workers.exchanges.json_text import decoded
from milena.workers.exchanges.rebuild.answers import AnswerFacts, set_answer
from milena.workers.exchanges.rebuild.chat_turns import mended, nested_call
from milena.workers.exchanges.rebuild.checks import unread
from milena.workers.exchanges.rebuild.requests import request_members
from milena.workers.exchanges.rebuild.usage import token_usage

# By the start of a message's class or type.
_ROLES = {"system": "system", "human": "user", "ai": "assistant", "tool": "tool"}
_CALL_BLOCKS = ("tool_use", "tool_call", "tool_call_chunk", "function_call", "invalid_tool_call")
_TEXT_BLOCKS = ("text", "input_text", "output_text")
_CHAT_BLOCKS = ("image_url", "input_audio", "refusal")
_LEFT_BY_A_STREAM = ("index", "partial_json")
_STATED_SETTINGS = {"ls_model_name": "model", "ls_temperature": "temperature", "ls_max_tokens": "max_tokens"}
_ENDINGS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "normalized_finish_reason", "status")
_STILL_RUNNING = ("queued", "in_progress")


def conversation_in(inputs: Any) -> list[Any] | None:
    """The messages, if these are the inputs of a chat model: a list of conversations, of which a call has one."""
    conversations = as_list(as_object(inputs).get("messages"))
    if not conversations or not isinstance(conversations[0], list):
        return None
    if len(conversations) > 1:
        raise Rejected("invalid-shape", "inputs.messages: expected the one conversation of a call")
    return conversations[0]


def read_request(messages: list[Any], parameters: Json, metadata: Json) -> Exchange:
    """`metadata` has the members that begin with `ls_`, which are the same for every provider."""
    members = request_members(parameters | as_object(parameters.get("model_kwargs")))
    members.pop("max_output_tokens", None)  # Google's, which is among the stated ones
    stated = {own: metadata[name] for name, own in _STATED_SETTINGS.items() if metadata.get(name) is not None}
    if "max_completion_tokens" in members:
        stated.pop("max_tokens", None)
    members = stated | ({"stop": metadata["ls_stop"]} if metadata.get("ls_stop") else {}) | members
    turns = [(_turn(message), f"request.messages.{position}") for position, message in enumerate(messages)]
    if metadata.get("ls_provider") == "anthropic":
        return Exchange(format="anthropic", request=_anthropic_request(turns, members))
    if schema := as_object(parameters.get("response_json_schema")):
        members["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    chat = [_chat_turn(turn, path) for turn, path in turns]
    return Exchange(format="openai-chat", request=mended(members | {"messages": chat}))


def is_result(outputs: Any) -> bool:
    return isinstance(as_object(outputs).get("generations"), list)


def set_result(exchange: Exchange, outputs: Json, facts: AnswerFacts) -> None:
    """From an `LLMResult`, which has a list of choices for each conversation."""
    listed = outputs["generations"]
    generations = [as_object(each) for each in (listed[0] if listed and isinstance(listed[0], list) else listed)]
    for generation in generations[:1]:
        fields = _fields(generation.get("message"))
        about = _about(generation)
        facts.endings += endings_in(generation)
        facts.saves_ending = generation.get("type") == "ChatGenerationChunk" or about.get("status") in _STILL_RUNNING
        facts.id = facts.id or about.get("id")
        facts.model = about.get("model_name") or about.get("model") or facts.model
        facts.usage = usage_of(fields.get("usage_metadata")) or facts.usage
    messages = [each.get("message") or {"role": "assistant", "content": each.get("text")} for each in generations]
    set_messages(exchange, messages, facts)


def set_messages(exchange: Exchange, messages: list[Any], facts: AnswerFacts) -> None:
    """One for each choice."""
    turns = [_turn(message) | {"role": "assistant"} for message in messages]
    if exchange.format == "anthropic":
        set_answer(exchange, [_anthropic_turn(turn) for turn in turns], facts)
    else:
        set_answer(exchange, [_chat_turn(turn, "response", is_answer=True) for turn in turns], facts)


def endings_in(generation: Any) -> list[str]:
    """The words for how a choice ended. Of a stream's chunks, only the one that ends it has any."""
    about = _about(_fields(generation))
    words = [*map(about.get, _ENDINGS), as_object(about.get("incomplete_details")).get("reason")]
    return [word for word in filter(None, map(as_text, words)) if word not in _STILL_RUNNING]


def _about(generation: Json) -> Json:
    of_message = _fields(generation.get("message")).get("response_metadata")
    return as_object(generation.get("generation_info")) | as_object(of_message)


def usage_of(logged: Any) -> Usage | None:
    usage = as_object(logged)
    of_input, of_output = (as_object(usage.get(f"{side}_token_details")) for side in ("input", "output"))
    return token_usage(
        usage.get("input_tokens"),
        usage.get("output_tokens"),
        of_input.get("cache_read"),
        of_output.get("reasoning"),
        written=of_input.get("cache_creation"),
        total=usage.get("total_tokens"),
    )


def _fields(message: Any) -> Json:
    message = as_object(message)
    return as_object(message.get("kwargs") or message.get("data")) or message


def _turn(message: Any) -> Json:
    """The message's fields, with its role, its content as blocks, and its calls as Chat has them."""
    fields = _fields(message)
    class_path = as_list(as_object(message).get("id"))
    kind = str(class_path[-1] if class_path else fields.get("type")).lower()
    role = fields.get("role") or next((role for start, role in _ROLES.items() if kind.startswith(start)), None)
    content = fields.get("content")
    listed = content if isinstance(content, list) else [content] if content else []
    blocks = [{"type": "text", "text": each} if isinstance(each, str) else as_object(each) for each in listed]
    # A call whose arguments did not parse is kept apart, and must not vanish.
    calls = as_list(fields.get("tool_calls")) + as_list(fields.get("invalid_tool_calls"))
    calls = calls or as_list(as_object(fields.get("additional_kwargs")).get("tool_calls"))
    calls = calls or [_call_in(block) for block in blocks if block.get("type") in _CALL_BLOCKS]
    return fields | {"role": role, "blocks": blocks, "calls": [as_object(nested_call(call)) for call in calls]}


def _call_in(block: Json) -> Json:
    arguments = next(filter(None, map(block.get, ("partial_json", "input", "args", "arguments"))), None)
    return {"id": block.get("call_id") or block.get("id"), "name": block.get("name"), "arguments": arguments}


def _chat_turn(turn: Json, path: str, is_answer: bool = False) -> Json:
    added = as_object(turn.get("additional_kwargs"))
    if added.get("function_call") and not turn["calls"]:  # For Gemini it has only the last of the turn's calls.
        raise unread(f"{path}.additional_kwargs", "function_call")
    parts, thoughts = [], [added.get("reasoning_content"), *_thoughts_in(as_object(added.get("reasoning")))]
    for position, block in enumerate(turn["blocks"]):
        if block.get("type") in ("thinking", "reasoning", "reasoning_content"):
            thoughts += _thoughts_in(as_object(block.get("reasoning_content")) or block)
        elif block.get("type") not in _CALL_BLOCKS:
            parts.append(_chat_part(block, f"{path}.content.{position}"))
    is_text = all(part["type"] == "text" for part in parts) and (is_answer or len(parts) < 2)
    chat: Json = {"role": turn["role"], "content": "".join(part["text"] for part in parts) if is_text else parts}
    if turn["calls"]:
        chat |= {"content": chat["content"] or None, "tool_calls": turn["calls"]}
    thought = "".join(each for each in thoughts if isinstance(each, str))
    others = {
        "name": turn["role"] != "tool" and turn.get("name"),
        "tool_call_id": turn.get("tool_call_id"),
        "refusal": added.get("refusal") or turn.get("refusal"),
        "reasoning_content": is_answer and thought,  # LangChain sends none back to Chat.
    }
    return chat | {name: value for name, value in others.items() if value}


def _thoughts_in(block: Json) -> list[Any]:
    listed = as_list(block.get("summary")) or as_list(block.get("content"))  # a reasoning item of Responses
    return [*map(block.get, ("thinking", "reasoning", "text")), *(as_object(each).get("text") for each in listed)]


def _chat_part(block: Json, path: str) -> Json:
    kind = block.get("type")
    if kind in _TEXT_BLOCKS and isinstance(block.get("text"), str):
        return {"type": "text", "text": block["text"]}
    if kind in (*_CHAT_BLOCKS, "file") and block.get(kind):
        is_bare_link = kind == "image_url" and isinstance(block[kind], str)
        return {"type": kind, kind: {"url": block[kind]} if is_bare_link else block[kind]}
    if kind in ("image", "input_image", "file") and (url := _url_in(block)):
        named = {"file_data": url, "filename": block.get("filename") or "document"}
        return {"type": "file", "file": named} if kind == "file" else {"type": "image_url", "image_url": {"url": url}}
    raise unread(path, kind)


def _url_in(block: Json) -> str | None:
    """Of a medium in LangChain's own block, in Chat's or in Responses'."""
    if data := block.get("base64") or block.get("data"):
        return f"data:{block.get('mime_type')};base64,{data}"
    link = block.get("url") or block.get("image_url")
    return as_text(as_object(link).get("url") or link)


def _anthropic_request(turns: list[tuple[Json, str]], members: Json) -> Json:
    if stop := members.pop("stop", None):
        members["stop_sequences"] = stop
    if tools := as_list(members.get("tools")):
        members["tools"] = [_anthropic_tool(as_object(tool)) for tool in tools]
    messages: list[Json] = []
    for turn in (_anthropic_turn(turn) for turn, _ in turns):
        if turn["role"] == "system" and not messages:
            members["system"] = as_list(members.get("system")) + (turn["content"] or [{"type": "text", "text": ""}])
        elif messages and _is_results(messages[-1]) and _is_results(turn):
            messages[-1]["content"] += turn["content"]
        else:
            messages.append(turn)
    return members | {"messages": messages}


def _is_results(turn: Json) -> bool:
    return any(block.get("type") == "tool_result" for block in turn["content"][-1:])


def _anthropic_tool(tool: Json) -> Json:
    if not (function := dict(as_object(tool.get("function")))):
        return tool
    schema = function.pop("parameters", None) or {"type": "object"}
    return function | {"input_schema": schema}


def _anthropic_turn(turn: Json) -> Json:
    blocks = [_anthropic_block(block) for block in turn["blocks"] if block.get("type") not in _CALL_BLOCKS]
    if turn["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": turn.get("tool_call_id") or "", "content": blocks}
        return {"role": "user", "content": [result | ({"is_error": True} if turn.get("status") == "error" else {})]}
    for call in turn["calls"]:
        function = as_object(call.get("function"))
        use = {"id": call.get("id") or "", "name": function.get("name"), "input": decoded(function.get("arguments"))}
        blocks.append({"type": "tool_use"} | use)
    return {"role": turn["role"], "content": blocks}


def _anthropic_block(block: Json) -> Json:
    if block.get("type") in ("image", "image_url", "file") and (url := _url_in(block)):
        head, is_inline, data = url.partition(";base64,")
        inline = {"type": "base64", "media_type": head.removeprefix("data:"), "data": data}
        kind = "document" if block["type"] == "file" else "image"
        return {"type": kind, "source": inline if is_inline else {"type": "url", "url": url}}
    if block.get("partial_json"):  # the arguments of a tool that Anthropic runs
        block = block | {"input": decoded(block["partial_json"])}
    return {name: value for name, value in block.items() if value is not None and name not in _LEFT_BY_A_STREAM}
