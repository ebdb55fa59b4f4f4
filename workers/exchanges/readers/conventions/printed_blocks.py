"""OpenLLMetry saves each of Bedrock's blocks that it has no part for as a text, which holds the block's JSON."""

from milena.ir.model import Json, Message, Part, Reasoning, Text
from milena.workers.exchanges.exceptions import Rejected
from milena.workers.exchanges.exchange import as_object, as_text
from milena.workers.exchanges.json_text import decoded

_CONVERSE_BLOCKS = ("guardContent", "citationsContent", "searchResult", "audio")
# Claude's own, through InvokeModel, each with a member that a caller's JSON of that `type` would hardly have.
_CLAUDE_BLOCKS = {"document": "source", "search_result": "source", "server_tool_use": "input"}


def restore_blocks(message: Message) -> None:
    """A thought becomes one again, and a cache point goes. Raises Rejected for any other block."""
    parts = [restored for part in message.parts if (restored := _restored(part)) is not None]
    message.parts = sorted(parts, key=lambda part: type(part) is not Reasoning)


def _restored(part: Part) -> Part | None:
    block = as_object(decoded(part.text)) if type(part) is Text else {}
    if _is_converses(block, "cachePoint"):
        return None
    if _is_converses(block, "reasoningContent"):
        thought = as_object(block["reasoningContent"].get("reasoningText")).get("text")
        return Reasoning(as_text(thought) or "", path=part.path)
    if block.get("type") == "redacted_thinking":
        return Reasoning("", path=part.path)
    if _is_claudes(block) or any(_is_converses(block, kind) for kind in _CONVERSE_BLOCKS):
        raise Rejected("not-replayable", f"{part.path}: the span has this block only as text, which is not read")
    return part


def _is_converses(block: Json, kind: str) -> bool:
    return len(block) == 1 and isinstance(block.get(kind), dict)


def _is_claudes(block: Json) -> bool:
    kind = str(block.get("type"))
    return ("tool_use_id" if kind.endswith("_tool_result") else _CLAUDE_BLOCKS.get(kind)) in block
