"""Messages and their parts."""

from typing import Literal, TypeAlias

from milena.ir.model.node import Block, Node, Raw
from milena.ir.model.tools import Tool

Role: TypeAlias = Literal["system", "developer", "user", "assistant"]
MediaKind: TypeAlias = Literal["image", "audio", "video", "file"]


class Citation(Node):
    """A source of a text. Without a URL it points into something that only its provider holds."""

    url: str | None = None
    title: str | None = None
    quote: str | None = None
    start: int | None = None
    """With `end`, the characters of the text that it supports. None stands for the whole text."""
    end: int | None = None


class Text(Block, tag="text"):
    text: str
    citations: list[Citation] | None = None


class Refusal(Block, tag="refusal"):
    text: str


class Media(Block, tag="media"):
    """An image, sound, video or file: inline as base64 `data`, at a `url`, or held by the provider as `file_id`."""

    kind: MediaKind
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    file_id: str | None = None
    filename: str | None = None
    detail: str | None = None


class Signature(Node):
    """An opaque value that only its issuer can verify, and wants back."""

    issuer: str
    value: str
    id: str | None = None
    redacted: bool = False
    """The value is the reasoning itself, encrypted."""
    signs: Literal["self", "next", "previous"] = "self"
    """Gemini also signs calls and text. Such a signature stands in a part of its own, beside the one that it signs."""


class Reasoning(Block, tag="reasoning"):
    text: str
    signature: Signature | None = None
    summary: bool = False
    announced_id: str | None = None
    """In a stream, the id that the signature will have. Responses names an item before it signs it."""


class ToolCall(Block, tag="tool_call"):
    id: str
    """Empty where the source has none."""
    name: str
    arguments: str
    """JSON text as it came, or free text if `custom`."""
    custom: bool = False
    namespace: str | None = None
    broken: bool = False
    """The arguments are cut off, or are not a JSON object."""
    legacy: bool = False
    """In the shape that goes with a `legacy` tool."""


class ToolResult(Block, tag="tool_result"):
    call_id: str
    parts: "list[Part]"
    name: str | None = None
    is_error: bool | None = None
    custom: bool = False


class ToolList(Block, tag="tool_list"):
    """Tools that join in mid-conversation."""

    tools: list[Tool]


Part: TypeAlias = Text | Refusal | Media | Reasoning | ToolCall | ToolResult | ToolList | Raw


class Message(Node):
    """One turn. Tool results are parts of a user's turn."""

    role: Role
    parts: list[Part]
    name: str | None = None
