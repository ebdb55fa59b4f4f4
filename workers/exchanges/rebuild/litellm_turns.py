"""LiteLLM adds members to its answers, which a caller then echoes, and which no provider's Chat takes.

Any tracer around LiteLLM saves them. The thoughts among them are moved to where the core reads thoughts, in the entries
of OpenRouter's `reasoning_details`. The rest is LiteLLM's bookkeeping, or repeats those.
"""

from typing import Any

from milena.ir.model import Json
from milena.workers.exchanges.exchange import as_list, as_object

_OWN_FIELDS = "provider_specific_fields"
_ADDED = (_OWN_FIELDS, "thinking_blocks", "reasoning_items")


def without_litellms_members(turn: Any) -> Any:
    if not isinstance(turn, dict):
        return turn
    chat = {name: value for name, value in turn.items() if name not in _ADDED}
    if not chat.get("images"):
        chat.pop("images", None)
    if calls := as_list(turn.get("tool_calls")):
        chat["tool_calls"] = [_call(call) for call in calls]
    details = [_of_claude(as_object(block)) for block in as_list(turn.get("thinking_blocks"))]
    details += [each for item in as_list(turn.get("reasoning_items")) for each in _of_responses(as_object(item))]
    return {"reasoning_details": details} | chat if details else chat


def _call(call: Any) -> Any:
    """Gemini's signature, which these fields hold, is at the end of the call's id too."""
    if not isinstance(call, dict):
        return call
    return {name: _call(value) if name == "function" else value for name, value in call.items() if name != _OWN_FIELDS}


def _of_claude(block: Json) -> Json:
    issuer = {"format": "anthropic-claude-v1"}
    if block.get("type") == "redacted_thinking":
        return {"type": "reasoning.encrypted", "data": block.get("data")} | issuer
    return {"type": "reasoning.text", "text": block.get("thinking"), "signature": block.get("signature")} | issuer


def _of_responses(item: Json) -> list[Json]:
    issuer = {"format": "openai-responses-v1"}
    texts = (as_object(each).get("text") for each in as_list(item.get("summary")) or as_list(item.get("content")))
    details = [{"type": "reasoning.summary", "summary": text} | issuer for text in texts]
    if data := item.get("encrypted_content"):
        details.append({"type": "reasoning.encrypted", "data": data, "id": item.get("id")} | issuer)
    return details
