"""Tools that a request offers."""

from typing import Literal, TypeAlias

from milena.ir.model.node import Block, Json, Node, Raw


class FunctionTool(Block, tag="function"):
    name: str
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None
    openapi: bool = False
    """The schema is in OpenAPI's dialect rather than JSON Schema."""
    legacy: bool = False
    """Declared in its format's older shape, in which the caller also expects the call."""


class CustomTool(Block, tag="custom"):
    """A tool whose input is free text, perhaps under a grammar."""

    name: str
    description: str | None = None
    syntax: str | None = None
    grammar: str | None = None


class WebSearch(Block, tag="web_search"):
    """Search that the provider runs."""

    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None
    max_uses: int | None = None
    context_size: str | None = None
    location: dict[str, str] | None = None


class Namespace(Block, tag="namespace"):
    name: str
    description: str | None
    tools: "list[Tool]"


Tool: TypeAlias = FunctionTool | CustomTool | WebSearch | Namespace | Raw


class ToolChoice(Node):
    mode: Literal["auto", "none", "required"]
    names: list[str] | None = None
    """The tools that may be called. `required` with one name forces that tool."""
