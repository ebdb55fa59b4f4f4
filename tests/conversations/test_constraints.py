"""Stop sequences and JSON mode hold through each official SDK, from providers that have neither."""

import json

import openai
import pytest

from tests.conversations.clients import CLIENTS, StreamFailed
from tests.conversations.gateway import Gateway
from tests.support.provider.server import KEY, Provider

STOPS = {
    "openai-chat": {"stop": ["END"]},
    "anthropic": {"stop_sequences": ["END"]},
    "gemini": {"stop_sequences": ["END"]},
    "gemini-interactions": {"generation_config": {"stop_sequences": ["END"]}},
    "bedrock": {"inferenceConfig": {"maxTokens": 4096, "stopSequences": ["END"]}},
}
JSON_MODES = {
    "openai-chat": {"response_format": {"type": "json_object"}},
    "openai-responses": {"text": {"format": {"type": "json_object"}}},
    "gemini": {"response_mime_type": "application/json"},
    "gemini-interactions": {"response_format": {"type": "text", "mime_type": "application/json"}},
}
streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["buffered", "streamed"])


def ask(caller, serving, says, stream, extra, ending="end_turn"):
    with (
        Provider(serving, says=says) as provider,
        Gateway(caller, provider) as gateway,
        CLIENTS[caller](gateway.url, KEY, "house-model", stream=stream, extra=extra) as client,
    ):
        client.ending = ending
        return client.say("Which tram?")


@streamed_and_not
@pytest.mark.parametrize("caller", STOPS)
def test_a_stop_sequence(caller, stream):
    """The provider cuts its text in the middle, which is within the sequence."""
    reply = ask(caller, "openai-responses", "Take 22.END Or walk", stream, STOPS[caller], "stop_sequence")
    assert (reply.text, reply.usage.output) == ("Take 22.", 45)


@streamed_and_not
@pytest.mark.parametrize("serving", ["anthropic", "bedrock"])
@pytest.mark.parametrize("caller", JSON_MODES)
def test_json_comes_without_its_fence(caller, serving, stream):
    reply = ask(caller, serving, '```json\n{"tram": 22}\n```', stream, JSON_MODES[caller])
    assert json.loads(reply.text) == {"tram": 22}


@streamed_and_not
@pytest.mark.parametrize("caller", JSON_MODES)
def test_text_that_is_not_json_fails_in_the_sdk(caller, stream):
    with pytest.raises((openai.APIError, StreamFailed, CLIENTS[caller].failure), match="JSON was asked for"):
        ask(caller, "anthropic", "Take the 22.", stream, JSON_MODES[caller])
