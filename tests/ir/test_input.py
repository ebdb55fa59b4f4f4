"""What a body is, and what a JSON parser would hide of it."""

import json
import random

import pytest

from milena.ir import TranslationError, Translator, detect_format
from milena.ir.bodies import parse_record
from milena.ir.jsonio import MAX_DEPTH, dump
from tests.ir.bodies import (
    ANTHROPIC,
    ASK,
    BEDROCK,
    CHAT,
    GEMINI,
    RESPONSES,
    blocks_of,
    chat,
    chat_answer,
    chat_calls,
    chat_result,
    request,
    response,
)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"model": "text-embedding-3-small", "input": "A river."}, "embeddings"),
        ({"model": "house", "input": ["A river.", "A bridge."]}, "embeddings"),
        ({"model": "house", "input": "A river.", "dimensions": 256}, "embeddings"),
        ({"model": "house", "input": "Hi.", "voice": "alloy"}, "speech"),
        ({"model": "omni-moderation-latest", "input": "Hi."}, "moderation"),
    ],
)
def test_another_apis_request_is_refused_by_name(body, named):
    with pytest.raises(TranslationError, match=named):
        detect_format(body, "request")
    with pytest.raises(TranslationError, match=named):
        Translator(RESPONSES, CHAT).request(body)


def test_an_input_among_unknown_members_is_not_guessed_to_be_a_chat():
    body = {"model": "house", "input": "A river.", "normalize": True}
    with pytest.raises(TranslationError, match="nothing shows that it is a chat"):
        detect_format(body, "request")
    assert detect_format(body | {"max_output_tokens": 50}, "request") == RESPONSES
    assert detect_format({"model": "gpt-6-luna", "input": "A river."}, "request") == RESPONSES


def test_an_answer_of_the_old_completions_api_is_not_read_as_an_empty_chat():
    with pytest.raises(TranslationError, match="Completions"):
        response(CHAT, GEMINI, {"choices": [{"text": "Soon.", "finish_reason": "stop"}]})


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ('{"messages": [{"role": "user", "content": "a"}], "messages" : []}', "request.messages"),
        ('{"messages": [{"role": "user", "content": "a", "content": "b\\u003a"}]}', "request.messages.0.content"),
    ],
)
def test_a_request_with_a_member_given_twice_is_refused(text, path):
    with pytest.raises(TranslationError, match="given twice") as refusal:
        Translator(CHAT, GEMINI).request(text)
    assert refusal.value.path == path


def test_a_member_given_twice_alike_loses_nothing():
    assert Translator(CHAT, GEMINI).request(json.dumps(chat())[:-1] + ', "model": "m"}').losses == []


def test_an_answer_with_a_member_given_twice_is_delivered_and_reported():
    text = json.dumps(chat_answer())[:-1] + ', "model": "other"}'
    assert response(CHAT, GEMINI, text)[1] == {"response.model": "duplicate-key"}


@pytest.mark.parametrize("encode", [lambda body: body, json.dumps, lambda body: json.dumps(body, ensure_ascii=False)])
@pytest.mark.parametrize("target", [CHAT, ANTHROPIC])
def test_half_of_a_character_is_replaced_and_reported(encode, target):
    body = chat({"role": "user", "content": "Cut \ud83d, whole 🚋, and spelled \\ud83d"})
    sent, losses = request(CHAT, target, encode(body))
    assert sent["messages"][0]["content"] == "Cut \ufffd, whole 🚋, and spelled \\ud83d"
    assert losses["request.messages.0.content"] == "broken-character"


def test_half_of_a_character_within_arguments():
    sent, _ = request(CHAT, ANTHROPIC, chat(ASK, chat_calls("a", arguments='{"q":"\\ud83d"}'), chat_result("a")))
    assert blocks_of(sent, "tool_use")[0]["input"] == {"q": "\ufffd"}


@pytest.mark.parametrize("logged", [{"0": 37, "1": 80, "2": 68}, {"type": "Buffer", "data": [37, 80, 68]}])
def test_bytes_as_javascript_logs_them(logged):
    document = {"document": {"format": "pdf", "name": "a", "source": {"bytes": logged}}}
    body = {"messages": [{"role": "user", "content": [document]}]}
    assert blocks_of(request(BEDROCK, ANTHROPIC, body)[0], "document")[0]["source"]["data"] == "JVBE"
    assert json.loads(Translator("ir", BEDROCK).request(Translator(BEDROCK, "ir").request(body).data).data) == body


def test_every_float_keeps_its_digits():
    chance = random.Random(1)
    for _ in range(3000):
        whole = chance.choice([0, chance.randrange(10 ** chance.randint(1, 17))])
        fraction = "0" * chance.randint(0, 6) + str(chance.randrange(10 ** chance.randint(1, 17)))
        literal = f"{chance.choice(['', '-'])}{whole}.{fraction}{chance.choice(['', '', '', 'e5', 'E-2'])}"
        assert dump(parse_record(f"[{literal}]")) == f"[{literal}]".encode()


@pytest.mark.parametrize("innermost", ["", "1"])
def test_the_limit_of_nesting_is_exact(innermost):
    assert parse_record("[" * MAX_DEPTH + innermost + "]" * MAX_DEPTH)
    with pytest.raises(TranslationError, match="nested"):
        parse_record("[" * (MAX_DEPTH + 1) + innermost + "]" * (MAX_DEPTH + 1))
