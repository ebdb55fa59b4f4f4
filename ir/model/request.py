"""Requests."""

from typing import Any, Literal, TypedDict

from msgspec import field

from milena.ir.model.content import Message
from milena.ir.model.node import Cache, Document, Json, Node
from milena.ir.model.tools import Tool, ToolChoice


class Settings(TypedDict, total=False):
    """Only what the caller set, so that one loop finds all that a target lacks."""

    max_tokens: int
    temperature: int | float
    top_p: int | float
    top_k: int | float
    stop: list[str]
    seed: int
    frequency_penalty: int | float
    presence_penalty: int | float
    choices: int
    parallel_calls: bool
    verbosity: str
    reasoning: str
    """`enabled`, `adaptive`, `disabled`, or `between_tools`, which is how some Claudes say disabled."""
    effort: str
    reasoning_budget: int
    reasoning_summary: str
    """`auto`, `concise`, `detailed` or `none`."""
    stream_usage: bool
    user: str
    metadata: dict[str, Any]
    store: bool
    service_tier: str
    speed: str
    logprobs: bool
    top_logprobs: int
    moderation: dict[str, Any]
    cache_key: str
    cache_retention: str
    cache_mode: str
    cache_ttl: str


class OutputFormat(Node):
    kind: Literal["json", "schema"]
    schema: Json | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    openapi: bool = False


class Request(Document, tag="request"):
    system: list[Message]
    """The system and developer messages that open the conversation. Later ones stay among `messages`."""
    messages: list[Message]
    model: str | None = None
    stream: bool | None = None
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice | None = None
    output_format: OutputFormat | None = None
    settings: Settings = {}  # noqa: RUF012 (msgspec copies an empty default)
    auto_cache: Cache | None = None
    """Cache the whole prompt, wherever it ends."""
