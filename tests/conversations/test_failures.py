"""A provider's failure reaches the caller's SDK as a failure, and one that it knows what to do about."""

import anthropic
import botocore.exceptions
import openai
import pytest
from google import genai

from tests.conversations.clients import StreamFailed
from tests.conversations.test_conversations import conversation, every_route
from tests.support.provider.server import Provider

# What each format's clients look for before they shorten the history.
OVERFLOW_WORDING = {
    "openai-chat": "context_length_exceeded",
    "openai-responses": "context_length_exceeded",
    "anthropic": "prompt is too long",
    "gemini": "input token count",
    "gemini-interactions": "input token count",
    "bedrock": "too long",
}
STREAM_FAILURES = {
    "openai-chat": openai.APIError,
    "openai-responses": (openai.APIError, RuntimeError),  # The SDK's word for a stream with no response.completed.
    "anthropic": anthropic.APIStatusError,
    "gemini": genai.errors.APIError,
    "gemini-interactions": StreamFailed,
    "bedrock": botocore.exceptions.EventStreamError,
}


@every_route
def test_a_bad_key_is_not_taken_for_a_bad_request(caller, serving):
    with (
        Provider(serving) as provider,
        conversation(caller, provider, False, key="wrong") as (client, _),
        pytest.raises(client.failure) as failure,
    ):
        client.say("Hello.")
    assert client.status_of(failure.value) in (401, 403)


@every_route
def test_an_oversized_context_is_told_in_the_callers_words(caller, serving):
    with (
        Provider(serving) as provider,
        conversation(caller, provider, False) as (client, _),
        pytest.raises(client.failure) as failure,
    ):
        client.say("tram " * 20_000)
    assert client.status_of(failure.value) == 400
    assert OVERFLOW_WORDING[caller] in f"{getattr(failure.value, 'code', '')} {failure.value}"


@every_route
@pytest.mark.parametrize("breaks", ["cut", "error"])
def test_a_broken_stream_raises(caller, serving, breaks):
    with (
        Provider(serving, breaks=breaks) as provider,
        conversation(caller, provider, True) as (client, _),
        pytest.raises(STREAM_FAILURES[caller]),
    ):
        client.say("How do I get to the castle?")
    assert len(provider.prompts) == 1
