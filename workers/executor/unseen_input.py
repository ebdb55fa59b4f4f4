"""The most input that a provider may bill for what a request only points to, or holds in a form other than text."""

import math
from collections.abc import Iterable
from typing import Final

from milena.ir.model.content import Media, Part, SearchResult, ToolList, ToolResult
from milena.ir.model.node import Json, Raw
from milena.ir.model.request import Request
from milena.ir.model.tools import HostedTool, McpServer, Namespace, Tool, WebSearch
from milena.ir.wire.reading import object_at

_TOKENS_OF_AN_IMAGE: Final = 50_000  # gpt-4o-mini's largest have 48,169, and other models' far fewer.
_HELD_BY_PROVIDER: Final = frozenset(
    {
        *("previous_response_id", "conversation", "prompt", "previous_interaction_id", "cachedContent"),
        *("cached_content", "continuationToken", "continuation_token", "thread", "promptVariables"),
    }
)
_RUN_BY_PROVIDER: Final = frozenset({"agent", "multi_agent", "mcp_servers", "plugins", "fallbacks", "models"})
_RUN_BY_CALLER: Final = ("bash", "text_editor", "computer", "browser", "wait", "memory", "local_shell", "apply_patch")


def most_unseen_tokens(request: Request, context_window: int) -> float:
    """Infinite if the provider runs tools or further models, each turn of which bills the prompt again."""
    rest = request.rest or {}
    members = {name for name, value in (rest | object_at(rest, "additionalModelRequestFields")).items() if value}
    parts = [part for message in (*request.system, *request.messages) for part in message.parts]
    tools = [*request.tools, *(tool for part in parts if isinstance(part, ToolList) for tool in part.tools)]
    if members & _RUN_BY_PROVIDER or any(map(_is_run_by_provider, tools)):
        return math.inf
    if members & _HELD_BY_PROVIDER or any(message.rest and message.rest.get("audio") for message in request.messages):
        return context_window
    return most_tokens_of_media(parts, context_window)


def most_tokens_of_media(parts: Iterable[Part], context_window: int) -> int:
    return min(sum(_tokens_of(part, context_window) for part in _flattened(parts)), context_window)


def bytes_of_media(parts: Iterable[Part]) -> int:
    return sum(len(part.data or "") for part in _flattened(parts) if isinstance(part, Media))


def _flattened(parts: Iterable[Part]) -> Iterable[Part]:
    for part in parts:
        yield part
        if isinstance(part, ToolResult | SearchResult):
            yield from _flattened(part.parts)


def _tokens_of(part: Part, context_window: int) -> int:
    if isinstance(part, Raw):  # Only its provider knows what it stands for.
        return context_window
    if not isinstance(part, Media) or part.passages:
        return 0
    if part.data and (part.media_type or "").startswith("text/"):
        return len(part.data)
    return _TOKENS_OF_AN_IMAGE if part.kind == "image" else context_window


def _is_run_by_provider(tool: Tool) -> bool:
    if isinstance(tool, Namespace):
        return any(map(_is_run_by_provider, tool.tools))
    if isinstance(tool, Raw):
        return not _is_run_by_caller(tool.data)
    return isinstance(tool, WebSearch | HostedTool | McpServer)


def _is_run_by_caller(tool: Json) -> bool:
    if tool.get("execution") == "client" or object_at(tool, "environment").get("type") == "local":
        return True
    if "type" in tool:
        return str(tool["type"]).startswith(_RUN_BY_CALLER)
    return all(name.startswith(_RUN_BY_CALLER) for name, value in tool.items() if value not in (None, []))  # Gemini's
