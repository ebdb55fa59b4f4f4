"""What single models and clients need of a request, and requests that ask nothing."""

import json

import pytest
from google.genai import types

from milena.ir import LossError, TranslationError, Translator
from tests.ir.bodies import (
    ANTHROPIC,
    ASK,
    BEDROCK,
    CHAT,
    GEMINI,
    MODELS,
    RESPONSES,
    chat,
    chat_answer,
    chat_calls,
    chat_result,
    chat_tool,
    claude,
    gemini,
    material,
    request,
    responses,
)

EMPTY = {
    CHAT: {"model": "m", "messages": [], "response_format": {"type": "json_object"}},
    RESPONSES: {"model": "m", "input": []},
    ANTHROPIC: {"model": "m", "max_tokens": 9, "messages": []},
    GEMINI: {"contents": []},
    "gemini-interactions": {"model": "m", "input": []},
    BEDROCK: {"messages": []},
}


@pytest.mark.parametrize("source", EMPTY)
@pytest.mark.parametrize("target", EMPTY)
def test_an_empty_conversation_is_refused(source, target):
    with pytest.raises(TranslationError, match="the conversation is empty"):
        request(source, target, EMPTY[source], "m")


def test_no_prompt_is_made_up_for_blank_text():
    with pytest.raises(TranslationError, match="the conversation is empty"):
        request(CHAT, ANTHROPIC, chat({"role": "user", "content": " "}))


def test_instructions_or_a_stored_prompt_are_something_to_answer():
    assert request(CHAT, ANTHROPIC, chat({"role": "system", "content": "Greet."}))[0]["system"] == "Greet."
    stored = {"model": "m", "prompt": {"id": "pmpt_1"}}
    assert request(RESPONSES, RESPONSES, stored, "m")[0] == stored
    assert request(BEDROCK, BEDROCK, EMPTY[BEDROCK], "arn:aws:bedrock:eu-west-1:1:prompt/P")[0] == EMPTY[BEDROCK]
    with pytest.raises(LossError, match="provider-state"):
        Translator(RESPONSES, CHAT).request(stored)


@pytest.mark.parametrize("model", ["qwen3.8-27b", "Qwen/Qwen3.5-9B", "qwen3-5-122b-a10b"])
@pytest.mark.parametrize(("source", "body"), [(CHAT, chat), (RESPONSES, responses)])
def test_qwen_gets_one_system_message(source, body, model):
    turns = [{"role": "developer", "content": text} for text in ("One.", "Two.", "Late.")]
    given = body(turns[0], turns[1], ASK, turns[2]) | {"model": model}
    assert request(source, CHAT, given, model)[0]["messages"] == [
        {"role": "system", "content": "One.\n\nTwo."},
        ASK,
        {"role": "user", "content": "Late."},
    ]


@pytest.mark.parametrize("source", [CHAT, ANTHROPIC])
def test_kimi_gets_references_into_defs_alone(source):
    stop = {"type": "string", "enum": ["Andel"]}
    pointers = ["#/properties/a~1b", "#/definitions/st%6Fp", "#/$defs/stop/items", "#/$defs/stop", "#", "#/required/7"]
    properties = {"a/b": stop, **{f"p{n}": {"$ref": pointer} for n, pointer in enumerate(pointers)}}
    stops = {"type": "array", "items": stop}
    schema = {
        "type": "object",
        "properties": properties,
        "required": [],
        "definitions": {"stop": stop},
        "$defs": {"stop": stops},
    }
    body = (
        chat(tools=[chat_tool("f", schema)])
        if source == CHAT
        else claude(tools=[{"name": "f", "input_schema": schema}])
    )
    out, losses = request(source, CHAT, body | {"model": "kimi-k3"}, "kimi-k3")
    fitted = out["tools"][0]["function"]["parameters"]
    found = [fitted["$defs"][fitted["properties"][f"p{n}"]["$ref"].removeprefix("#/$defs/")] for n in range(5)]
    assert found == [stop, stop, stop, stops, {"type": "object", "properties": fitted["properties"], "required": []}]
    assert fitted["properties"]["p5"] == {} and "tool-schema" in losses.values()


