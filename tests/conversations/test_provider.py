"""The loopback provider with no translator: the SDKs accept it, and it refuses what it claims to."""

import json

import pytest

from tests.conversations.clients import CLIENTS
from tests.support.provider import WIRES, gemini, rules
from tests.support.provider.server import GREETING, KEY, Provider
from tests.support.provider.talk import Thought

TOOLS = ["departures", "weather"]
SIGNERS = [name for name, wire in WIRES.items() if wire.ISSUER]
SIGNATURE_MEMBERS = ("signature", "encrypted_content", "thoughtSignature", "thought_signature")


@pytest.fixture(params=WIRES)
def provider(request):
    with Provider(request.param) as provider:
        yield provider


def connect(provider, key=KEY, tools=TOOLS, stream=False):
    return CLIENTS[provider.format](provider.url, key, provider.model, tools, stream)


def rewrite_requests(provider, rewrite):
    serve = provider.serve

    def serve_rewritten(incoming):
        incoming.body = rewrite(incoming.body)
        return serve(incoming)

    provider.serve = serve_rewritten


@pytest.mark.parametrize("stream", [False, True], ids=["buffered", "streamed"])
def test_its_own_sdk_holds_a_conversation(provider, stream):
    with connect(provider, stream=stream) as client:
        calls = client.say("How do I get to the castle?").calls
        assert [call.name for call in calls] == TOOLS
        reply = client.give([(call, f"about {call.name}") for call in calls])
    assert reply.text == "; ".join(f"{call.json} gave about {call.name}" for call in calls)


def test_it_greets_when_it_has_no_tools(provider):
    with connect(provider, tools=[]) as client:
        assert client.say("Hello.").text == GREETING


@pytest.mark.parametrize(
    ("options", "text", "cause"),
    [({"key": "wrong"}, "Hello.", "wrong"), ({}, "tram " * 20_000, "maximum"), ({"tools": ["a b"]}, "Hello.", "name")],
    ids=["bad key", "oversized context", "illegal tool name"],
)
def test_it_refuses_a_first_turn(provider, options, text, cause):
    with connect(provider, **options) as client, pytest.raises(client.failure):
        client.say(text)
    assert cause in provider.refusals[0]


@pytest.mark.parametrize("answered", [[0], [0, 1, 1]], ids=["a result missing", "a result too many"])
def test_it_refuses_unpaired_results(provider, answered):
    with connect(provider) as client:
        calls = client.say("How do I get to the castle?").calls
        with pytest.raises(client.failure):
            client.give([(calls[index], "Soon.") for index in answered])
    assert "call" in provider.refusals[0]


@pytest.mark.parametrize("provider", SIGNERS, indirect=True)
@pytest.mark.parametrize("fault", ["missing", "foreign", "placeholder"])
def test_it_refuses_a_signature_that_is_not_its_own(provider, fault):
    def spoil(body):
        return json.dumps(json.loads(body, object_hook=spoil_object)).encode()

    def spoil_object(members):
        for name in members.keys() & SIGNATURE_MEMBERS:
            members[name] = {"foreign": rules.sign("other", Thought(""), ""), "placeholder": gemini.PLACEHOLDER}.get(
                fault
            )
        for name in members.keys() & {"input", "content"} if fault == "missing" else ():
            if isinstance(members[name], list):
                members[name] = [part for part in members[name] if not is_reasoning(part)]
        return members

    with connect(provider) as client:
        calls = client.say("How do I get to the castle?").calls
        rewrite_requests(provider, spoil)
        with pytest.raises(client.failure):
            client.give([(call, "Soon.") for call in calls])
    assert "signature" in provider.refusals[0]


def is_reasoning(part):
    return part.get("type") in ("thinking", "reasoning", "thought") or "reasoningContent" in part
