"""Endings and token counts mean the same after translation."""

import pytest

from milena.ir import Translator
from tests.ir.bodies import (
    ANTHROPIC,
    BEDROCK,
    CHAT,
    GEMINI,
    RESPONSES,
    chat_answer,
    claude_answer,
    gemini_answer,
    response,
)


def test_a_refusal_keeps_its_text_and_is_no_normal_end():
    body, _ = response(CHAT, ANTHROPIC, chat_answer({"content": None, "refusal": "No."}))
    assert (body["content"], body["stop_reason"]) == ([{"type": "text", "text": "No."}], "refusal")


def test_a_blocked_prompt_is_a_filter_stop():
    body, _ = response(GEMINI, CHAT, {"promptFeedback": {"blockReason": "SAFETY"}})
    assert body["choices"][0]["finish_reason"] == "content_filter"


def test_an_ending_that_the_target_has_no_word_for_is_material_and_not_a_stop():
    body, losses = response(GEMINI, CHAT, gemini_answer(finish="MALFORMED_FUNCTION_CALL"))
    assert body["choices"][0]["finish_reason"] == "length"
    assert losses == {"response.candidates.0.finishReason": "finish-reason"}


def test_a_cut_off_answer_is_incomplete_and_back():
    there, _ = response(CHAT, RESPONSES, chat_answer({"reasoning_content": "Hm."}, "length"))
    assert (there["status"], there["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    [choice] = response(RESPONSES, CHAT, there)[0]["choices"]
    assert (choice["finish_reason"], choice["message"]["reasoning_content"]) == ("length", "Hm.")


def test_a_stop_after_a_call_is_a_tool_stop_and_the_call_gets_an_id():
    answer = gemini_answer({"text": "Looking."}, {"functionCall": {"name": "departures"}})
    [choice] = response(GEMINI, CHAT, answer)[0]["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["arguments"]) == ("tool_calls", "{}")
    assert call["id"] != response(GEMINI, CHAT, answer, key="other")[0]["choices"][0]["message"]["tool_calls"][0]["id"]


USAGE_BY_FORMAT = {
    CHAT: {
        "prompt_tokens": 100,
        "completion_tokens": 34,
        "total_tokens": 134,
        "prompt_tokens_details": {"cached_tokens": 80, "cache_write_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 30},
    },
    ANTHROPIC: {
        "input_tokens": 20,
        "output_tokens": 34,
        "cache_read_input_tokens": 80,
        "cache_creation_input_tokens": 0,
        "output_tokens_details": {"thinking_tokens": 30},
    },
    GEMINI: {
        "promptTokenCount": 100,
        "cachedContentTokenCount": 80,
        "candidatesTokenCount": 4,
        "thoughtsTokenCount": 30,
        "totalTokenCount": 134,
    },
}
ANSWERS = {
    CHAT: chat_answer(usage=USAGE_BY_FORMAT[CHAT]),
    ANTHROPIC: claude_answer(usage=USAGE_BY_FORMAT[ANTHROPIC]),
    GEMINI: gemini_answer({"text": "Soon."}, usageMetadata=USAGE_BY_FORMAT[GEMINI]),
}


@pytest.mark.parametrize("source", ANSWERS)
@pytest.mark.parametrize("target", ANSWERS)
def test_usage_is_arithmetic(source, target):
    body, _ = response(source, target, ANSWERS[source])
    assert body["usageMetadata" if target == GEMINI else "usage"] == USAGE_BY_FORMAT[target]


def test_bedrock_counts_cached_tokens_beside_the_input():
    usage = response(GEMINI, BEDROCK, ANSWERS[GEMINI])[0]["usage"]
    assert usage == {"inputTokens": 20, "outputTokens": 34, "totalTokens": 134, "cacheReadInputTokens": 80}


@pytest.mark.parametrize(
    ("extra", "counts"),
    [
        ({"total_tokens": 17, "prompt_cache_hit_tokens": 8, "prompt_cache_miss_tokens": 2}, (10, 8, 7)),
        ({"total_tokens": 47}, (10, None, 37)),
    ],
    ids=["DeepSeek's cached tokens", "reasoning in the total alone"],
)
def test_compatible_servers_count_in_their_own_ways(extra, counts):
    answer = chat_answer(usage={"prompt_tokens": 10, "completion_tokens": 7, **extra})
    usage = Translator(CHAT, ANTHROPIC).response(answer).usage
    assert (usage.input_tokens, usage.cache_read_tokens, usage.output_tokens) == counts


def test_missing_usage_is_reported_where_the_target_needs_one():
    assert response(CHAT, ANTHROPIC, chat_answer())[1] == {"response.usage": "usage-missing"}
    assert "usageMetadata" not in response(CHAT, GEMINI, chat_answer())[0]


def test_a_citations_span_counts_characters_of_the_joined_text():
    cited = {
        "type": "web_search_result_location",
        "url": "https://example.com",
        "encrypted_index": "",
        "cited_text": "",
    }
    blocks = [{"type": "text", "text": "Říká "}, {"type": "text", "text": "soon.", "citations": [cited]}]
    [note] = response(ANTHROPIC, CHAT, claude_answer(*blocks))[0]["choices"][0]["message"]["annotations"]
    assert (note["url_citation"]["start_index"], note["url_citation"]["end_index"]) == (5, 10)


def test_geminis_spans_count_bytes():
    answer = gemini_answer({"text": "Říká soon."})
    answer["candidates"][0]["groundingMetadata"] = {
        "groundingChunks": [{"web": {"uri": "https://example.com"}}],
        "groundingSupports": [{"segment": {"startIndex": 8, "endIndex": 13}, "groundingChunkIndices": [0]}],
    }
    [note] = response(GEMINI, RESPONSES, answer)[0]["output"][0]["content"][0]["annotations"]
    assert (note["start_index"], note["end_index"]) == (5, 10)


@pytest.mark.parametrize("answer", [chat_answer(choices=[]), chat_answer(finish=None)], ids=["no choice", "no reason"])
def test_an_answer_that_does_not_say_it_ended_is_a_material_loss(answer):
    assert "finish-reason" in response(CHAT, GEMINI, answer)[1].values()
