"""Tools that a request offers."""

from typing import Literal, TypeAlias

from milena.ir.model.node import Block, Json, Node, Raw

TOOL_SEARCH_NAME = "tool_search"
"""The name in a call of a `ToolSearch`, which has none of its own."""


class FunctionTool(Block, tag="function"):
    name: str
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None
    openapi: bool = False
    """The schema is in OpenAPI's dialect rather than JSON Schema."""
    legacy: bool = False
    """Declared in its format's older shape, in which the caller also expects the call."""
    deferred: bool | None = None
    """The model sees it only once a search or a `ToolChange` has made it available."""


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


HostedKind: TypeAlias = Literal["code_execution", "web_fetch", "tool_search", "image_generation"]


class HostedTool(Block, tag="hosted"):
    """Something else that the provider runs, and that several providers offer in their own ways."""

    kind: HostedKind


class McpServer(Block, tag="mcp_server"):
    """A remote MCP server whose tools the provider calls."""

    name: str
    url: str
    token: str | None = None
    """Sent to the server as a bearer token."""
    headers: dict[str, str] | None = None
    allowed_tools: list[str] | None = None
    blocked_tools: list[str] | None = None
    needs_approval: bool = False
    """Some calls wait for the caller's consent."""


class ToolSearch(Block, tag="tool_search"):
    """A search for further tools that the caller runs itself."""

    description: str | None = None
    schema: Json | None = None


class Namespace(Block, tag="namespace"):
    name: str
    description: str | None
    tools: "list[Tool]"


Tool: TypeAlias = FunctionTool | CustomTool | WebSearch | HostedTool | McpServer | ToolSearch | Namespace | Raw


class ToolChoice(Node):
    mode: Literal["auto", "none", "required"]
    names: list[str] | None = None
    """The tools that may be called. `required` with one name forces that tool."""
