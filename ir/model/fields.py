"""Names for the IR's fields, by which a format says what it lacks and where it keeps the rest."""

from collections.abc import Iterable
from typing import Literal, TypeAlias, get_args

from milena.ir import model

Lack: TypeAlias = Literal[
    "Citation.end",
    "Citation.quote",
    "Finish.sequence",
    "McpServer.allowed_tools",
    "McpServer.blocked_tools",
    "McpServer.headers",
    "McpServer.needs_approval",
    "Media.detail",
    "Media.filename",
    "Message.name",
    "OutputFormat.description",
    "OutputFormat.name",
    "OutputFormat.strict",
    "Refusal",  # A refusal is text like any other.
    "Request.summary_length",  # A summary of the reasoning is only on or off.
    "Request.unstored_metadata",  # Metadata needs `store`.
    "Response.choices",  # An answer has only one.
    "Response.id",  # Nor does an answer name its model.
    "Text.logprobs",
    "Text.phase",
    "ToolCall.broken",  # Arguments are an object, so broken ones cannot be shown.
    "ToolCall.cache",
    "ToolCall.custom",
    "ToolResult.cache",
    "ToolResult.is_error",
    "Usage.cache_write_tokens",
    "Usage.reasoning_tokens",
    "WebSearch.allowed_domains",
    "WebSearch.blocked_domains",
    "WebSearch.context_size",
    "WebSearch.location",
    "WebSearch.max_uses",
]
"""All that the shared passes can make up for, or report, when a format has no place for it."""


def check_lacks(lacks: Iterable[str]) -> None:
    """For formats that no type checker has seen. A misspelt name would make a loss silent."""
    for name in sorted(lacks):
        if name not in get_args(Lack):
            raise ValueError(f"`lacks` cannot hold {name!r}{_suggestion(name, get_args(Lack))}")


def check_fields(names: Iterable[str]) -> None:
    """Each name must be `Class.field`, of the IR."""
    for name in names:
        class_name, _, field = name.partition(".")
        fields = getattr(getattr(model, class_name, None), "__struct_fields__", ())
        if field not in fields:
            raise ValueError(f"the IR has no field {name!r}{_suggestion(field, fields)}")


def _suggestion(name: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches  # Only a mistake pays for importing it.

    close = get_close_matches(name, list(known), 1)
    return f"; did you mean {close[0]!r}?" if close else ""
