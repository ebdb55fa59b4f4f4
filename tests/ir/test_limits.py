"""A limit that the caller set on retention, place or safety arrives, or the request is refused."""

import json

import pytest

from milena.ir import LossError, Translator
from tests.ir.bodies import ANTHROPIC, BEDROCK, CHAT, GEMINI, MODELS, RESPONSES, chat, claude, gemini, responses

INTERACTIONS = "gemini-interactions"
BODIES = {
    CHAT: chat,
    RESPONSES: responses,
    ANTHROPIC: claude,
    GEMINI: gemini,
    INTERACTIONS: lambda **members: {"model": "m", "input": "When is the next tram?", **members},
    BEDROCK: lambda **members: {"messages": [{"role": "user", "content": [{"text": "Hello."}]}], **members},
}
STRICT = [{"category": "HARM_CATEGORY_HARASSMENT", "threshold": "BLOCK_ONLY_HIGH"}]
STRICT_INTERACTION = [{"type": "harassment", "threshold": "block_only_high"}]
LIMITS = [
    (ANTHROPIC, "inference_geo", "us", "data-policy"),
    (ANTHROPIC, "provider", {"zdr": True}, "data-policy"),
    (ANTHROPIC, "amazon-bedrock-guardrailConfig", {"tagSuffix": "x"}, "guardrail"),
    (BEDROCK, "additionalModelRequestFields", {"inference_geo": "us"}, "data-policy"),
    (BEDROCK, "guardrailConfig", {"guardrailIdentifier": "g"}, "guardrail"),
    (CHAT, "provider", {"sort": "price", "data_collection": "deny"}, "data-policy"),
    (CHAT, "provider", {"only": ["azure"]}, "data-policy"),
    (CHAT, "provider", {"ignore": ["deepinfra"]}, "data-policy"),
    (CHAT, "provider", {"order": ["azure"], "allow_fallbacks": False}, "data-policy"),
    (CHAT, "providerOptions", {"gateway": {"zeroDataRetention": True}}, "data-policy"),
    (CHAT, "extra_body", {"google": {"safety_settings": STRICT}}, "guardrail"),
    (CHAT, "safe_prompt", True, "guardrail"),
    (CHAT, "data_sources", [{"type": "azure_search"}], "hosted-tool"),
    (RESPONSES, "provider", {"zdr": True}, "data-policy"),
    (RESPONSES, "storage_routing", {"routing_key": "eu"}, "data-policy"),
    (RESPONSES, "access_programs", {"cyber": "standard"}, "guardrail"),
    (GEMINI, "safety_settings", [{"category": 7, "threshold": 1}], "guardrail"),
    (GEMINI, "safetySettings", {**STRICT[0], "method": "SEVERITY"}, "guardrail"),
    (GEMINI, "model_armor_config", {"response_template_name": "t"}, "guardrail"),
    (GEMINI, "cacheControl", {"mode": "OFF"}, "data-policy"),
    (GEMINI, "tools", [{"googleSearch": {"blockingConfidence": "BLOCK_LOW_AND_ABOVE"}}], "hosted-tool"),
    (INTERACTIONS, "cache_control", {"mode": "off"}, "data-policy"),
]
SETTINGS = [
    (GEMINI, "safetySettings", STRICT, "guardrail"),
    (INTERACTIONS, "safety_settings", STRICT_INTERACTION, "guardrail"),
    (CHAT, "prompt_cache_retention", "in_memory", "data-policy"),
]


def translator(source, target, **options):
    return Translator(source, target, **{"model": MODELS.get(target, MODELS[GEMINI]), **options})


def sent(source, target, members, **options):
    return json.loads(translator(source, target, **options).request(BODIES[source](**members)).data)


def denied(route, body, **arguments):
    with pytest.raises(LossError) as refusal:
        route.request(body, **arguments)
    return [(loss.path.split(".")[1], loss.code) for loss in refusal.value.denied]


def other_than(source):
    return {ANTHROPIC: RESPONSES, CHAT: GEMINI}.get(source, ANTHROPIC)


@pytest.mark.parametrize(("source", "member", "value", "code"), LIMITS + SETTINGS)
def test_a_limit_that_cannot_arrive_refuses_the_request_also_through_the_ir(source, member, value, code):
    body, target = BODIES[source](**{member: value}), other_than(source)
    assert denied(translator(source, target), body) == [(member, code)]
    neutral = Translator(source, "ir").request(body).data
    assert denied(translator("ir", target), neutral) == [(member, code)]
    assert json.loads(Translator("ir", source).request(neutral).data) == body
    assert translator(source, target, allow_loss=code).request(body).data


@pytest.mark.parametrize(("source", "member", "value", "code"), LIMITS)
def test_stripping_is_no_leave_to_drop_a_limit(source, member, value, code):
    assert denied(translator(source, source, strip=True), BODIES[source](**{member: value})) == [(member, code)]


@pytest.mark.parametrize(
    ("source", "member", "value"),
    [
        (RESPONSES, "previous_response_id", "resp_1"),
        (RESPONSES, "conversation", "conv_1"),
        (INTERACTIONS, "previous_interaction_id", "v1_a"),
        (GEMINI, "cachedContent", "cachedContents/a"),
        (ANTHROPIC, "thread", {"type": "continue", "previous_message_id": "msg_1"}),
        (CHAT, "guided_regex", "yes|no"),
    ],
)
def test_nor_to_change_what_is_asked(source, member, value):
    body = BODIES[source](**{member: value})
    for target in source, other_than(source), "ir":
        assert [name for name, _ in denied(Translator(source, target, model="m", strip=True), body)] == [member]
    assert member.encode() not in translator(source, source, strip=True, allow_loss="all").request(body).data


