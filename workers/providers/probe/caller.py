"""The probe's side of a conversation. It speaks another format than the provider, so everything is translated."""

from dataclasses import dataclass, replace
from typing import Any

from milena.ir import ErrorClass, Profiles, Translator, parse_json
from milena.workers.providers.http_client import TransportError
from milena.workers.providers.probe.endpoint import Endpoint

JsonObject = dict[str, Any]

TOOL = "transit/next departure"
"""No provider takes this name, so a call that comes back under it was renamed and restored."""
_TOOL_DESCRIPTION = "The number of the next tram that leaves a stop."
_SCHEMA = {"type": "object", "properties": {"stop": {"type": "string"}}, "required": ["stop"]}
# Room for a model that reasons before it answers.
_MAX_TOKENS = 4096


class ProviderError(Exception):
    """The provider answered with an error."""

    def __init__(self, status: int, error_class: ErrorClass, message: str) -> None:
        super().__init__(f"HTTP {status}, read as {error_class}: {message}")
        self.status, self.error_class = status, error_class


@dataclass
class CalledTool:
    id: str
    name: str
    arguments: Any


@dataclass
class Reply:
    text: str
    calls: list[CalledTool]
    message: JsonObject
    """As the caller would put it in its history."""
    signatures: dict[str, int]
    """Of the request: how many were restored, dropped or stood in for."""


@dataclass(frozen=True)
class Caller:
    """Speaks Chat, or Anthropic's format to a provider of Chat."""

    endpoint: Endpoint
    model: str
    profile: str | None = None
    profiles: Profiles | None = None

    @property
    def format(self) -> str:
        return "anthropic" if self.endpoint.format == "openai-chat" else "openai-chat"

    def with_key(self, key: str) -> "Caller":
        return replace(self, endpoint=replace(self.endpoint, key=key))

    def results(self, calls: list[CalledTool], output: str) -> list[JsonObject]:
        if self.format == "openai-chat":
            return [{"role": "tool", "tool_call_id": call.id, "content": output} for call in calls]
        blocks = [{"type": "tool_result", "tool_use_id": call.id, "content": output} for call in calls]
        return [{"role": "user", "content": blocks}]

    def ask(self, messages: list[JsonObject], *, tool: bool = False, stream: bool = False) -> Reply:
        """Raises ProviderError, TransportError or TranslationError."""
        out = Translator(
            self.format, self.endpoint.format, model=self.model, profile=self.profile, profiles=self.profiles
        )
        call = out.begin(self._request(messages, tool, stream))
        call.wants_stream = False  # The checks read whole answers.
        answer = self.endpoint.post(call.request.data, self.model, stream)
        if answer.status >= 400:
            raise self._refusal(
                answer.status, Translator(self.endpoint.format, "ir").error(answer.body, status=answer.status).data
            )
        if stream != (answer.chunks is not None):
            raise TransportError(
                "unreadable", f"the answer came {'whole' if stream else 'as a stream'}, which was not asked for"
            )
        if answer.chunks is None:
            result = call.response(answer.body)
            data, status = result.data, result.status
        else:
            folded = call.stream().feed_all(answer.chunks)
            data, status = folded.data[0], folded.status
        if status >= 400:
            raise self._refusal(answer.status, Translator(self.format, "ir").error(data, status=status).data)
        return self._reply(parse_json(data), call.request.signatures)

    def _request(self, messages: list[JsonObject], tool: bool, stream: bool) -> JsonObject:
        body = {"model": self.model, "max_tokens": _MAX_TOKENS, "messages": messages, "stream": stream}
        declared = {"name": TOOL, "description": _TOOL_DESCRIPTION}
        if tool and self.format == "anthropic":
            body["tools"] = [declared | {"input_schema": _SCHEMA}]
        elif tool:
            body["tools"] = [{"type": "function", "function": declared | {"parameters": _SCHEMA}}]
        return body

    def _reply(self, body: JsonObject, signatures: dict[str, int]) -> Reply:
        if self.format == "anthropic":
            blocks = body["content"]
            calls = [
                CalledTool(block["id"], block["name"], block["input"])
                for block in blocks
                if block["type"] == "tool_use"
            ]
            text = "".join(block.get("text", "") for block in blocks)
            return Reply(text, calls, {"role": "assistant", "content": blocks}, signatures)
        message = body["choices"][0]["message"]
        functions = [(call["id"], call["function"]) for call in message.get("tool_calls", ())]
        calls = [
            CalledTool(call_id, each["name"], parse_json(each["arguments"], "arguments")) for call_id, each in functions
        ]
        return Reply(message.get("content") or "", calls, message, signatures)

    @staticmethod
    def _refusal(status: int, document: bytes) -> ProviderError:
        error = parse_json(document)["error"]
        return ProviderError(status, ErrorClass(error["error_class"]), error["message"])
