"""Turn N+1 translates to turn N and a suffix, so a provider's prompt cache keeps hitting."""

import json
from itertools import pairwise

import pytest

from tests.properties.running import case, every_route, translate, translator
from tests.properties.traffic import exchanges

_HISTORIES = ("messages", "input", "contents")
_BEFORE_THE_HISTORY = {"tools", "toolConfig", "system", "systemInstruction", "system_instruction", "instructions"}
OTHER_MODELS = {
    "openai-chat": "mistral-large-latest",
    "openai-responses": "gpt-4.1",
    "anthropic": "claude-opus-4-8",
    "gemini": "gemini-2.5-flash",
    "gemini-interactions": "gemini-2.5-flash",
    "bedrock": "us.amazon.nova-pro-v1:0",
}


def history_member(request):
    return next(name for name in _HISTORIES if name in request)


def is_the_models(entry):
    if "role" in entry:
        return entry["role"] in ("assistant", "model")
    kind = entry.get("type", "")
    return kind == "model_output" or not kind.endswith(("_output", "_input", "function_result"))


def earlier_turns(request):
    """The request as it was sent before each of the model's answers, and then as it is."""
    member = history_member(request)
    history = request[member] if isinstance(request[member], list) else []
    ends = [
        end for end in range(1, len(history)) if is_the_models(history[end]) and not is_the_models(history[end - 1])
    ]
    return [*(request | {member: history[:end]} for end in ends), request]


def check_turns_extend(exchange, route):
    results = [translate(route, exchange, "request", body) for body in earlier_turns(exchange.request)]
    turns = [json.loads(result.data) for result in results]
    if "cache_control" in exchange.request:  # It asks for a marker that moves to the end of each turn.
        turns = [json.loads(json.dumps(turn).replace(', {"cachePoint": {"type": "default"}}', "")) for turn in turns]
    # Bedrock can forbid calls only by offering no tools, and must be offered them once the history holds a call.
    cannot_forbid = route.target == "bedrock" and "tool-choice" in {loss.code for loss in results[-1].losses}
    for earlier, later in pairwise(turns):
        history = earlier[history_member(earlier)]
        # As text, since a cache also sees the order of members.
        assert json.dumps(later[history_member(later)][: len(history)]) == json.dumps(history)
        for name in _BEFORE_THE_HISTORY - ({"toolConfig"} if cannot_forbid else set()):
            assert json.dumps(later.get(name)) == json.dumps(earlier.get(name))
    return len(turns) - 1


@every_route
@pytest.mark.parametrize("other_model", [False, True], ids=["usual model", "other rules"])
def test_each_turn_extends_the_translation_of_the_last(source, target, other_model):
    route = translator(source, target, model=OTHER_MODELS[target]) if other_model else translator(source, target)
    compared = 0
    for exchange in exchanges(source, 100):
        if exchange.request:
            with case(exchange):
                compared += check_turns_extend(exchange, route)
    assert compared > 100