def test_kimi_gets_such_references_from_googles_dialect_too():
    properties = {"a": {"type": "STRING"}, "b": {"ref": "#/properties/a"}, "c": {"ref": "#/defs/n"}}
    schema = {"type": "OBJECT", "properties": properties, "defs": {"n": {"type": "NUMBER"}}}
    config = {"responseMimeType": "application/json", "responseSchema": schema}
    body = gemini(tools=[{"functionDeclarations": [{"name": "f", "parameters": schema}]}], generationConfig=config)
    out, _ = request(GEMINI, CHAT, json.dumps(body), "kimi-k3")
    for fitted in out["tools"][0]["function"]["parameters"], out["response_format"]["json_schema"]["schema"]:
        found = [fitted["$defs"].get(fitted["properties"][name]["$ref"].removeprefix("#/$defs/")) for name in "bc"]
        assert found == [{"type": "string"}, {"type": "number"}]


def test_a_null_list_of_required_arguments_is_left_out():
    inner = {"type": "object", "properties": {"required": {"const": None}}}
    schema = {"type": "object", "properties": {"a": {**inner, "required": None}}, "required": None}
    out, _ = request(CHAT, ANTHROPIC, chat(tools=[chat_tool("f", schema)]))
    assert out["tools"][0]["input_schema"] == {"type": "object", "properties": {"a": inner}}


@pytest.mark.parametrize(
    ("target", "model", "sent"),
    [(RESPONSES, "gpt-4.1", "in_memory"), (RESPONSES, "gpt-4o", None), (CHAT, "o3", None), (ANTHROPIC, None, None)],
)
def test_a_cache_that_stays_in_memory_refuses_nothing(target, model, sent):
    body = chat(prompt_cache_retention="in_memory", prompt_cache_options={"mode": "explicit"})
    assert not material(CHAT, target, body, model)
    assert request(CHAT, target, body, model)[0].get("prompt_cache_retention") == sent


@pytest.mark.parametrize(("model", "lost"), [("deepseek-chat", {"data-policy"}), ("claude-opus-5", set())])
def test_only_claude_keeps_to_a_region(model, lost):
    assert material(ANTHROPIC, ANTHROPIC, claude(inference_geo="us"), model) == lost


def test_the_texts_round_a_hosted_tools_steps_are_parted_in_the_history():
    code = {"executableCode": {"language": "PYTHON", "code": "1"}}
    turn = [code, {"text": "Look"}, {"text": "ing."}, code, code, {"text": "Rain"}, {"text": "."}]
    out, _ = request(GEMINI, CHAT, gemini([{"text": "Well?"}], turn, [{"text": "And?"}]))
    assert out["messages"][1]["content"] == "Looking.\n\nRain."


