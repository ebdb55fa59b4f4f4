"""Gives each call in a traced history its own result, or refuses the history.

Tracers drop ids, give a call its item's id and the result the call's, or make both from the parts' positions. But they
keep the order. A *step* is the calls of the assistant's turns with the results that follow them:

    in a step                                              what is done
    ----------------------------------------------------   ------------------------------------------------
    the ids pair one to one                                nothing
    there are more calls than results, or fewer            refused
    an id names another call than the order does           refused, unless the ids were made from positions
    otherwise                                              paired by the tool's name, and then by order
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import groupby

from milena.ir.model import Message, ToolCall, ToolResult
from milena.workers.exchanges.exceptions import Rejected

_MADE_FROM_A_POSITION = re.compile(r"(.+)_\d{1,4}")  # the tool's name and the part's number

_Step = tuple[list[ToolCall], list[ToolResult]]


def pair(turns: list[Message], continues: bool) -> bool:
    """Whether any id was changed. If the history `continues` one that the provider holds, it may open with results."""
    steps = list(_steps(turns))
    if continues and steps and not steps[0][0]:
        del steps[0]
    if _ids_pair([call for calls, _ in steps for call in calls], [each for _, results in steps for each in results]):
        return False  # A result may then come turns after its call.
    changed = [_pair_by_order(*step, number) for number, step in enumerate(steps) if not _ids_pair(*step)]
    return any(changed)


def _steps(turns: list[Message]) -> Iterator[_Step]:
    calls: list[ToolCall] = []
    for is_assistants, neighbours in groupby(turns, lambda turn: turn.role == "assistant"):
        parts = [part for turn in neighbours for part in turn.parts]
        if is_assistants:
            calls = [part for part in parts if type(part) is ToolCall]
        else:
            yield calls, [part for part in parts if type(part) is ToolResult]
            calls = []
    yield calls, []


def _ids_pair(calls: list[ToolCall], results: list[ToolResult]) -> bool:
    ids = {call.id for call in calls} - {""}
    return len(ids) == len(calls) == len(results) and ids == {result.call_id for result in results}


def _pair_by_order(calls: list[ToolCall], results: list[ToolResult], step: int) -> bool:
    if len(calls) > len(results):
        raise Rejected("not-replayable", f"{calls[0].path}: the trace lacks the result of a call in this turn")
    if len(calls) < len(results):
        raise Rejected("not-replayable", f"{results[0].path}: the trace lacks the call of a result in this turn")
    if all(result.name and not result.call_id for result in results) and not any(call.id for call in calls):
        _in_order(calls, results)
        return False  # Gemini's own way, which the core pairs alike.
    pairs = _in_order(calls, results)
    ids = {call.id for call in calls} - {""}
    are_positions = all(_name_in(call.id) == call.name for call in calls)
    for call, result in pairs:
        if result.call_id in ids and result.call_id != call.id and not are_positions:
            raise Rejected("not-replayable", f"{result.path}: its id and its place give this result to different calls")
    for position, (call, result) in enumerate(pairs):
        result.call_id = call.id = call.id if len(ids) == len(calls) else f"call_{step}_{position}"
    return True


def _in_order(calls: list[ToolCall], results: list[ToolResult]) -> list[tuple[ToolCall, ToolResult]]:
    tools = {call.name for call in calls}
    names = [result.name or _name_in(result.call_id) for result in results]
    if not any(result.name for result in results) and not tools.issuperset(names):
        return list(zip(calls, results, strict=True))
    waiting: dict[str, deque[ToolCall]] = defaultdict(deque)
    for call in calls:
        waiting[call.name].append(call)
    pairs = []
    for name, result in zip(names, results, strict=True):
        if not waiting[name]:
            raise Rejected("not-replayable", f"{result.path}: the trace lacks a call of the tool that gave this result")
        pairs.append((waiting[name].popleft(), result))
    return pairs


def _name_in(call_id: str) -> str:
    made = _MADE_FROM_A_POSITION.fullmatch(call_id)
    return made[1] if made else ""
