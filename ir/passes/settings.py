"""Settings that the target lacks, refuses or limits.

A provider answers 400 to a setting that its model does not take, even at its default. So each such setting is dropped,
in silence if its value changed nothing (`_DEFAULTS`), and otherwise as a loss whose code says how much it mattered
(`_CODES`). A value beyond the target's range moves into it. Stop sequences are the exception: the answer can be cut at
them afterwards (constraints.py).
"""

from typing import Any, Final, cast

from milena.ir.jsonio import digest
from milena.ir.losses.limits import blocks_content
from milena.ir.losses.remainders import drop_limits
from milena.ir.model import Json
from milena.ir.passes.fitting import Fitting
from milena.ir.wire.reading import has_any, spell

_DEFAULTS: Final[dict[str, tuple[Any, ...]]] = {
    "choices": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "parallel_calls": (True,),
    "store": (False,),
    "speed": ("standard",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "service_tier": ("auto", "default", "standard", "standard_only", "unspecified"),
    "stream_usage": (True, False),  # The context carries this wish.
}
_CODES: Final = {
    "logprobs": "logprobs-unavailable",
    "top_logprobs": "logprobs-unavailable",
    "moderation": "guardrail",
    "choices": "extra-choices",
    "user": "metadata",
    "metadata": "metadata",
    **dict.fromkeys(("cache_key", "cache_retention", "cache_mode", "cache_ttl"), "cache-control"),
}
_LIMITED: Final = frozenset({"temperature", "user", "service_tier", "parallel_calls", "metadata", "choices"})
_MAX_USER_LENGTH: Final = 64
# The context travels in a header, and each chunk of the answer is searched for each sequence.
_MAX_EMULATED_STOPS: Final = 64
_MAX_EMULATED_STOP_LENGTH: Final = 256


def fit_max_tokens(fit: Fitting) -> None:
    """Claude requires a limit, Responses refuses one under 16, and every model refuses one above its own."""
    settings, rules = fit.request.settings, fit.rules
    given = settings.get("max_tokens")
    if given is None:
        if rules.default_max_tokens and not fit.training:
            settings["max_tokens"] = min(rules.default_max_tokens, rules.max_max_tokens or rules.default_max_tokens)
            fit.report.add("max-tokens", "request.max_tokens", "The target needs an output limit.", "synthesized")
    elif (fitted := max(min(given, rules.max_max_tokens or given), rules.min_max_tokens)) != given:
        settings["max_tokens"] = fitted
        fit.note_setting("max_tokens", "max-tokens", "The output limit moved into the target's range.")


def fit_settings(fit: Fitting) -> None:
    settings = cast(Json, fit.request.settings)
    if "stop" in settings:
        _fit_stop(fit, settings, _takes(fit, "stop"))
    if fit.mode == "fit" and ("speed" in settings or "service_tier" in settings):
        _fit_tier(fit, settings, _takes(fit, "speed"))
    for name in [name for name in settings if not _has_place(fit, name) or _is_refused(fit, name)]:
        _drop(fit, settings, name)
    if has_any(settings, _LIMITED):
        _fit_sampling(fit, settings)
        _fit_extras(fit, settings)


def _takes(fit: Fitting, name: str) -> bool:
    return name in fit.target.settings and not _is_refused(fit, name)


def _has_place(fit: Fitting, name: str) -> bool:
    """A request in the target's own format has shown a place for each setting. A profile may name one for reasoning."""
    is_servers_own = name == "reasoning" and bool(fit.rules.reasoning_off)
    return name in fit.target.settings or fit.mode == "restore" or is_servers_own


def drop_own_limits(fit: Fitting) -> None:
    drop_limits(fit.rules.lacks_limits, fit.request, fit.report)
    if _is_lacking_limit(fit, "store", fit.request.settings.get("store")):
        _drop(fit, cast(Json, fit.request.settings), "store")


def _is_lacking_limit(fit: Fitting, name: str, value: Any) -> bool:
    return name == "store" and value is False and name in fit.rules.lacks_limits


def _is_refused(fit: Fitting, name: str) -> bool:
    if name == "store" and fit.rules.stores_by_default:
        return False  # Leaving it out would be asking to store.
    if name == "top_logprobs" and _is_refused(fit, "logprobs"):
        return True
    return name in fit.rules.refuses or (fit.reasoning_on and name in fit.rules.refuses_when_reasoning)


def _drop(fit: Fitting, settings: Json, name: str, detail: str = "") -> None:
    value = settings.pop(name)
    if _is_lacking_limit(fit, name, value):
        fit.note_setting(name, "data-policy", "This server may keep the call, and cannot be told not to.")
    elif value not in _DEFAULTS.get(name, ()):
        fit.note_setting(name, _code_of(fit, name, value), detail)


def _code_of(fit: Fitting, name: str, value: Any) -> str:
    if name == "safety" and any(blocks_content(threshold) for threshold in value.values()):
        return "guardrail"
    if name == "cache_retention" and value in ("in_memory", "in-memory") and not fit.rules.memory_cache:
        return "data-policy"  # It is the longest that a prompt is kept.
    return _CODES.get(name, "setting")


def _fit_sampling(fit: Fitting, settings: Json) -> None:
    rules = fit.rules
    if "temperature" in settings:
        if not 0 <= settings["temperature"] <= rules.max_temperature:
            # Always a float, as it is when compiled, so that both builds write the same bytes.
            settings["temperature"] = 0.0 if settings["temperature"] < 0 else float(rules.max_temperature)
            fit.note_setting("temperature", "setting", "The temperature moved into the target's range.", "approximated")
        if "top_p" in settings and not rules.temperature_with_top_p:
            _drop(fit, settings, "top_p", "This model takes a temperature or top_p, not both.")


def _fit_stop(fit: Fitting, settings: Json, takes_stop: bool) -> None:
    """The sequences that the model does not take go into the context, and the answer is cut at them."""
    rules = fit.rules
    room = rules.max_stop_sequences if takes_stop else 0
    sent: list[str] = []
    left: list[str] = []
    for sequence in settings.pop("stop"):
        is_taken = bool(sequence.strip()) or rules.blank_text
        if is_taken and len(sent) != room:
            sent.append(sequence)
        elif sequence:
            left.append(sequence)
    if sent:
        settings["stop"] = sent
    if len(left) > _MAX_EMULATED_STOPS or any(len(sequence) > _MAX_EMULATED_STOP_LENGTH for sequence in left):
        fit.note_setting("stop", "output-constraint", "The stop sequences are too many or too long to emulate.")
    elif left:
        fit.context.stop = left
        fit.note_setting("stop", "emulated", "The model does not take these stop sequences, so the answer is cut.")


def _fit_tier(fit: Fitting, settings: Json, takes_speed: bool) -> None:
    """Anthropic's `speed` is the tier `fast` elsewhere, and `priority` is the nearest to that."""
    request, tiers = fit.request, fit.rules.service_tiers
    if settings.get("speed") == "fast" and not takes_speed and "priority" in tiers:
        if "service_tier" in settings:
            _drop(fit, settings, "service_tier")
        settings["service_tier"] = settings.pop("speed")
        spell(request, "service_tier", (request.spelling or {}).get("speed", ""))
    if settings.get("service_tier") != "fast" or "fast" in tiers:
        return
    if takes_speed:
        settings["speed"] = settings.pop("service_tier")
    elif "priority" in tiers:
        settings["service_tier"] = "priority"
        fit.note_setting("service_tier", "setting", "The target's fastest tier is `priority`.", "approximated")


def _fit_extras(fit: Fitting, settings: Json) -> None:
    if settings.get("choices") == 1:
        del settings["choices"]  # OpenAI's newer models refuse even that.
    if fit.mode == "restore":
        return
    if "choices" in settings and fit.request.stream:
        _drop(fit, settings, "choices", "A translated stream holds one answer.")
    user = settings.get("user", "")
    # OpenAI refuses a long id, such as Claude Code's, and Anthropic an email address.
    if len(user) > _MAX_USER_LENGTH or "@" in user:
        settings["user"] = digest(user, _MAX_USER_LENGTH)
        fit.note_setting("user", "metadata", "The user's id is too long or not opaque, so it is hashed.", "renamed")
    if "service_tier" in settings and settings["service_tier"] not in fit.rules.service_tiers:
        _drop(fit, settings, "service_tier")
    if "parallel_calls" in settings and not fit.request.tools:
        _drop(fit, settings, "parallel_calls", "No tool is left to call.")
    if "metadata" in settings and "Request.unstored_metadata" in fit.target.lacks and not settings.get("store"):
        _drop(fit, settings, "metadata", "The target takes metadata only on calls that it stores.")
