"""The most input that a provider may bill for what a request only points to, or holds in a form other than text."""

import math
from collections.abc import Iterable
from typing import Final

from milena.ir.model.content import Media, Part, SearchResult, ToolList, ToolResult
from milena.ir.model.node import Raw
from milena.ir.model.request import Request
from milena.ir.model.tools import HostedTool, McpServer, Namespace, Tool, WebSearch

_TOKENS_OF_AN_IMAGE: Final = 50_000  # gpt-4o-mini's largest have 48,169, and other models' far fewer.
_HELD_BY_PROVIDER: Final = frozenset(
    {
        *("previous_response_id", "conversation", "prompt", "previous_interaction_id", "cachedContent"),
        *("cached_content", "continuationToken", "continuation_token", "thread", "promptVariables"),
    }
)
_RUN_BY_PROVIDER: Final = frozenset({"agent", "mcp_servers", "plugins"})
_RUN_BY_CALLER: Final = ("bash", "text_editor", "computer", "memory", "local_shell", "apply_patch")


def most_unseen_tokens(request: Request, context_window: int) -> float:
    """Infinite if the provider runs tools, since it then bills the prompt again for each of any number of turns."""
    members = {name for name, value in (request.rest or {}).items() if value}
    parts = [part for message in (*request.system, *request.messages) for part in _flattened(message.parts)]
    tools = [*request.tools, *(tool for part in parts if isinstance(part, ToolList) for tool in part.tools)]
    if members & _RUN_BY_PROVIDER or any(map(_is_run_by_provider, tools)):
        return math.inf
    if members & _HELD_BY_PROVIDER:
        return context_window
    return min(sum(_tokens_of(part, context_window) for part in parts), context_window)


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
        return not str(tool.data.get("type")).startswith(_RUN_BY_CALLER)
    return isinstance(tool, WebSearch | HostedTool | McpServer)
