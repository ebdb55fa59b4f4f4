"""A Chat stream has usage only if it is asked for. A call is always to have it, and its caller only on request."""

import json

import pytest

from milena.ir import Translator
from milena.topics.config import load_config
from milena.topics.contract import CallFacts, Envelope
from milena.workers.calls.preparing import Preparer
from tests.support.pipeline import provider_table
from tests.topics.samples import chat_chunks, chat_request

USAGE = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}


@pytest.fixture
def prepare(tmp_path):
    (tmp_path / "milena.toml").write_text(provider_table("p", "http://127.0.0.1:1"))
    preparer = Preparer(load_config(tmp_path / "milena.toml"))

    def prepare(to, **members):
        body = json.dumps(chat_request(**{"stream": True, **members})).encode()
        return preparer.prepare("default", "openai-chat", body, Envelope("request"), CallFacts("id"), [to]).result

    return prepare


@pytest.mark.parametrize("given", [None, {}, {"include_usage": False}, {"include_obfuscation": False}])
def test_a_provider_is_asked_for_usage(prepare, given):
    asked = json.loads(prepare("p", stream_options=given).data)["stream_options"]
    assert asked == (given or {}) | {"include_usage": True}


@pytest.mark.parametrize(("to", "members"), [("openai-chat", {}), ("p/mistral-large", {}), ("p", {"stream": False})])
def test_a_translation_a_server_that_refuses_and_a_whole_answer_are_not(prepare, to, members):
    assert "stream_options" not in json.loads(prepare(to, **members).data)


@pytest.mark.parametrize("choices", [[], [{"index": 0, "delta": {"role": "assistant", "content": ""}}]])
@pytest.mark.parametrize("is_asked_for", [False, True])
@pytest.mark.parametrize("strip", [False, True])
def test_only_a_caller_that_asked_gets_the_chunk(prepare, choices, is_asked_for, strip):
    context = prepare("p", **({"stream_options": {"include_usage": True}} if is_asked_for else {})).context
    *chunks, done = chat_chunks("Hi")
    stream = Translator("openai-chat", "openai-chat", strip=strip).stream(context=context.encode())
    sent = [*map(json.dumps, [*chunks, chunks[0] | {"choices": choices, "usage": USAGE}]), done]
    got = [chunk for each in sent for chunk in stream.feed(each.encode()).data]
    assert (stream.outcome, stream.usage.input_tokens) == ("complete", 3)
    assert sum(b"prompt_tokens" in chunk for chunk in got) == is_asked_for


def test_usage_beside_the_finish_costs_no_finish(prepare):
    stream = Translator("openai-chat", "openai-chat").stream(context=prepare("p").context)
    text, finish, _ = chat_chunks("Hi")
    for chunk in (text | {"usage": USAGE}, finish | {"usage": USAGE}):
        assert json.loads(stream.feed(json.dumps(chunk).encode()).data[0])["choices"] == chunk["choices"]
