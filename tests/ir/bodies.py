"""Small bodies in each format, and short ways to translate them."""

import json

from milena.ir import Translator

CHAT, RESPONSES, ANTHROPIC, GEMINI, BEDROCK = "openai-chat", "openai-responses", "anthropic", "gemini", "bedrock"
MODELS = {
    CHAT: "gpt-5",
    RESPONSES: "gpt-5",
    ANTHROPIC: "claude-sonnet-4-5",
    GEMINI: "gemini-3-flash-preview",
    BEDROCK: "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
}
ASK = {"role": "user", "content": "When is the next tram?"}
SCHEMA = {"type": "object", "properties": {"stop": {"type": "string"}}}
CLOSED_SCHEMA = {**SCHEMA, "required": ["stop"], "additionalProperties": False}


def codes(result):
    return {loss.path: loss.code for loss in result.losses}


def request(source, target, body, model=None, **options):
    """The translated body, and the loss code at each path."""
    result = Translator(source, target, model=model or MODELS[target], allow_loss="all", **options).request(body)
    return json.loads(result.data), codes(result)


def response(source, target, body, **options):
    result = Translator(source, target).response(body, **options)
    return json.loads(result.data), codes(result)


def streamed(source, target, chunks, **options):
    stream = Translator(source, target).stream(**options)
    steps = [*map(stream.feed, chunks), stream.end()]
    return ["[DONE]" if data == b"[DONE]" else json.loads(data) for step in steps for data in step.data]


def folded(source, target, chunks):
    [body] = streamed(source, target, chunks, buffered=True)
    return body


def chat(*messages, **members):
    return {"model": "m", "messages": list(messages or [ASK]), **members}


def claude(*messages, **members):
    return {"model": "m", "max_tokens": 4000, "messages": list(messages or [ASK]), **members}


def responses(*items, **members):
    return {"model": "m", "input": list(items or [ASK]), **members}


def gemini(*turns, **members):
    """Turns alternate, the user's first."""
    turns = turns or [[{"text": "When is the next tram?"}]]
    return {
        "contents": [{"role": ("user", "model")[n % 2], "parts": parts} for n, parts in enumerate(turns)],
        **members,
    }


def chat_tool(name="departures", schema=SCHEMA, **members):
    return {"type": "function", "function": {"name": name, "parameters": schema, **members}}


def chat_calls(*ids, name="departures", arguments="{}"):
    calls = [{"id": each, "type": "function", "function": {"name": name, "arguments": arguments}} for each in ids]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def chat_result(call_id, content="In two minutes."):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def claude_step(content, name="departures", before=(), after=()):
    """A question, a call and its result."""
    use = {"type": "tool_use", "id": "toolu_1", "name": name, "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": content}
    return ASK, {"role": "assistant", "content": [*before, use]}, {"role": "user", "content": [result, *after]}


def chat_answer(message=None, finish="stop", **members):
    choice = {
        "index": 0,
        "message": {"role": "assistant", **(message or {"content": "Soon."})},
        "finish_reason": finish,
    }
    return {"id": "c1", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice], **members}


def claude_answer(*blocks, stop="end_turn", usage=None):
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": list(blocks or [{"type": "text", "text": "Soon."}]),
        "stop_reason": stop,
        "usage": usage or {"input_tokens": 5, "output_tokens": 2},
    }


def gemini_answer(*parts, finish="STOP", **members):
    candidate = {"content": {"role": "model", "parts": list(parts)}, **({"finishReason": finish} if finish else {})}
    return {"candidates": [candidate], "responseId": "g1", "modelVersion": "m", **members}


def chat_chunk(delta=None, finish=None, **members):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    return {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices, **members}


def blocks_of(body, kind):
    """The blocks of one type in an Anthropic request."""
    lists = [message["content"] for message in body["messages"] if isinstance(message["content"], list)]
    return [block for blocks in lists for block in blocks if block["type"] == kind]


def claude_events(*blocks, stop="end_turn"):
    """A stream from (opening block, deltas, members of the closing event) for each block."""
    events = [{"type": "message_start", "message": claude_answer() | {"content": [], "stop_reason": None}}]
    for index, (block, deltas, closing) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index, **closing})
    ending = {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 2}}
    return [*events, ending, {"type": "message_stop"}]


def responses_answer(*items, **members):
    head = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "status": "completed"}
    return head | {"output": list(items), **members}


def responses_message(text, item_id="msg_1", **members):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"id": item_id, "type": "message", "role": "assistant", "content": content, **members}


def call_chunks(*pieces, finish="tool_calls"):
    """A Chat stream with one delta for each (index, id, name, arguments)."""
    entries = [
        {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}
        for index, call_id, name, arguments in pieces
    ]
    return [*(chat_chunk({"tool_calls": [entry]}) for entry in entries), chat_chunk({}, finish), "[DONE]"]


def material(source, target, body, model=None, **options):
    """The codes of a request's material losses."""
    result = Translator(source, target, model=model or MODELS[target], allow_loss="all", **options).request(body)
    return {loss.code for loss in result.losses if loss.severity == "material"}
