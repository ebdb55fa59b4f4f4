"""The official SDKs count tokens and make embeddings through the gateway, on real Kafka."""

import base64
import contextlib
import json
import struct
import subprocess

import anthropic
import openai
import pytest
from google.genai._interactions import APIConnectionError

from milena.topics import CallFailed
from tests.conversations.clients import CLIENTS, SCHEMA
from tests.support.forked import MILENA
from tests.support.pipeline import KEY, Pipeline, provider_table
from tests.support.provider import WIRES, operations
from tests.support.provider.operations import vector_of
from tests.support.provider.server import Provider

COUNTING = ["anthropic", "openai-responses", "gemini", "bedrock"]
EMBEDDING = ["openai-chat", "openai-responses", "gemini"]
SYSTEM, QUESTION = "Be brief.", "When is the next tram?"
TEXTS = ["A river.", "A bridge.", "Tram"]


@pytest.fixture(scope="module")
def pipeline(kafka, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        providers = {name: stack.enter_context(Provider(name, key=KEY)) for name in WIRES}
        providers["locked"] = stack.enter_context(Provider("openai-chat", key="another key"))
        providers["cutting"] = stack.enter_context(Provider("anthropic", key=KEY, breaks="cut", says="Do NOT go."))
        toml = "".join(
            provider_table(name, each.url, each.format, 'api_key.env = "SCRIPTED_KEY"')
            for name, each in providers.items()
        )
        toml += "[models]\n" + "".join(f'via-{name} = "{name}/{each.model}"\n' for name, each in providers.items())
        toml += 'same-model = ["locked/vectors-1", "gemini/vectors-2", "openai-responses/vectors-1"]\n'
        toml += 'other-model = ["locked/vectors-1", "gemini/vectors-2"]\n'
        toml += 'unnamed-model = ["locked", "openai-chat"]\n'
        toml += 'chat-first = ["openai-chat/gpt-5", "openai-responses/gpt-5"]\n'
        started = stack.enter_context(Pipeline(kafka, tmp_path_factory.mktemp("operations"), toml, partitions=1))
        services = [started.start("worker"), started.start("execute"), started.start_gateway()]
        _, started.executor, gateway = [service.ready() for service in services]
        started.url = gateway.url
        yield started


@contextlib.contextmanager
def sdk_of(pipeline, caller):
    with CLIENTS[caller](pipeline.url, "any-key", "unused") as client:
        yield client.sdk


def count(sdk, caller, model):
    """Google's SDK takes only the turns, so the others send a system text and a tool as well."""
    if caller == "anthropic":
        turns, tools = [{"role": "user", "content": QUESTION}], [{"name": "departures", "input_schema": SCHEMA}]
        return sdk.beta.messages.count_tokens(model=model, system=SYSTEM, messages=turns, tools=tools).input_tokens
    if caller == "openai-responses":
        tools = [{"type": "function", "name": "departures", "parameters": SCHEMA}]
        counted = sdk.responses.input_tokens.count(model=model, instructions=SYSTEM, input=QUESTION, tools=tools)
        return counted.input_tokens
    if caller == "gemini":
        return sdk.models.count_tokens(model=model, contents=QUESTION).total_tokens
    request = {
        "system": [{"text": SYSTEM}],
        "messages": [{"role": "user", "content": [{"text": QUESTION}]}],
        "toolConfig": {"tools": [{"toolSpec": {"name": "departures", "inputSchema": {"json": SCHEMA}}}]},
    }
    return sdk.count_tokens(modelId=model, input={"converse": request})["inputTokens"]


@pytest.mark.parametrize("serving", COUNTING)
@pytest.mark.parametrize("caller", COUNTING)
def test_a_count_is_the_providers_own(pipeline, caller, serving):
    with sdk_of(pipeline, caller) as sdk:
        assert count(sdk, caller, f"via-{serving}") == (5 if caller == "gemini" else 107)
    assert pipeline.executor.metric("gen_ai_client_token_usage_count", gen_ai_provider_name="bedrock") == 0


@pytest.mark.parametrize("serving", ["openai-chat", "gemini-interactions"])
def test_a_provider_that_cannot_count_gives_an_error(pipeline, serving):
    with sdk_of(pipeline, "anthropic") as sdk, pytest.raises(anthropic.NotFoundError, match="cannot count tokens"):
        count(sdk, "anthropic", f"via-{serving}")


def test_the_same_model_counts_in_the_format_that_can(pipeline):
    with sdk_of(pipeline, "anthropic") as sdk:
        assert count(sdk, "anthropic", "chat-first") == 107


def test_a_caller_on_kafka_is_told_that_its_provider_cannot_count(pipeline):
    body = {"model": "via-openai-chat", "messages": [{"role": "user", "content": QUESTION}]}
    with pytest.raises(CallFailed) as failure:
        pipeline.use(lambda client: client.call(body, operation="count_tokens"), "anthropic")
    assert "openai-chat has no endpoint for counting tokens" in failure.value.message


@pytest.mark.parametrize("serving", EMBEDDING)
@pytest.mark.parametrize("texts", [TEXTS, TEXTS[:1], TEXTS[0]], ids=["several", "one", "a string"])
def test_openais_sdk_gets_unit_vectors_in_order(pipeline, serving, texts):
    with sdk_of(pipeline, "openai-chat") as sdk:
        answer = sdk.embeddings.create(model=f"via-{serving}", input=texts, dimensions=3)
    listed = [texts] if isinstance(texts, str) else texts
    assert [(each.index, each.embedding) for each in answer.data] == [*enumerate(vector_of(x, 3) for x in listed)]
    assert answer.model == WIRES[serving].MODEL


@pytest.mark.parametrize("serving", ["openai-chat", "openai-responses"])
def test_base64_arrives_from_a_provider_that_ignores_the_wish(pipeline, serving, monkeypatch):
    embed = operations.embed
    monkeypatch.setattr(
        operations, "embed", lambda wire, body, *rest: embed(wire, body | {"encoding_format": "float"}, *rest)
    )
    with sdk_of(pipeline, "openai-chat") as sdk:
        [item] = sdk.embeddings.create(model=f"via-{serving}", input="Tram", encoding_format="base64").data
    assert list(struct.unpack("<4f", base64.b64decode(item.embedding))) == vector_of("Tram")


def test_each_snapshot_of_a_stream_states_the_requests_settings(pipeline):
    with sdk_of(pipeline, "openai-responses") as sdk:
        events = sdk.responses.create(model="via-openai-chat", input=QUESTION, instructions=SYSTEM, stream=True)
        assert [event.response.instructions for event in events if hasattr(event, "response")] == [SYSTEM] * 3


@pytest.mark.parametrize("serving", EMBEDDING)
@pytest.mark.parametrize("texts", [TEXTS, TEXTS[:1]], ids=["several", "one"])
def test_googles_sdk_gets_its_vectors_in_order(pipeline, serving, texts):
    config = {"output_dimensionality": 3, "task_type": "RETRIEVAL_QUERY"}
    with sdk_of(pipeline, "gemini") as sdk:
        contents = [{"parts": [{"text": text}]} for text in texts]
        answer = sdk.models.embed_content(model=f"via-{serving}", contents=contents, config=config)
    length = 0.5 if serving == "gemini" else 1
    assert [each.values for each in answer.embeddings] == [[x * length for x in vector_of(text, 3)] for text in texts]


def test_embeddings_fail_over_only_to_the_same_model(pipeline):
    with sdk_of(pipeline, "openai-chat") as sdk:
        raw = sdk.embeddings.with_raw_response.create(model="same-model", input=TEXTS)
        assert (raw.headers["llm-provider"], raw.parse().model) == ("openai-responses", "vectors-1")
        for model in ("other-model", "unnamed-model"):
            with pytest.raises(openai.AuthenticationError):
                sdk.embeddings.create(model=model, input=TEXTS)
        with pytest.raises(openai.NotFoundError, match="cannot make embeddings"):
            sdk.embeddings.create(model="via-anthropic", input=TEXTS)
    assert pipeline.executor.metric("gen_ai_client_token_usage_sum", gen_ai_request_model="vectors-1") == 5


def test_a_batch_file_of_embeddings_is_run(pipeline, tmp_path):
    body = {"model": "via-gemini", "input": TEXTS}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    command = [*MILENA, "run", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", *pipeline.flags]
    subprocess.run(command, check=True, timeout=120)
    answered = json.loads((tmp_path / "out.jsonl").read_text())
    assert answered["operation"] == "embeddings"
    assert [each["embedding"] for each in answered["response"]["data"]] == [*map(vector_of, TEXTS)]


def test_a_cut_interaction_fails_even_for_a_caller_that_ignores_error_events(pipeline):
    kinds = []
    with sdk_of(pipeline, "gemini-interactions") as sdk, pytest.raises(APIConnectionError):
        for event in sdk.interactions.create(model="via-cutting", input="May I go?", stream=True):
            kinds.append(event.event_type)
    assert kinds[-1] == "error"
