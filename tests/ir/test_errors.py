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
        (429, error("No credit.", type="insufficient_quota"), "billing_error", 402),
        (
            429,
            error("Capped.", type="rate_limit_error", details={"error_code": "enforced_spend_limit_reached"}),
            "billing_error",
            402,
        ),
        (400, error("You have reached your specified API usage limits."), "billing_error", 402),
        (
            429,
            error("You exceeded your current quota. Please retry in 7s.", status="RESOURCE_EXHAUSTED"),
            "rate_limit_error",
            429,
        ),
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


@pytest.mark.parametrize(
    "message",
    [
        "Your request exceeded model token limit: 800",
        "The input (900 tokens) is longer than the model's context length (800 tokens).",
        "prompt too long; exceeded max context length by 9 tokens",
        "The total length of all messages is too long.",
        "Input Tokens Exceeded: Number of input tokens exceeds maximum length.",
        "the request exceeds the available context size, try increasing it",
        "This model's maximum prompt length is 800 but the request contains 900 tokens.",
    ],
)
def test_an_overflow_is_known_in_each_servers_words(message):
    result = Translator(ANTHROPIC, CHAT).error(error(message), status=400)
    assert json.loads(result.data)["error"]["code"] == "context_length_exceeded"


def test_the_error_within_openrouters_is_classed_and_kept():
    body = error("Provider returned error", code=400, metadata={"raw": json.dumps(error("prompt is too long: 9 > 8"))})
    inner = json.loads(Translator(CHAT, GEMINI).error(body, status=400).data)["error"]
    assert "input token count exceeds" in inner["message"] and "9 > 8" in inner["message"]
    as_ir = Translator(CHAT, "ir").error(body, status=400).data
    assert json.loads(Translator("ir", CHAT).error(as_ir).data) == body


@pytest.mark.parametrize("code", ["invalid_image_url", "image_too_large", "empty_image_file", "bio_policy"])
def test_a_failed_response_that_the_caller_caused_is_not_worth_a_retry(code):
    body = {"object": "response", "status": "failed", "output": [], "error": {"code": code, "message": "No."}}
    assert Translator("openai-responses", ANTHROPIC).response(body).status == 400


@pytest.mark.parametrize(("target", "status"), [(CHAT, 429), (GEMINI, 429), (BEDROCK, 400)])
def test_a_quota_error_has_the_status_that_its_caller_knows(target, status):
    assert Translator(ANTHROPIC, target).error(error("No credit.", type="billing_error"), status=402).status == status


@pytest.mark.parametrize(("advice", "seconds"), [("Try again in 2 minutes.", 120), ("Please wait 30 seconds.", 30)])
def test_a_delay_in_words(advice, seconds):
    assert Translator(CHAT, GEMINI).error(error(advice), status=429).retry_after == seconds
