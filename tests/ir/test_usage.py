"""Token counts that providers and gateways state in unusual ways."""

import json

import pytest

from milena.ir import Translator
from tests.ir.bodies import (
    ANTHROPIC,
    BEDROCK,
    CHAT,
    GEMINI,
    RESPONSES,
    chat_answer,
    chat_chunk,
    claude_answer,
    claude_events,
    folded,
    response,
)


def counts(usage):
    return usage.input_tokens, usage.cache_read_tokens or 0, usage.cache_write_tokens or 0, usage.output_tokens


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        (
            {"prompt_tokens": 7, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 163}},
            (170, 163, 0, 1),
        ),
        (
            {
                "prompt_tokens": 99,
                "completion_tokens": 1,
                "cache_read_input_tokens": 60,
                "cache_creation_input_tokens": 9,
            },
            (99, 60, 9, 1),
        ),
        ({"input_tokens": 7, "output_tokens": 1, "total_tokens": 8}, (7, 0, 0, 1)),
    ],
    ids=["cache beside the prompt", "Claude's names", "the names of Responses"],
)
def test_chat_usage(usage, expected):
    answer = chat_answer(usage=usage)
    assert counts(Translator(CHAT, ANTHROPIC).response(answer).usage) == expected
    assert json.loads(Translator("ir", CHAT).response(Translator(CHAT, "ir").response(answer).data).data) == answer


def test_a_compaction_is_counted():
    usage = {"input_tokens": 20, "output_tokens": 5}
    usage["iterations"] = [
        {"type": "compaction", "input_tokens": 900, "output_tokens": 70},
        {"type": "message", **usage},
    ]
    events = claude_events()
    events[-2]["usage"] = usage
    for body in (response(ANTHROPIC, CHAT, claude_answer(usage=usage))[0], folded(ANTHROPIC, CHAT, events)):
        assert (body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"]) == (920, 75)


def test_zeros_at_the_end_of_a_stream_do_not_replace_the_input():
    events = claude_events()
    events[-2]["usage"] = {"input_tokens": 0, "output_tokens": 9}
    assert folded(ANTHROPIC, CHAT, events)["usage"]["total_tokens"] == 14
    real, zeros = ({"prompt_tokens": n, "completion_tokens": n} for n in (4, 0))
    chunks = [chat_chunk({"content": "Hi"}, "stop", usage=real), chat_chunk(usage=zeros)]
    assert folded(CHAT, GEMINI, chunks)["usageMetadata"]["totalTokenCount"] == 8


def test_usage_inside_a_choice():
    last = chat_chunk({"content": "Hi"}, "stop")
    last["choices"][0]["usage"] = {"prompt_tokens": 120, "completion_tokens": 7}
    assert folded(CHAT, ANTHROPIC, [last])["usage"]["input_tokens"] == 120


def test_the_tier_that_served_the_answer_is_carried():
    answer = chat_answer(service_tier="priority", usage={"prompt_tokens": 1, "completion_tokens": 1})
    assert response(CHAT, RESPONSES, answer)[0]["service_tier"] == "priority"
    assert response(CHAT, ANTHROPIC, answer)[0]["usage"]["service_tier"] == "priority"
    assert response(CHAT, GEMINI, answer)[0]["usageMetadata"]["serviceTier"] == "priority"
    assert response(CHAT, BEDROCK, answer)[0]["serviceTier"] == {"type": "priority"}
