"""Unmodified SDKs and agent frameworks hold streamed tool conversations through the gateway, on real Kafka."""

import asyncio
import contextlib
import time
from itertools import permutations

import anthropic
import openai
import pytest

from tests.conversations.clients import CLIENTS, TIMEOUT_SECONDS
from tests.conversations.frameworks import FRAMEWORKS
from tests.conversations.test_conversations import TOOLS, report_of, results_for
from tests.support.pipeline import KEY, Pipeline, provider_table
from tests.support.provider import WIRES
from tests.support.provider.server import Provider

SIGNING = ["anthropic", "gemini"]


class Forgiving(Provider):
    """Like the real ones, it lets a client drop its signatures: Claude then runs without thinking."""

    def serve(self, incoming):
        self._issued.clear()
        return super().serve(incoming)


@pytest.fixture(scope="module")
def providers():
    with contextlib.ExitStack() as stack:
        served = {name: stack.enter_context(Provider(name, key=KEY, steps=2)) for name in WIRES}
        served |= {f"real-{name}": stack.enter_context(Forgiving(name, key=KEY, steps=2)) for name in SIGNING}
        yield served | {"cutting": stack.enter_context(Provider("anthropic", key=KEY, breaks="cut", says="Do NOT go."))}


@pytest.fixture(scope="module")
def url(kafka, tmp_path_factory, providers):
    toml = "".join(
        provider_table(name, each.url, each.format, 'api_key.env = "SCRIPTED_KEY"') for name, each in providers.items()
    )
    toml += "[models]\n" + "".join(f'via-{name} = "{name}/{each.model}"\n' for name, each in providers.items())
    toml += 'deepseek-chat = "openai-chat-as-is"\n' + provider_table("openai-chat-as-is", providers["openai-chat"].url)
    with Pipeline(kafka, tmp_path_factory.mktemp("sdks"), toml, partitions=1) as pipeline:
        services = [pipeline.start("worker"), pipeline.start("execute"), pipeline.start_gateway()]
        yield [service.ready() for service in services][-1].url


@pytest.mark.parametrize(("caller", "serving"), list(permutations(WIRES, 2)))
def test_an_official_sdk_holds_three_turns(url, caller, serving):
    with CLIENTS[caller](url, "any-key", f"via-{serving}", TOOLS, stream=True) as client:
        first = client.say("How do I get to the castle?")
        second = client.give(results_for(first))
        third = client.give(results_for(second))
    assert (first.text, third.text, third.calls) == ("Let me look.", report_of(first, second), [])


@pytest.mark.parametrize("serving", SIGNING)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_an_agent_framework_holds_three_turns(url, framework, serving):
    stops = []

    def departures(stop: str) -> str:
        """The next trams from a stop."""
        stops.append(stop)
        return f"news of {stop}"

    # Frameworks that speak Chat do not echo signatures.
    model = f"via-{serving}" if framework in ("openai-agents", "pydantic-ai-interactions") else f"via-real-{serving}"
    text = asyncio.run(asyncio.wait_for(FRAMEWORKS[framework](url, model, departures), TIMEOUT_SECONDS))
    assert len(stops) == 2 and all(f"gave news of {stop}" in text for stop in stops)


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner_goes_on_without_the_thread_that_it_asks_for(url, stream):
    @anthropic.beta_tool
    def departures(stop: str) -> str:
        """The next trams from a stop."""
        return f"news of {stop}"

    question = [{"role": "user", "content": "How do I get to the castle?"}]
    with anthropic.Anthropic(base_url=url, api_key="any-key") as sdk:
        answer = sdk.beta.messages.tool_runner(
            model="via-gemini", max_tokens=500, messages=question, tools=[departures], stream=stream
        ).until_done()
    assert answer.content[-1].text.count("gave news of") == 2


@pytest.mark.parametrize("caller", WIRES)
def test_a_cut_stream_fails_in_every_sdk(url, caller):
    with CLIENTS[caller](url, "any-key", "via-cutting", stream=True) as client, pytest.raises(Exception) as failure:
        client.say("May I go?")
    assert not isinstance(failure.value, AssertionError | LookupError | AttributeError | TypeError)


@pytest.mark.parametrize("caller", WIRES)
def test_an_error_reaches_each_sdk_with_its_status(url, caller):
    with CLIENTS[caller](url, "any-key", "via-gemini", stream=True) as client, pytest.raises(client.failure) as failure:
        client.say("word " * 20_000)
    assert client.status_of(failure.value) == 400


def test_the_models_are_listed_and_an_answer_has_a_real_time(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="any-key") as sdk:
        assert "via-bedrock" in [model.id for model in sdk.models.list()]
        hello = [{"role": "user", "content": "Hello"}]
        times = [sdk.chat.completions.create(model="via-bedrock", messages=hello).created]
        times += [
            chunk.created for chunk in sdk.chat.completions.create(model="via-bedrock", messages=hello, stream=True)
        ]
        times.append(sdk.responses.create(model="via-bedrock", input="Hello").created_at)
    assert all(abs(time.time() - each) < 600 for each in times)


def test_azures_client_lists_the_models(url):
    with openai.AzureOpenAI(azure_endpoint=url, api_key="any-key", api_version="2024-10-21") as sdk:
        assert "via-bedrock" in [model.id for model in sdk.models.list()]


def test_an_answer_states_long_instructions(url):
    asked = {"model": "via-bedrock", "input": "Hello", "instructions": "Be brief. " * 3000}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="any-key") as sdk:
        answers = [sdk.responses.create(**asked)]
        answers += [each.response for each in sdk.responses.create(**asked, stream=True) if hasattr(each, "response")]
    assert [answer.instructions == asked["instructions"] for answer in answers] == [True] * 4


def test_a_provider_of_the_callers_own_format_gets_no_prompt_whose_limit_it_lacks(url):
    hello = [{"role": "user", "content": "Hello"}]
    with (
        openai.OpenAI(base_url=f"{url}/v1", api_key="any-key") as sdk,
        pytest.raises(openai.BadRequestError, match="data-policy"),
    ):
        sdk.chat.completions.create(model="deepseek-chat", messages=hello, extra_body={"provider": {"zdr": True}})
