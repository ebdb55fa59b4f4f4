"""OpenLLMetry before it took up the GenAI convention: the provider's own turns, flattened into numbered attributes."""

from milena.ir.model import Json
from milena.workers.exchanges.exceptions import Rejected, Skipped
from milena.workers.exchanges.exchange import Exchange
from milena.workers.exchanges.json_text import decoded
from milena.workers.exchanges.readers.base import NOT_A_CALL
from milena.workers.exchanges.readers.conventions import attributes as shared
from milena.workers.exchanges.rebuild.answers import set_answer
from milena.workers.exchanges.rebuild.requests import decoded_parts, dialect, logged_request


def matches(attributes: Json) -> bool:
    if "gen_ai.input.messages" in attributes:
        return False
    return "llm.request.type" in attributes or any(name.startswith("gen_ai.prompt.") for name in attributes)


def read(attributes: Json, is_cut: bool) -> Exchange:
    if attributes.get("llm.request.type", "chat") not in ("chat", "completion"):
        raise Skipped(NOT_A_CALL)
    if is_cut:
        raise Rejected("not-replayable", shared.CUT)
    turns = [_turn(turn, "user") for turn in shared.whole_turns(attributes, "gen_ai.prompt")]
    if not turns:
        raise Skipped(shared.NO_MESSAGES)
    tools = [_tool(tool) for tool in shared.numbered(attributes, "llm.request.functions")]
    members = shared.settings(attributes) | {"model": attributes.get("gen_ai.request.model"), "tools": tools or None}
    exchange = logged_request(_with_calls_as_blocks(turns), _in_anthropics_words(members, turns))
    if tools:
        exchange.log.lacks("tool_choice")

    facts = shared.answer_facts(attributes)
    choices = [each for each in shared.numbered(attributes, "gen_ai.completion") if each.get("role") != "thinking"]
    facts.endings += [each.get("finish_reason") for each in choices[:1]]
    answers = [_turn(each, "assistant") | {"content": each.get("content") or None} for each in choices]
    set_answer(exchange, answers, facts)
    return exchange


def _turn(flat: Json, usual_role: str) -> Json:
    turn = {"role": flat.get("role") or usual_role, "content": decoded_parts(flat.get("content"))}
    if calls := shared.numbered(flat, "tool_calls"):
        turn["tool_calls"] = calls
    if "tool_call_id" in flat:
        turn["tool_call_id"] = flat["tool_call_id"]
    return turn


def _has_anthropic_results(turns: list[Json]) -> bool:
    blocks = (block for turn in turns if isinstance(turn["content"], list) for block in turn["content"])
    return any(block["type"] == "tool_result" for block in blocks)


def _with_calls_as_blocks(turns: list[Json]) -> list[Json]:
    """For Anthropic the results stay blocks, but the calls are taken out of theirs."""
    if not _has_anthropic_results(turns):
        return turns
    for turn in turns:
        if calls := turn.pop("tool_calls", None):
            content = turn["content"] or []
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            turn["content"] = [block for block in blocks if block["type"] != "tool_use"] + [*map(_tool_use, calls)]
    return turns


def _tool_use(call: Json) -> Json:
    arguments = decoded(call.get("arguments")) or {}
    return {"type": "tool_use", "id": call.get("id"), "name": call.get("name"), "input": arguments}


def _tool(flat: Json) -> Json:
    schema = decoded(flat.get("parameters") or flat.get("input_schema")) or {"type": "object"}
    described = {"description": flat["description"]} if flat.get("description") else {}
    return {"name": flat.get("name"), **described, "parameters": schema}


def _in_anthropics_words(members: Json, turns: list[Json]) -> Json:
    """Where the turns hold Anthropic's blocks, the whole request is read as Anthropic's."""
    if dialect(turns, {}) == "anthropic":
        for tool in members["tools"] or ():
            tool["input_schema"] = tool.pop("parameters")
        members["stop_sequences"] = members.pop("stop", None)
    return members
