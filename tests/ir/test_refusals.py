"""The loss policy, bad input, limits, detection and profiles."""

import copy
import json

import pytest

from milena.ir import (
    MAX_BODY_BYTES,
    MAX_DEPTH,
    Context,
    LossError,
    Profiles,
    TranslationError,
    Translator,
    detect_format,
)
from tests.ir.bodies import (
    ANTHROPIC,
    ASK,
    BEDROCK,
    CHAT,
    GEMINI,
    RESPONSES,
    chat,
    chat_answer,
    chat_tool,
    claude,
    codes,
    gemini,
    request,
    responses,
)

STORED = responses(previous_response_id="resp_1", truncation="auto")


@pytest.mark.parametrize(
    ("policy", "denied"),
    [
        ({}, ["provider-state"]),
        ({"allow_loss": "provider-state"}, []),
        ({"allow_loss": "**.previous_response_id"}, []),
        ({"allow_loss": "all", "deny_loss": "setting"}, ["setting"]),
        ({"allow_loss": "request.truncation", "deny_loss": "all"}, ["provider-state"]),
    ],
)
def test_the_closer_rule_decides(policy, denied):
    try:
        Translator(RESPONSES, CHAT, **policy).request(STORED)
    except LossError as error:
        assert [loss.code for loss in error.denied] == denied
    else:
        assert denied == []


def test_a_misspelt_code_is_refused():
    with pytest.raises(TranslationError, match="did you mean cache-control"):
        Translator(CHAT, GEMINI, allow_loss="cache_control")


def test_an_answer_is_delivered_with_a_material_loss():
    answer = chat_answer({"content": "Soon.", "audio": {"data": "AAAA"}})
    assert codes(Translator(CHAT, GEMINI).response(answer)) == {"response.choices.0.message.audio": "media"}


def test_the_same_format_passes_the_bytes_on_unless_told_to_strip():
    data = json.dumps(chat(secret_option=1), indent=1).encode()
    assert Translator(CHAT, CHAT).request(data).data == data
    stripped = Translator(CHAT, CHAT, strip=True).request(data)
    assert (json.loads(stripped.data), codes(stripped)) == (chat(), {"request.secret_option": "unknown-member"})


def test_a_callers_dict_is_not_changed():
    body = chat(tools=[chat_tool(schema={"anyOf": []})])
    before = copy.deepcopy(body)
    request(CHAT, ANTHROPIC, body)
    assert body == before


@pytest.mark.parametrize(
    ("body", "code", "path"),
    [
        (b'{"messages": [', "invalid-json", "request"),
        (b"\xff\xfe", "invalid-json", "request"),
        (b"[]", "invalid-shape", "request"),
        (None, "invalid-shape", "request"),
        (
            chat({"role": "user", "content": [{"type": "text", "text": 1}]}),
            "invalid-shape",
            "request.messages.0.content.0.text",
        ),
        (chat({"role": "narrator"}), "invalid-shape", "request.messages.0.role"),
        (b'{"a":%b%b}' % (b"[" * MAX_DEPTH, b"]" * MAX_DEPTH), "too-deep", "request"),
        (b"[" * 100_000, "too-deep", "request"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause_and_place(body, code, path):
    with pytest.raises(TranslationError) as refusal:
        Translator(CHAT, ANTHROPIC).request(body)
    assert (refusal.value.code, refusal.value.path) == (code, path)


def test_a_body_past_the_limit_is_refused():
    with pytest.raises(TranslationError, match="over the limit"):
        Translator(CHAT, ANTHROPIC).request(b" " * (MAX_BODY_BYTES + 1))


@pytest.mark.parametrize("encoded", ["", "v2.e30=", "v1.!", "v1.e30="])
def test_a_foreign_or_damaged_context_is_refused(encoded):
    with pytest.raises(TranslationError) as refusal:
        Context.decode(encoded)
    assert refusal.value.code == "invalid-context"


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (chat(max_tokens=9), CHAT),
        (chat({"role": "system", "content": "Be brief."}, ASK, max_tokens=9), CHAT),
        (claude(system="Be brief."), ANTHROPIC),
        (claude(tools=[{"type": "code_execution_20250522", "name": "code_execution"}]), ANTHROPIC),
        (responses(), RESPONSES),
        (gemini(), GEMINI),
        ({"messages": [{"role": "user", "content": [{"text": "When?"}]}]}, BEDROCK),
    ],
)
def test_detection(body, name):
    assert detect_format(body, "request") == name


def test_detection_says_when_the_readings_differ():
    with pytest.raises(TranslationError, match="could be openai-chat or anthropic"):
        detect_format(claude(metadata={"user_id": "u1"}), "request")


def test_a_users_profile_changes_only_its_keys(tmp_path):
    file = tmp_path / "profiles.toml"
    file.write_bytes(b"\xef\xbb\xbf[claude-messages]\r\ndefault_max_tokens = 77\r\n")
    assert request(CHAT, ANTHROPIC, chat(), profiles=Profiles.load(file))[0]["max_tokens"] == 77
    assert request(CHAT, ANTHROPIC, chat(), "unheard-of", profiles=Profiles.load(file))[0]["max_tokens"] == 4096


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[a]\nformats = ['gemini']\nmax_tokenz = 1", "max_tokenz"),
        ("[a]\nformats = ['gemini']\nrefuses = ['heat']", "no setting heat"),
        ("[a]\nmodels = ['*']", "formats"),
        ("[a", "line 1|end of document"),
    ],
)
def test_a_wrong_profile_is_refused_when_loaded(tmp_path, text, cause):
    file = tmp_path / "profiles.toml"
    file.write_text(text)
    with pytest.raises(TranslationError, match=cause):
        Profiles.load(file)
