"""A report asks for attention only where it is deserved, and its advice can be followed."""

import pytest

from milena.ir import LossError, OptionNames, Translator, is_lossy
from tests.ir.bodies import (
    ANTHROPIC,
    BEDROCK,
    CHAT,
    GEMINI,
    RESPONSES,
    chat_answer,
    codes,
    gemini,
    responses,
)

USAGE = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11}


@pytest.mark.parametrize("target", [RESPONSES, ANTHROPIC, GEMINI, BEDROCK])
def test_bookkeeping_is_reported_but_not_lossy(target):
    usage = USAGE | {"queue_time": 0.2, "tomorrows_count": 3}
    answer = chat_answer(usage=usage, system_fingerprint="b9222", timings={"prompt_ms": 1.5})
    result = Translator(CHAT, target).response(answer)
    assert {"response.timings", "response.usage.tomorrows_count"} <= codes(result).keys()
    assert not is_lossy(result.losses)


@pytest.mark.parametrize(
    "members", [{"verdict": "Do not trust this."}, {"usage": USAGE | {"note": "Billed at ten times."}}]
)
def test_an_unknown_member_with_content_is_not_bookkeeping(members):
    losses = Translator(CHAT, GEMINI).response(chat_answer(**members)).losses
    assert [(loss.code, loss.severity) for loss in losses] == [("unknown-member", "advisory")]


def long_history():
    return responses(*({"role": "user", "content": "Go on.", "mood": "calm"} for _ in range(200)))


def test_a_repeated_loss_is_one_entry_that_names_every_place():
    [loss] = Translator(RESPONSES, GEMINI).request(long_history()).losses
    assert [loss.path, *loss.repeats] == [f"request.input.{n}.mood" for n in range(200)]


def test_the_policy_sees_each_repeat():
    with pytest.raises(LossError, match=r"request\.input\.150\.mood"):
        Translator(RESPONSES, GEMINI, deny_loss="request.input.150").request(long_history())


def test_advice_names_the_options_of_the_place_that_shows_it():
    with pytest.raises(LossError) as refusal:
        Translator(GEMINI, ANTHROPIC).request(gemini(generationConfig={"candidateCount": 2}))
    assert "--" not in str(refusal.value)
    advice = refusal.value.explain(OptionNames("--from", "--model", "use --allow-loss "))
    assert advice.endswith("model with --model; to accept that, use --allow-loss extra-choices")


def test_a_refusal_of_stored_history_says_how_to_send_it():
    with pytest.raises(LossError, match="store: false"):
        Translator("openai-responses", "anthropic").request({"model": "m", "input": "Hi", "previous_response_id": "r"})
