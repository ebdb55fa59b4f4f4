"""Reasoning settings: an effort, a budget or a switch, as whichever the model takes.

The caller's settings are taken out of the request and read as one wish: off, or on with some depth. The wish is then
spelled in the way that the model's rules name, with `BUDGET_OF_EFFORT` to convert. Some models cannot reason and also
do something else that the request needs, such as call a forced tool. Then reasoning is switched off, since the answer
is still of use without it. Any setting that does not come out as it went in is reported.
"""

from typing import Final, cast

from milena.ir.losses.codes import LossKind
from milena.ir.model import Json, Message, Reasoning, ToolCall, ToolResult
from milena.ir.passes.fitting import Fitting
from milena.ir.wire.reading import has_any

EFFORTS: Final = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
BUDGET_OF_EFFORT: Final = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576, "max": 32768}
_RANKS: Final = {effort: rank for rank, effort in enumerate(EFFORTS)}
_OFF: Final = ("disabled", "between_tools")
_ASKING: Final = ("reasoning", "effort", "reasoning_budget")
_SETTINGS: Final = frozenset({*_ASKING, "reasoning_summary"})


def fit_reasoning(fit: Fitting, limit_given: bool) -> None:
    settings = cast(Json, fit.request.settings)
    rules = fit.rules
    need_for_off = _why_reasoning_must_be_off(fit)
    fit.reasoning_on = rules.reasons_by_default
    if not has_any(settings, _SETTINGS) and not (need_for_off and rules.reasons_by_default):
        return
    asked = {name: settings.pop(name) for name in _ASKING if name in settings}
    mode, effort, budget = asked.get("reasoning"), asked.get("effort"), asked.get("reasoning_budget")
    if budget is not None and budget < 0:  # Gemini's way to say that the model decides.
        budget = None
    detail = "The model is asked for the nearest that it takes."
    kind: LossKind = "approximated"
    if rules.reasoning == "none":
        detail, kind = "This model takes no reasoning settings.", "dropped"
    elif mode in _OFF or effort == "none" or budget == 0:
        _switch_off(fit, settings)
    elif need_for_off:
        _switch_off(fit, settings)
        detail = need_for_off
        if not asked:
            fit.report.add("reasoning-setting", "request.reasoning", detail, "synthesized")
    elif fit.mode == "restore" and rules.reasoning == "budget" and asked == {"reasoning_budget": -1}:
        settings["reasoning_budget"] = -1
    elif asked and rules.reasoning == "budget":
        if obstacle := _ask_for_budget(fit, settings, budget or BUDGET_OF_EFFORT.get(effort or "", 8192), limit_given):
            detail, kind = obstacle, "dropped"
    elif asked:
        _ask_for_effort(fit, settings, effort or (_effort_of(budget) if budget else None))

    for name, value in asked.items():
        if settings.get(name) != value:
            fit.note_setting(name, "reasoning-setting", detail, kind)
    _fit_summary(fit, settings)


def _why_reasoning_must_be_off(fit: Fitting) -> str | None:
    """What the request needs that this model does only without reasoning, if it can do without."""
    request, rules = fit.request, fit.rules
    if "none" not in rules.efforts:
        return None
    if rules.tools_when_reasoning == "none" and request.tools:
        return "Reasoning is off, because this model takes tools in this format only then."
    if rules.tools_when_reasoning == "unforced" and request.tool_choice and request.tool_choice.mode == "required":
        return "Reasoning is off, because a tool is forced."
    if request.settings.get("logprobs") and "logprobs" in rules.refuses_when_reasoning:
        return "Reasoning is off, because this model gives log probabilities only then."
    return None


def _switch_off(fit: Fitting, settings: Json) -> None:
    rules = fit.rules
    if "none" not in rules.efforts:
        if rules.reasoning == "budget":
            settings["reasoning_budget"] = rules.min_budget
        else:
            settings["effort"] = _nearest("none", list(rules.efforts))
        return
    fit.reasoning_on = False
    if rules.reasoning_off or ("reasoning" in fit.target.settings and rules.reasoning != "effort"):
        settings["reasoning"] = rules.reasoning_off or "disabled"
    elif rules.reasoning == "budget":
        settings["reasoning_budget"] = 0
    else:
        settings["effort"] = "none"


