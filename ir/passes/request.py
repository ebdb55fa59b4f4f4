"""The order of the passes over a request.

Each pass edits the IR in place, and reports what it drops, changes or makes up. The order matters. Content comes first,
because it collects the calls that the tools' pass renames. Turns are paired once the calls have their final names.
Reasoning depends on the tools and on the history, and in turn decides which settings the model takes and whether it can
continue a last turn. Cache markers come after all that moves parts about.
"""

from typing import Final

from milena.ir.exceptions import TranslationError
from milena.ir.losses.report import Report
from milena.ir.model import Message, OutputFormat, Text, ToolCall, ToolResult
from milena.ir.passes.cache import fit_cache
from milena.ir.passes.content import fit_content
from milena.ir.passes.fitting import Fitting
from milena.ir.passes.media import drop_own_media
from milena.ir.passes.names import legal_id, legal_name
from milena.ir.passes.output import fit_output_format
from milena.ir.passes.pairing import drop_own_ids, drops_ids
from milena.ir.passes.reasoning import fit_reasoning
from milena.ir.passes.references import fit_references
from milena.ir.passes.settings import drop_own_limits, fit_max_tokens, fit_settings
from milena.ir.passes.signatures import add_placeholders, fit_signatures
from milena.ir.passes.tools import fit_own_tools, fit_tools, fit_tools_to_model
from milena.ir.passes.turns import fit_ends, fit_last_turn, fit_turns, give_system_to_user, keep_one_system

# With one of these the request did ask something, and the loss policy decides.
_LOST_PROMPTS: Final = ("provider-state", "provider-content", "media")


def fit_request(fit: Fitting, auto_cache: bool) -> None:
    """Make a request of another format one that the target accepts."""
    request = fit.request
    fit.sweep(request)
    fit_content(fit)
    if _asks_nothing(fit):
        raise _empty_conversation()
    if request.tools or request.tool_choice or fit.calls or fit.tool_lists:
        fit_tools(fit)
    elif fit.context.reasoning != "all" and fit.source.unasked_reasoning == "none":
        fit.context.reasoning = "none"  # No call could need it back.
    if request.output_format:
        fit_output_format(fit, request.output_format)
    fit_turns(fit)
    if fit.calls:
        add_placeholders(fit)
    _fit_to_model(fit)
    fit_ends(fit)
    fit_cache(fit, auto_cache)
    fit_settings(fit)
    if request.model is None and _needs_model(fit):
        fit.report.add("model-missing", "request.model", kind="synthesized")


def _asks_nothing(fit: Fitting) -> bool:
    """Such a request would be given a made-up prompt, which would be answered and paid for."""
    is_empty = not (fit.request.messages or fit.request.system)
    return is_empty and not any(loss.code in _LOST_PROMPTS for loss in fit.report.losses)


def _needs_model(fit: Fitting) -> bool:
    """A training example names no model, and the clouds that host Claude take it in the URL."""
    return fit.target.needs_model and not (fit.training or fit.rules.anthropic_version)


def fit_own_request(fit: Fitting, new_model: bool) -> None:
    """Fit a request that is already in the target's format. Another provider may have answered its earlier turns."""
    request = fit.request
    request.messages = [message for message in request.messages if not message.parts or fit_signatures(fit, message)]
    if request.model:
        add_placeholders(fit)
    if request.output_format and request.output_format.checked:  # No format can say that, so it was added in the IR.
        fit.edited = True
        fit_output_format(fit, request.output_format)
    if new_model:
        _fit_own_conversation(fit)
        fit_own_tools(fit)
        if request.output_format:
            _fit_own_output(fit, request.output_format)
        if request.system and not fit.rules.system_role:
            give_system_to_user(fit)
        _fit_to_model(fit)
        if fit.rules.last_turn == "user" and _ends_in_prefill(request.messages):
            fit_last_turn(fit)
        fit_settings(fit)
        drop_own_limits(fit)
        _forget_members(fit, request.spelling or {})


def _fit_own_output(fit: Fitting, output: OutputFormat) -> None:
    fit_references(fit, output, output.schema)
    if output.kind not in fit.rules.output_formats:
        fit_output_format(fit, output)


def _forget_members(fit: Fitting, spelling: dict[str, str]) -> None:
    """The new model decides which members hold these two settings. OpenAI's that reason refuse `max_tokens`."""
    if fit.rules.max_tokens_member:
        spelling.pop("max_tokens", None)
    if fit.rules.effort_member and spelling.pop("effort", ""):
        fit.edited = True


def refuse_own_empty_request(fit: Fitting) -> None:
    """Its provider may know a stored prompt by the model's ARN, or by any member that Milena does not read."""
    request, unread = fit.request, Report()
    fit.source.request_remainders.sweep(request.rest or {}, request.path, unread)
    if not unread.losses and ":prompt/" not in (request.model or ""):
        raise _empty_conversation()


def _empty_conversation() -> TranslationError:
    return TranslationError(
        "invalid-shape", "the conversation is empty: no message or instruction says anything", "request"
    )


def _fit_own_conversation(fit: Fitting) -> None:
    if fit.rules.one_system:
        keep_one_system(fit)
    if fit.rules.refuses_media:
        drop_own_media(fit)
    _rename_own_calls(fit)
    if drops_ids(fit):
        drop_own_ids(fit)


def _ends_in_prefill(turns: list[Message]) -> bool:
    """A turn that holds a hosted tool's steps was paused, and its provider goes on with it."""
    return bool(turns) and turns[-1].role == "assistant" and all(type(part) is Text for part in turns[-1].parts)


def _fit_to_model(fit: Fitting) -> None:
    limit_given = "max_tokens" in fit.request.settings
    if fit.request.tools:
        fit_tools_to_model(fit)
    fit_max_tokens(fit)
    fit_reasoning(fit, limit_given)


def _rename_own_calls(fit: Fitting) -> None:
    for message in fit.request.messages:
        for part in message.parts:
            if type(part) is ToolCall:
                part.name = legal_name(fit, part, part.name)
                if part.id and (legal := legal_id(part.id, fit.rules)) != part.id:
                    fit.report.add_at(part, "id", "tool-id")
                    part.id = legal
            elif type(part) is ToolResult:
                part.call_id = part.call_id and legal_id(part.call_id, fit.rules)
                part.name = part.name and legal_name(fit, None, part.name)
