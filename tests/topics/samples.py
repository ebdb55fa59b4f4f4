"""Small bodies, and a way to set up topics, for the tests in this folder."""

import asyncio

from milena.topics.config import load_config
from milena.topics.provision.create import create_topics

TO_ANTHROPIC = {"llm-format": "openai-chat", "llm-to": "anthropic"}
AUDIO = [{"type": "input_audio", "input_audio": {"format": "wav", "data": "UklGRg=="}}]


def provision(servers, prefix, file=None, partitions=2):
    config = load_config(file, bootstrap_servers=servers, prefix=prefix)
    asyncio.run(create_topics(config, partitions))
    return config


def flags(config):
    return ["--bootstrap-servers", config.kafka.bootstrap_servers, "--prefix", config.prefix]


def chat_request(content="Hello", **members):
    return {
        "model": "gpt-4.1",
        "max_completion_tokens": 50,
        "messages": [{"role": "user", "content": content}],
        **members,
    }


def chat_response(message):
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
    return {
        "id": "c1",
        "object": "chat.completion",
        "created": 1,
        "model": "gpt-4.1",
        "choices": [choice],
        "usage": usage,
    }


def chat_chunks(*texts):
    shared = {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "gpt-4.1"}
    choices = [*({"delta": {"content": text}} for text in texts), {"delta": {}, "finish_reason": "stop"}]
    return [*({**shared, "choices": [{"index": 0, **choice}]} for choice in choices), "[DONE]"]


def anthropic_message(text):
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "claude-sonnet-4-5",
        "content": [{"type": "text", "text": text}] if text else [],
        "stop_reason": "end_turn" if text else None,
        "usage": {"input_tokens": 3, "output_tokens": 2},
    }


def anthropic_events(*texts):
    return [
        {"type": "message_start", "message": anthropic_message("")},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}} for text in texts),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 2}},
        {"type": "message_stop"},
    ]


def chat_text(chunks):
    choices = (choice for chunk in chunks if chunk != "[DONE]" for choice in chunk.get("choices", ()))
    return "".join(choice["delta"].get("content") or "" for choice in choices)