def _ask_for_effort(fit: Fitting, settings: Json, effort: str | None) -> None:
    fit.reasoning_on = True
    levels = [level for level in fit.rules.efforts if level != "none" and level not in fit.rules.refuses_efforts]
    if fit.rules.reasoning == "adaptive":
        settings["reasoning"] = "adaptive"
    else:
        effort = effort or "medium"
    if effort and levels:
        settings["effort"] = _nearest(effort, levels)


def _ask_for_budget(fit: Fitting, settings: Json, budget: int, limit_given: bool) -> str | None:
    """None, or why the model cannot reason here."""
    rules, choice = fit.rules, fit.request.tool_choice
    budget = max(min(budget, rules.max_budget or budget), rules.min_budget)
    if rules.manual_thinking:
        if choice and choice.mode == "required":
            return "Thinking is off, because a tool is forced."
        if _lacks_signed_thinking(fit.request.messages):
            return "Thinking is off, because this turn's calls came without their signed thinking."
        if not limit_given:
            if "max_tokens" not in settings:
                fit.report.add("max-tokens", "request.max_tokens", "Thinking needs an output limit.", "synthesized")
            wanted = settings.get("max_tokens", 4096) + budget
            settings["max_tokens"] = min(wanted, rules.max_max_tokens or wanted)
        if settings["max_tokens"] <= rules.min_budget:
            return "Thinking is off, because the output limit leaves no room for the least budget."
        if budget >= settings["max_tokens"]:
            budget = max(settings["max_tokens"] * 3 // 4, rules.min_budget)
    settings["reasoning_budget"] = budget
    if "reasoning" in fit.target.settings:
        settings["reasoning"] = "enabled"
    fit.reasoning_on = True
    return None


def _lacks_signed_thinking(turns: list[Message]) -> bool:
    """Whether a tool loop is under way whose first step has no thinking."""
    first_step = None
    for turn in reversed(turns):
        if turn.role == "assistant":
            if not any(type(part) is ToolCall for part in turn.parts):
                break
            first_step = turn
        elif turn.role == "user" and not any(type(part) is ToolResult for part in turn.parts):
            break
    return first_step is not None and not any(type(part) is Reasoning for part in first_step.parts)


def _fit_summary(fit: Fitting, settings: Json) -> None:
    summary = settings.pop("reasoning_summary", None)
    if summary is None:
        return
    carried = "reasoning_summary" in fit.target.settings and fit.rules.reasoning != "none"
    # Claude's wish for a summary is a member of its thinking settings, and cannot stand alone.
    if carried and (settings.get("reasoning") in ("enabled", "adaptive") or not fit.rules.manual_thinking):
        # A format either chooses a summary's length, or has a switch.
        exact = ("auto", "none") if "Request.summary_length" in fit.target.lacks else ("auto", "concise", "detailed")
        if fit.mode == "restore" or summary in exact:
            settings["reasoning_summary"] = summary
            return
        if summary != "none":
            settings["reasoning_summary"] = "auto"
    fit.note_setting("reasoning_summary", "reasoning-setting", "Summaries of reasoning cannot be asked for like this.")


def _effort_of(budget: int) -> str:
    return next((effort for effort in ("low", "medium") if budget <= BUDGET_OF_EFFORT[effort]), "high")


def _nearest(effort: str, levels: list[str]) -> str:
    """Of two that are equally near, the higher."""
    if effort in levels:
        return effort
    wanted = _RANKS.get(effort, _RANKS["medium"])
    nearest, least_distance = effort, 2 * len(EFFORTS)
    for level in levels:
        rank = _RANKS.get(level, 0)
        distance = 2 * abs(rank - wanted) - (rank > wanted)
        if distance < least_distance:
            nearest, least_distance = level, distance
    return nearest
