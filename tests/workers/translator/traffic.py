"""Made-up provider traffic for the worker's tests, the fault run and the benchmarks."""

import json
import random

DONE = b"[DONE]"


def encode(value):
    return value if isinstance(value, bytes) else json.dumps(value, separators=(",", ":")).encode()


def chat_request(text="Is the ferry running today?", **members):
    return {"model": "gpt-4o", "max_tokens": 64, "messages": [{"role": "user", "content": text}], **members}


def anthropic_message(text="It is.", content=None, stop_reason="end_turn"):
    return {
        "id": "msg_whole",
        "type": "message",
        "role": "assistant",
        "model": "claude-sonnet-4-5",
        "content": [{"type": "text", "text": text}] if content is None else content,
        "stop_reason": stop_reason,
        "stop_sequence": None,
        "usage": {"input_tokens": 12, "output_tokens": 3},
    }


def anthropic_stream(name, pieces, tool=None):
    """`pieces` are text deltas or, with a `tool`, fragments of its arguments."""
    start = {**anthropic_message(content=[], stop_reason=None), "id": f"msg_{name}"}
    if tool:
        block = {"type": "tool_use", "id": f"toolu_{name}", "name": tool, "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
    else:
        block = {"type": "text", "text": ""}
        deltas = [{"type": "text_delta", "text": piece} for piece in pieces]
    finish = {"stop_reason": "tool_use" if tool else "end_turn", "stop_sequence": None}
    events = [
        {"type": "message_start", "message": start},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": finish, "usage": {"output_tokens": len(deltas)}},
        {"type": "message_stop"},
    ]
    return [encode(event) for event in events]


def chat_stream(name, pieces, tool=None):
    def chunk(delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return {"id": f"chatcmpl-{name}", "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o"} | {
            "choices": [choice]
        }

    if tool:
        call = {"index": 0, "id": f"call_{name}", "type": "function", "function": {"name": tool, "arguments": ""}}
        first = {"role": "assistant", "tool_calls": [call]}
        deltas = [{"tool_calls": [{"index": 0, "function": {"arguments": piece}}]} for piece in pieces]
    else:
        first, deltas = {"role": "assistant", "content": ""}, [{"content": piece} for piece in pieces]
    usage = {"prompt_tokens": 12, "completion_tokens": len(deltas), "total_tokens": 12 + len(deltas)}
    last = [chunk({}, "tool_calls" if tool else "stop"), chunk({}) | {"choices": [], "usage": usage}, DONE]
    return [encode(item) for item in (chunk(first), *map(chunk, deltas), *last)]


def bedrock_stream(pieces):
    """Every such stream has the same chunk 0."""
    usage = {"inputTokens": 12, "outputTokens": len(pieces), "totalTokens": 12 + len(pieces)}
    events = [
        {"messageStart": {"role": "assistant"}},
        *({"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": piece}}} for piece in pieces),
        {"contentBlockStop": {"contentBlockIndex": 0}},
        {"messageStop": {"stopReason": "end_turn"}},
        {"metadata": {"usage": usage, "metrics": {"latencyMs": 5}}},
    ]
    return [encode(event) for event in events]


STREAMS = {"anthropic": anthropic_stream, "openai-chat": chat_stream}


def words(name, count):
    return [f"{name}:{number} " for number in range(count)]


def stream_records(key, chunks, headers, numbered=True, end=True):
    """A stream as (key, value, headers) triples."""
    parts = [("chunk", chunk) for chunk in chunks] + [("end", b"")] * end
    return [
        (key, value, {**headers, "llm-kind": kind, **({"llm-seq": str(seq)} if numbered else {})})
        for seq, (kind, value) in enumerate(parts)
    ]


def interleave(streams, seed=0, width=None):
    """Shuffles streams together, each in its own order, with at most `width` open at once."""
    chance, waiting, running = random.Random(seed), iter(streams), []
    while True:
        while (width is None or len(running) < width) and (stream := next(waiting, None)) is not None:
            running.append(iter(stream))
        if not running:
            return
        index = chance.randrange(len(running))
        if (record := next(running[index], None)) is None:
            running[index] = running[-1]
            running.pop()
        else:
            yield record
