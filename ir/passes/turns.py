"""The order and roles of turns.

Formats differ in which conversations they accept. Some want the roles to alternate, some a user turn at each end, and
nearly all want each call answered in the next turn. The steps here merge neighbouring turns of one role, pair the calls
with their results (pairing.py), and add a short turn where a model insists on one.

Each step looks only at a turn and its neighbours. So a longer history translates to the same beginning, and the
provider's prompt cache still hits.
"""

from typing import Final

from milena.ir.model import Message, Part, Reasoning, Text, ToolCall, ToolResult
from milena.ir.passes.fitting import Fitting
from milena.ir.passes.pairing import Pairing
from milena.ir.wire.writing import has_part, parts_of

_GO_ON: Final = "Continue."
_ACKNOWLEDGEMENT: Final = "I have the results."


def fit_turns(fit: Fitting) -> None:
    request, rules = fit.request, fit.rules
    if not rules.system_role:
        give_system_to_user(fit)
    if not rules.developer_role:
        for message in request.system:
            message.role = "system"
    if rules.one_system:
        _join_system(fit)
    turns = request.messages
    if len(turns) == 1 and _is_users_text(turns[0]):
        return
    turns = _pair(fit, _fit_assistant_turns(fit, _merge(turns, "assistant")))
    _fit_late_systems(fit, turns)
    if rules.results_alone:
        turns = _answer_results(fit, turns)
    request.messages = _merge(turns, "user") if rules.merge_turns else turns


def _is_users_text(turn: Message) -> bool:
    return turn.role == "user" and len(turn.parts) == 1 and type(turn.parts[0]) is Text


def give_system_to_user(fit: Fitting) -> None:
    request = fit.request
    _fit_late_systems(fit, request.system)
    request.messages, request.system = request.system + request.messages, []


def keep_one_system(fit: Fitting) -> None:
    """For a request in the target's own format, whose other turns stay as they are."""
    _join_system(fit)
    _fit_late_systems(fit, fit.request.messages)


def _join_system(fit: Fitting) -> None:
    """The chat template of Qwen, among others, refuses a system message anywhere but first."""
    system = fit.request.system
    if not system or (len(system) == 1 and system[0].role == "system"):
        return
    first, parts = system[0], parts_of(system)
    for message in system[1:]:
        if fit.mode == "restore":
            fit.sweep(message)
        if message.name:
            fit.drop_field(message, "name", "metadata")
    texts = [part.text for part in parts if type(part) is Text and not (part.cache or part.rest)]
    if len(texts) == len(parts) > 1:  # Servers join a message's parts with nothing between them.
        parts = [Text("\n\n".join(texts), path=parts[0].path)]
    first.role, first.parts = "system", parts
    fit.request.system, fit.edited = [first], True


def fit_ends(fit: Fitting) -> None:
    """The first and last turns. It runs after reasoning is settled, since Claude cannot think and continue a turn."""
    request, rules, turns = fit.request, fit.rules, fit.request.messages
    # Claude, Converse and Gemini refuse a history that opens with the model. Nobody takes one with nothing in it.
    needs_user_first = rules.opens_with_user or not (turns or request.system)
    if needs_user_first and (not turns or turns[0].role != "user"):
        path = turns[0].path if turns else "request"
        fit.report.add("turn-order", path, "A user turn was added at the start.", "synthesized")
        turns.insert(0, Message("user", [Text(_GO_ON)]))
    fit_last_turn(fit)


def fit_last_turn(fit: Fitting) -> None:
    """Older Claudes continue a last turn of the assistant, unless they think. Newer Claudes and Geminis refuse one."""
    rules, turns = fit.rules, fit.request.messages
    if not turns or turns[-1].role != "assistant" or fit.training:
        return
    last, is_continued = turns[-1], rules.last_turn == "prefill"
    if rules.last_turn == "user" or (is_continued and fit.reasoning_on):
        fit.report.add("turn-order", last.path, "The model needs a user turn last, so one was added.", "synthesized")
        turns.append(Message("user", [Text(_GO_ON)]))
        return
    if fit.source.continues_last_turn != is_continued:
        fit.report.add("turn-order", last.path, "One format continues a last assistant turn, and the other answers it.")
    ending = last.parts[-1] if last.parts else None
    if is_continued and type(ending) is Text and ending.text[-1:].isspace():
        fit.report.add("empty-content", ending.path, "A turn that is continued cannot end in white space.")
        ending.text = ending.text.rstrip()


