"""An error is classed by what its caller should do, and arrives in the caller's envelope."""

import json

import pytest

from milena.ir import Translator
from tests.ir.bodies import ANTHROPIC, BEDROCK, CHAT, GEMINI, MODELS


def error(message, **members):
    return {"error": {"message": message, **members}}


@pytest.mark.parametrize(
    ("status", "body", "kind", "new_status"),
    [
        (413, error("Too many tokens a minute.", code="rate_limit_exceeded"), "rate_limit_error", 429),
        (400, [error("API key not valid.", status="INVALID_ARGUMENT")], "authentication_error", 401),
        (429, error("No credit.", type="insufficient_quota"), "billing_error", 429),
        (503, error("Busy.", status="UNAVAILABLE"), "overloaded_error", 529),
        (400, {"message": "Slow down.", "__type": "com.amazon#ThrottlingException"}, "rate_limit_error", 429),
        (502, "<html>Bad gateway</html>", "api_error", 502),
    ],
)
def test_the_class_comes_from_the_body_before_the_status(status, body, kind, new_status):
    result = Translator(CHAT, ANTHROPIC).error(body, status=status)
    assert (json.loads(result.data)["error"]["type"], result.status) == (kind, new_status)


@pytest.mark.parametrize(
    ("target", "mark"),
    [(ANTHROPIC, b"prompt is too long"), (CHAT, b"context_length_exceeded"), (BEDROCK, b"Input is too long")],
)
def test_an_overflow_is_the_callers_error_in_words_that_it_knows(target, mark):
    result = Translator(GEMINI, target).error(error("The input token count (9) exceeds the maximum."), status=400)
    assert result.status == 400 and mark in result.data


@pytest.mark.parametrize("target", sorted(MODELS.keys() - {CHAT}))
def test_a_delay_from_the_header_survives_in_the_body(target):
    there = Translator(CHAT, target).error(error("Slow down."), status=429, retry_after=1.5)
    assert Translator(target, CHAT).error(there.data, status=there.status).retry_after == 1.5


def test_an_error_in_place_of_an_answer_stays_an_error():
    result = Translator(CHAT, GEMINI).response(error("Busy.", code=503))
    assert (result.status, json.loads(result.data)["error"]["status"]) == (503, "UNAVAILABLE")


def test_an_error_without_a_message_gets_one_that_quotes_nothing():
    assert b"status 504 and no message" in Translator(CHAT, GEMINI).error(b"", status=504).data
    failed = {"status": "failed", "error": None, "instructions": "Secret."}
    assert b"Secret" not in Translator("openai-responses", GEMINI).response(failed).data
