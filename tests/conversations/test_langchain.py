"""LangChain's own standard tests, for three of its clients, through the gateway to providers of other formats.

Each client meets two providers, and each format is the provider once. Nothing can connect beyond loopback.
"""

import base64
import contextlib
import json
import re
from pathlib import PurePosixPath
from types import MappingProxyType, SimpleNamespace

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from langchain_tests.integration_tests import chat_models

from tests.support.pipeline import KEY, Pipeline, provider_table
from tests.support.provider import WIRES
from tests.support.provider.server import USAGE, Provider
from tests.support.provider.talk import Text

pytestmark = [
    pytest.mark.end_to_end,
    pytest.mark.allow_hosts(["127.0.0.1"]),
    pytest.mark.filterwarnings("ignore::UserWarning:(langchain|pydantic).*"),  # About the tests' own inputs.
]

MEDIA = {
    ".png": b"\x89PNG\r\n\x1a\n of a tram",
    ".pdf": b"%PDF-1.4 of a timetable",
    ".wav": b"RIFF\0\0\0\0WAVE of a bell",
}


class Obliging(Provider):
    """It does what LangChain's prompts ask, as far as the request's own tools and schema tell it how."""

    # With output_version="v1", ChatOpenAI merges a streamed call into the text before it, whoever sends the stream.
    preamble = ()

    def __init__(self, format_name):
        super().__init__(format_name, key=KEY)
        self.bodies = []

    def serve(self, incoming):
        self.bodies.append(incoming.body)
        return super().serve(incoming)

    def _check_signatures(self, prompt):
        """Like the real ones, it lets a client drop a signature. One test brings a signature of the real Claude."""
        self._issued.clear()
        if self.wire.ISSUER == "claude":
            for turn in prompt.turns:
                turn.parts = [part for part in turn.parts if not getattr(part, "signature", "").startswith("ErUB")]
        super()._check_signatures(prompt)

    def _calls(self, prompt, step):
        """One call: of the tool that is forced, or else of the last."""
        return [call for call in super()._calls(prompt, step) if prompt.forced in (None, call.name)][-1:]

    def _arguments(self, prompt, schema, mark):
        """A number is the first in the question, and a text is the whole question."""
        question = question_of(prompt)
        number = int(next(iter(re.findall(r"\d+", question)), 0))
        return {
            name: number if each.get("type") == "integer" else question
            for name, each in schema.get("properties", {}).items()
        }

    def _text(self, prompt):
        if prompt.schema:
            return json.dumps(self._arguments(prompt, prompt.schema, None))
        if "JSON" in (question := question_of(prompt)):
            return json.dumps(dict.fromkeys(re.findall(r"'(\w+)'", question), self.says))
        return super()._text(prompt)


def question_of(prompt):
    return [part.text for turn in prompt.turns if turn.role == "user" for part in turn.all(Text)][-1]


@pytest.fixture(scope="module")
def providers():
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(Obliging(name)) for name in WIRES}


@pytest.fixture(scope="module")
def url(kafka, tmp_path_factory, providers):
    key = 'api_key.env = "SCRIPTED_KEY"'
    toml = "".join(provider_table(name, each.url, name, key) for name, each in providers.items())
    toml += "[models]\n" + "".join(f'"*-via-{name}" = "{name}/{each.model}"\n' for name, each in providers.items())
    with Pipeline(kafka, tmp_path_factory.mktemp("langchain"), toml, partitions=1) as pipeline:
        services = [pipeline.start("worker"), pipeline.start("execute"), pipeline.start_gateway()]
        yield [service.ready() for service in services][-1].url


class ThroughTheGateway(chat_models.ChatModelIntegrationTests):
    options = MappingProxyType({})
    supports_anthropic_inputs = True
    supports_image_inputs = supports_image_tool_message = supports_pdf_inputs = supports_pdf_tool_message = True

    @pytest.fixture(autouse=True)
    def _route(self, url, providers, serving, monkeypatch):
        """Gives local bytes for each download, and then checks that they reached the provider."""
        self.url, self.serving = url, serving
        provider, downloads = providers[serving], []
        provider.bodies.clear()

        def download(address, **options):
            downloads.append(MEDIA[PurePosixPath(address).suffix])
            return SimpleNamespace(content=downloads[-1])

        monkeypatch.setattr(chat_models, "httpx", SimpleNamespace(get=download))
        monkeypatch.setenv("LANGCHAIN_TESTS_USER_AGENT", "unused")
        for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING", "LANGCHAIN_TRACING_V2"):
            monkeypatch.setenv(name, "false")
        yield
        assert all(base64.b64encode(medium) in provider.bodies[0] for medium in downloads)

    @property
    def chat_model_params(self):
        return {
            "model": f"house-via-{self.serving}",
            "base_url": self.url + self.path,
            "api_key": "any-key",
            **self.options,
        }

    @property
    def model_override_value(self):
        return f"other-via-{self.serving}"

    @property
    def supports_image_urls(self):
        return self.serving != "bedrock"

    @property
    def supported_usage_metadata_details(self):
        counts_reasoning = self.serving not in ("anthropic", "bedrock")
        details = ["cache_read_input", "reasoning_output"] if counts_reasoning else ["cache_read_input"]
        return {"invoke": details, "stream": details}

    def invoke_with_cache_read_input(self, *, stream=False):
        answer = self._greet(stream)
        assert answer.usage_metadata["input_token_details"]["cache_read"] == USAGE.cached
        return answer

    def invoke_with_reasoning_output(self, *, stream=False):
        answer = self._greet(stream)
        assert answer.usage_metadata["output_token_details"]["reasoning"] == USAGE.reasoning
        return answer

    def _greet(self, stream):
        model = self.chat_model_class(**self.chat_model_params)
        if not stream:
            return model.invoke("Hello")
        first, *rest = model.stream("Hello")
        return sum(rest, first)


@pytest.mark.parametrize("serving", ["anthropic", "gemini-interactions"])
class TestChat(ThroughTheGateway):
    chat_model_class, path = ChatOpenAI, "/v1"
    supports_json_mode = True

    @pytest.fixture(autouse=True)
    def _usage(self, request):
        """With any base URL, ChatOpenAI asks for a stream's usage only when it is told to."""
        self.options = {"stream_usage": True} if request.function.__name__ == "test_usage_metadata_streaming" else {}

    @property
    def supports_audio_inputs(self):
        return self.serving != "anthropic"


@pytest.mark.parametrize("serving", ["openai-chat", "bedrock"])
class TestResponses(ThroughTheGateway):
    chat_model_class, path = ChatOpenAI, "/v1"
    supports_json_mode = True
    options = MappingProxyType({"use_responses_api": True})


@pytest.mark.parametrize("serving", ["openai-responses", "gemini"])
class TestAnthropic(ThroughTheGateway):
    chat_model_class, path = ChatAnthropic, ""