def _fit_assistant_turns(fit: Fitting, turns: list[Message]) -> list[Message]:
    rules = fit.rules
    if not (rules.manual_thinking or rules.text_before_calls or rules.phases):
        return turns
    for turn in turns:
        if turn.role != "assistant":
            continue
        if rules.text_before_calls:
            _put_text_first(fit, turn)
        if rules.phases:
            _infer_phases(turn)
        while rules.manual_thinking and turn.parts and type(turn.parts[-1]) is Reasoning:
            fit.drop(turn.parts.pop(), "reasoning", "Claude refuses a turn that ends in thinking.")
    return [turn for turn in turns if turn.parts]


def _put_text_first(fit: Fitting, turn: Message) -> None:
    """Claude on Bedrock refuses a turn in which text follows a call."""
    opening: list[Part] = []
    from_first_call: list[Part] = []
    for part in turn.parts:
        if type(part) is Text and from_first_call:
            fit.report.add("turn-order", part.path, "The text moved ahead of its turn's calls.")
            opening.append(part)
        elif from_first_call or type(part) is ToolCall:
            from_first_call.append(part)
        else:
            opening.append(part)
    turn.parts = opening + from_first_call


def _infer_phases(turn: Message) -> None:
    """A model that takes its own commentary for an answer learns to stop early."""
    calls_tools = has_part(turn.parts, ToolCall)
    for part in turn.parts:
        if type(part) is Text and not part.phase:
            part.phase = "commentary" if calls_tools else "final_answer"


def _answer_results(fit: Fitting, turns: list[Message]) -> list[Message]:
    """Llama and Mistral let only the assistant speak after tool results, so it gets a turn before the user's next."""
    parted: list[Message] = []
    for turn in turns:
        if turn.role != "assistant" and parted and type(parted[-1].parts[-1]) is ToolResult:
            detail = "A turn of the assistant was added after the tool results."
            fit.report.add("turn-order", turn.path or turn.parts[0].path, detail, "synthesized")
            parted.append(Message("assistant", [Text(_ACKNOWLEDGEMENT)]))
        parted.append(turn)
    return parted


def _merge(turns: list[Message], role: str) -> list[Message]:
    merged: list[Message] = []
    first: Message | None = None  # Of the run of this role's turns that is under way.
    for turn in turns:
        if turn.role != role:
            first = None
            merged.append(turn)
        elif first is None:
            first = turn
            merged.append(turn)
        else:
            first.parts += turn.parts
    return merged


def _pair(fit: Fitting, turns: list[Message]) -> list[Message]:
    if not fit.calls and not any(has_part(turn.parts, ToolResult) for turn in turns):
        return turns
    pairing = Pairing(fit)
    paired: list[Message] = []
    in_order = True  # Nothing stands between the last calls and here, so a result that comes now does not move.
    for turn in turns:
        if turn.role == "assistant":
            paired.append(turn)
            for_results = pairing.open_step(turn)
            in_order = for_results is not None
            if for_results is not None:
                paired.append(for_results)
            continue
        others: list[Part] = []
        for part in turn.parts:
            if type(part) is ToolResult:
                pairing.place(part, in_order, others)
            else:
                others.append(part)
                in_order = False
        if others:
            turn.parts = others
            paired.append(turn)
    if media := pairing.close():
        paired = [each for turn in paired for each in (turn, Message("user", media.get(id(turn), [])))]
    return _merge([turn for turn in paired if turn.parts], "assistant")


def _fit_late_systems(fit: Fitting, turns: list[Message]) -> None:
    """Each stays in its place: moving it to the top would change the cached prefix in every turn."""
    for index, turn in enumerate(turns):
        if turn.role != "system" and turn.role != "developer":
            continue
        if not _takes_system_at(fit, turns, index):
            fit.report.add("system-position", turn.path)
            turn.role = "user"
        elif not fit.rules.developer_role:
            turn.role = "system"


def _takes_system_at(fit: Fitting, turns: list[Message], index: int) -> bool:
    """The Claudes that take a late system message want it between a user's turn and their own."""
    if fit.rules.late_system != "after-user":
        return fit.rules.late_system == "keep"
    after_user = index > 0 and turns[index - 1].role == "user"
    return after_user and (index + 1 == len(turns) or turns[index + 1].role == "assistant")