def test_kimis_tool_names_begin_with_a_letter_and_find_their_way_back():
    body = chat(ASK, chat_calls("a", name="3d"), chat_result("a"), tools=[chat_tool("3d")])
    call = Translator(CHAT, CHAT, model="kimi-k3").begin(body)
    out = json.loads(call.request.data)
    name = out["tools"][0]["function"]["name"]
    assert name[0].isalpha() and out["messages"][1]["tool_calls"][0]["function"]["name"] == name
    answer = json.loads(call.response(chat_answer(chat_calls("b", name=name), "tool_calls")).data)
    assert answer["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "3d"


@pytest.mark.parametrize(
    ("model", "asked", "sent"),
    [
        ("mistral-medium-3-5", "medium", "high"),
        ("mistral-small-latest", "none", "none"),
        ("mistral-large-latest", "none", "low"),
        ("mistral-small-2506", "high", None),
    ],
)
def test_mistral_gets_the_nearest_effort(model, asked, sent):
    assert request(RESPONSES, CHAT, responses(reasoning={"effort": asked}), model)[0].get("reasoning_effort") == sent


@pytest.mark.parametrize("profile", [None, "azure"])
@pytest.mark.parametrize(("model", "lost"), [("gpt-5", {"media"}), ("gpt-4o", {"media"}), ("gpt-audio", set())])
def test_only_openais_audio_models_take_sound(model, lost, profile):
    sound = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    inline = {"inlineData": {"mimeType": "audio/wav", "data": "AAAA"}}
    assert material(GEMINI, CHAT, gemini([{"text": "Who?"}, inline]), model, profile=profile) == lost
    assert material(CHAT, CHAT, chat(ASK, {"role": "user", "content": [sound]}), model, profile=profile) == lost


@pytest.mark.parametrize("prefix", ["", "us.", "global.", "arn:aws:bedrock:us-east-1:1:inference-profile/us."])
def test_openais_models_on_bedrock_have_their_own_rules(prefix):
    body = claude(output_config={"effort": "high"}, temperature=0.5)
    for target in (CHAT, RESPONSES):
        usual = request(ANTHROPIC, target, body, "gpt-6-sol")[0]
        assert request(ANTHROPIC, target, body, f"{prefix}openai.gpt-6-sol")[0] | {"model": "gpt-6-sol"} == usual
    summarised = responses(reasoning={"effort": "high", "summary": "auto"}, temperature=0.5)
    out = request(RESPONSES, BEDROCK, summarised, f"{prefix}openai.gpt-6-sol")[0]
    assert out["additionalModelRequestFields"] == {"reasoning": {"effort": "high"}} and "inferenceConfig" not in out
    assert request(BEDROCK, CHAT, out)[0]["reasoning_effort"] == "high"
    open_weights = request(BEDROCK, BEDROCK, out, f"{prefix}openai.gpt-oss-120b-1:0")[0]
    assert open_weights["additionalModelRequestFields"] == {"reasoning_effort": "high"}


@pytest.mark.parametrize(
    "prefix", ["", "eu.", "us-gov.", "global.", "arn:aws:bedrock:us-east-1:1:inference-profile/us."]
)
def test_bedrock_counts_for_the_foundation_model(prefix):
    route = Translator(ANTHROPIC, BEDROCK, model=f"{prefix}anthropic.claude-sonnet-5")
    assert route.request(claude(), operation="count_tokens").model == "anthropic.claude-sonnet-5"
    assert route.request(claude()).model == f"{prefix}anthropic.claude-sonnet-5"


def test_vertex_gets_results_without_ids_in_the_order_of_their_calls():
    body = chat(ASK, chat_calls("a", "b"), chat_result("b", "Second."), chat_result("a", "First."))
    with_ids = request(CHAT, GEMINI, body)[0]
    with_ids["contents"][2]["parts"].reverse()
    for source, given in ((CHAT, body), (GEMINI, with_ids)):
        out = request(source, GEMINI, given, profile="vertex")[0]
        results = [part["functionResponse"]["response"]["output"] for part in out["contents"][2]["parts"]]
        assert results == ["First.", "Second."] and '"id"' not in json.dumps(out)
    assert '"call_id": "a"' in json.dumps(request(CHAT, "gemini-interactions", body, "gemini-3", profile="vertex")[0])


def declared(parameters, **members):
    return gemini(tools=[{"functionDeclarations": [{"name": "book", "parameters": parameters}]}], **members)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"type": 5, "items": {"type": 4}}, {"type": "array", "items": {"type": "boolean"}}),
        ({"type_": 2, "format_": "", "enum": [], "max_items": "0"}, {"type": "number"}),
        ({"type": 3, "format": "enum", "enum": ["1", "-20"]}, {"type": "integer", "enum": [1, -20]}),
        (
            {"type": "NUMBER", "enum": ["0.5", "2"], "nullable": True},
            {"type": ["number", "null"], "enum": [0.5, 2, None]},
        ),
        (
            {"nullable": True, "allOf": [{"type": "STRING"}]},
            {"anyOf": [{"allOf": [{"type": "string"}]}, {"type": "null"}]},
        ),
        ({"nullable": True, "oneOf": [{"type": "STRING"}]}, {"oneOf": [{"type": "string"}, {"type": "null"}]}),
        ({"type": "BOOLEAN", "enum": ["true"]}, {"type": "boolean", "enum": [True]}),
        ({"type": "STRING", "enum": ["1"]}, {"type": "string", "enum": ["1"]}),
    ],
)
def test_googles_schemas_become_valid_json_schema(given, expected):
    schema = {"type": 6, "properties": {"seats": given}}
    config = {"responseMimeType": "application/json", "responseSchema": schema}
    out = request(GEMINI, CHAT, declared(schema, generationConfig=config))[0]
    expected = {"type": "object", "properties": {"seats": expected}}
    assert out["tools"][0]["function"]["parameters"] == expected == out["response_format"]["json_schema"]["schema"]