@pytest.mark.parametrize(
    ("source", "members"),
    [
        (ANTHROPIC, {"inference_geo": "global"}),
        (CHAT, {"provider": {"zdr": False, "data_collection": "allow", "sort": "price", "only": [], "order": ["a"]}}),
        (CHAT, {"provider": "openai", "data_sources": [], "safe_prompt": False, "prompt_cache_retention": "24h"}),
        (RESPONSES, {"store": False, "storage_routing": {"routing_key": None}}),
        (GEMINI, {"safetySettings": [{"category": "HARM_CATEGORY_HARASSMENT", "threshold": "BLOCK_NONE"}]}),
        (GEMINI, {"safety_settings": [{"category": 7, "threshold": n} for n in (0, 4, 5)], "modelArmorConfig": {}}),
        (INTERACTIONS, {"safety_settings": [{"type": "harassment", "threshold": "off"}], "store": False}),
    ],
)
def test_a_member_that_limits_nothing_passes(source, members):
    assert "tram" in json.dumps(sent(source, other_than(source), members))


def test_safety_settings_move_between_googles_formats():
    assert sent(GEMINI, INTERACTIONS, {"safetySettings": STRICT})["safety_settings"] == STRICT_INTERACTION
    assert sent(INTERACTIONS, GEMINI, {"safety_settings": STRICT_INTERACTION})["safetySettings"] == STRICT


@pytest.mark.parametrize("source", [CHAT, RESPONSES, GEMINI, INTERACTIONS])
@pytest.mark.parametrize(
    ("target", "options"),
    [
        (RESPONSES, {"model": "gpt-oss-120b"}),
        (INTERACTIONS, {"profile": "vertex"}),
        (GEMINI, {}),
        (CHAT, {}),
    ],
)
def test_store_false_arrives_wherever_it_means_something(source, target, options):
    assert sent(source, target, {"store": False}, **options)["store"] is False


@pytest.mark.parametrize("source", [RESPONSES, GEMINI])
def test_vertex_has_no_store(source):
    assert "store" not in sent(source, GEMINI, {"store": False}, profile="vertex")


@pytest.mark.parametrize("target", [RESPONSES, INTERACTIONS])
def test_a_caller_whose_format_stores_nothing_is_not_stored(target):
    assert sent(ANTHROPIC, target, {})["store"] is False


@pytest.mark.parametrize(
    ("format_name", "member", "value", "ignores", "applies"),
    [
        (CHAT, "provider", {"zdr": True}, {"model": "deepseek-chat"}, {"profile": "openrouter"}),
        (CHAT, "provider", {"zdr": True}, {"profile": "groq"}, {"model": "deepseek/deepseek-chat"}),
        (CHAT, "data_sources", [{"type": "azure_search"}], {"profile": "vllm"}, {"profile": "azure"}),
        (CHAT, "prompt_cache_retention", "in_memory", {"model": "gpt-6-sol"}, {"model": "gpt-5"}),
        (ANTHROPIC, "inference_geo", "us", {"profile": "claude-vertex"}, {}),
    ],
)
def test_a_server_of_the_callers_own_format_may_lack_a_limit(format_name, member, value, ignores, applies):
    body = BODIES[format_name](**{member: value})
    assert [name for name, _ in denied(translator(format_name, format_name, **ignores), body)] == [member]
    assert sent(format_name, format_name, {member: value}, **applies)[member] == value


def test_counts_and_embeddings_keep_limits_too():
    count = denied(translator(ANTHROPIC, GEMINI), claude(inference_geo="us"), operation="count_tokens")
    body = {"model": "m", "input": "A river.", "provider": {"zdr": True}}
    assert count == [("inference_geo", "data-policy")]
    assert denied(translator(CHAT, GEMINI), body, operation="embeddings") == [("provider", "data-policy")]


@pytest.mark.parametrize("source", [CHAT, RESPONSES, GEMINI, INTERACTIONS])
@pytest.mark.parametrize("model", ["gemini-3.8-flash", "models/gemini-3.8-flash"])
def test_geminis_chat_endpoint_cannot_be_told_not_to_store(source, model):
    assert denied(Translator(source, CHAT, model=model), BODIES[source](store=False)) == [("store", "data-policy")]
    assert "store" not in sent(source, CHAT, {"store": True}, model=model)


@pytest.mark.parametrize("target", [CHAT, RESPONSES])
def test_a_server_may_lack_a_limit_on_embeddings_of_its_own_format(target):
    body = {"model": "m", "input": "A river.", "provider": {"zdr": True}}
    refusing, allowing = (Translator(CHAT, target, profile="llama-cpp", allow_loss=each) for each in ((), "all"))
    assert denied(refusing, body, operation="embeddings") == [("provider", "data-policy")]
    assert json.loads(allowing.request(body, operation="embeddings").data) == {"model": "m", "input": "A river."}
    assert json.loads(Translator(CHAT, target).request(body, operation="embeddings").data) == body


@pytest.mark.parametrize(
    ("format_name", "operation", "body", "member"),
    [
        (CHAT, "chat", chat(provider={"zdr": True}) | {"model": "deepseek-chat"}, "provider"),
        (CHAT, "chat", chat(store=False) | {"model": "gemini-3.8-flash"}, "store"),
        (CHAT, "embeddings", {"model": "mistral-embed", "input": "A.", "provider": {"zdr": True}}, "provider"),
        (ANTHROPIC, "count_tokens", claude(inference_geo="us") | {"model": "deepseek-chat"}, "inference_geo"),
    ],
)
def test_a_request_that_would_pass_as_it_is_keeps_its_limits_if_it_is_sent(format_name, operation, body, member):
    same = Translator(format_name, format_name)
    assert json.loads(same.request(body, operation=operation).data) == body
    assert denied(same, body, operation=operation, sending=True) == [(member, "data-policy")]
