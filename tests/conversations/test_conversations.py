"""Whole conversations: a caller's official SDK, Milena, and a provider that refuses whatever is lost on the way."""

from contextlib import contextmanager
from dataclasses import replace
from itertools import permutations, product

import pytest

from tests.conversations.clients import CLIENTS, SYSTEM
from tests.conversations.gateway import Gateway
from tests.support.provider import WIRES
from tests.support.provider.server import KEY, USAGE, Provider
from tests.support.provider.talk import Thought

# No provider takes the last two: they hold a slash and a space, and are alike for the first 128 characters.
LONG_NAME = "7seas/transit " + "very_" * 24
TOOLS = ["departures", LONG_NAME + "north", LONG_NAME + "south"]
CALLERS_MODEL = "house-model"

ROUTES = list(permutations(WIRES, 2))
every_route = pytest.mark.parametrize(("caller", "serving"), ROUTES)
streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["buffered", "streamed"])


@contextmanager
def conversation(caller, provider, stream, key=KEY):
    with (
        Gateway(caller, provider) as gateway,
        CLIENTS[caller](gateway.url, key, CALLERS_MODEL, TOOLS, stream) as client,
    ):
        yield client, gateway


def results_for(reply):
    """Checks that the model called every tool, each under the caller's own name for it."""
    assert [call.name for call in reply.calls] == TOOLS
    return [(call, f"news of {call.arguments['stop']}") for call in reply.calls]


def report_of(*replies):
    """What the model says once each call has its own result."""
    return "; ".join(f"{call.json} gave {output}" for reply in replies for call, output in results_for(reply))


@every_route
@streamed_and_not
def test_three_turns_with_parallel_calls_and_illegal_names(caller, serving, stream):
    with Provider(serving, steps=2) as provider, conversation(caller, provider, stream) as (client, gateway):
        first = client.say("How do I get to the castle?")
        second = client.give(results_for(first))
        third = client.give(results_for(second))

    assert (first.text, third.text, third.calls) == ("Let me look.", report_of(first, second), [])
    ids = [call.id for call in first.calls + second.calls if call.id or caller != "gemini"]
    assert len(set(ids)) == len(ids)
    for reply in (first, second, third):
        assert reply.usage == replace(USAGE, reasoning=0)
        assert reply.model == (None if caller == "bedrock" else CALLERS_MODEL)
    assert {(prompt.system, prompt.stream) for prompt in provider.prompts} == {(SYSTEM, stream)}
    assert provider.prompts[2].turns[:3] == provider.prompts[1].turns
    assert gateway.requests[2].signatures == ({"restored": 2} if provider.wire.ISSUER else {})
    if provider.wire.ISSUER == "claude":
        assert all(prompt.thinking for prompt in provider.prompts)


@pytest.mark.parametrize(
    ("caller", "providers"),
    list(product(WIRES, ROUTES)),
    ids=lambda x: x if isinstance(x, str) else "-then-".join(x),
)
def test_the_provider_changes_on_turn_three_and_back_on_turn_four(caller, providers):
    """It changes within a tool loop, where the new provider wants signatures that it never issued."""
    with Provider(providers[0], steps=3) as old, Provider(providers[1], steps=3) as new:
        stream = sum(map(list(WIRES).index, (caller, *providers))) % 2 == 0
        with conversation(caller, old, stream) as (client, gateway):
            replies = [client.say("How do I get to the castle?")]
            for gateway.provider in (old, new, old):
                replies.append(client.give(results_for(replies[-1])))

    assert replies[3].text == report_of(*replies[:3])
    if old.wire.ISSUER not in (None, new.wire.ISSUER):
        assert "signature" in {loss.code for loss in gateway.requests[2].losses}
    # Bedrock's own answers pass untagged, and the caller's name for the model does not say that Claude signed them.
    if old.wire.ISSUER == new.wire.ISSUER and not caller == old.format == "bedrock":
        assert sum(len(turn.all(Thought)) for turn in new.prompts[0].turns) == 2


@every_route
@streamed_and_not
def test_a_new_question_follows_a_signed_answer(caller, serving, stream):
    with Provider(serving) as provider, conversation(caller, provider, stream) as (client, gateway):
        first = client.say("How do I get to the castle?")
        assert client.give(results_for(first)).text == report_of(first)
        results_for(client.say("And back again?"))
    assert gateway.requests[2].signatures == ({"restored": 2} if provider.wire.ISSUER else {})