@pytest.mark.parametrize(("number", "choice"), [(1, "auto"), (2, "required"), (3, "none")])
def test_a_calling_mode_may_be_a_number(number, choice):
    config = {
        "toolConfig": {"functionCallingConfig": {"mode": number}},
        "generationConfig": {"responseModalities": [1]},
    }
    body = declared({"type": 6}, **config)
    out, losses = request(GEMINI, CHAT, body)
    assert out["tool_choice"] == choice and not losses
    assert json.loads(Translator("ir", GEMINI).request(Translator(GEMINI, "ir").request(body).data).data) == body


@pytest.mark.parametrize("target", [CHAT, ANTHROPIC])
@pytest.mark.parametrize("by_alias", [True, False])
def test_the_schema_of_a_tools_result_is_no_constraint_on_the_answer(target, by_alias):
    function = types.FunctionDeclaration(name="is_open", response_json_schema={"type": "boolean"})
    body = gemini(tools=[{"functionDeclarations": [function.model_dump(exclude_none=True, by_alias=by_alias)]}])
    assert [loss.code for loss in Translator(GEMINI, target, model=MODELS[target]).request(body).losses][
        -1
    ] == "tool-shape"
    assert material(GEMINI, target, gemini(generationConfig={"responseJsonSchema": {"type": "string"}}))


@pytest.mark.parametrize(
    ("target", "model", "member"),
    [
        (BEDROCK, "us.amazon.nova-2-lite-v1:0", "outputConfig"),
        (BEDROCK, "meta.llama4-scout-17b-instruct-v1:0", "outputConfig"),
        (BEDROCK, "mistral.pixtral-large-2502-v1:0", "outputConfig"),
        (BEDROCK, "us.anthropic.claude-sonnet-5", "outputConfig"),
        (ANTHROPIC, "global.anthropic.claude-opus-4-7", "json_schema"),
        (RESPONSES, "gpt-4-turbo", "json_schema"),
        (GEMINI, "gemma-3-27b-it", "systemInstruction"),
    ],
)
@pytest.mark.parametrize("is_own_format", [False, True])
def test_a_model_that_takes_no_schema_is_asked_for_it_in_words(target, model, member, is_own_format):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object", "properties": {}}}}
    given = chat({"role": "system", "content": "Be fair."}, ASK) | {"response_format": schema}
    if is_own_format:
        given = request(CHAT, target, given, "claude-sonnet-4-6" if target == BEDROCK else MODELS[target])[0]
    sent = json.dumps(request(target if is_own_format else CHAT, target, given, model)[0])
    assert (member in sent, "Be fair." in sent, "It must fit this JSON Schema" in sent) == (False, True, True)
