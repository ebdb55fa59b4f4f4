"""Settings that the target lacks, refuses or limits."""

from typing import Any, Final, cast

from milena.ir.jsonio import digest
from milena.ir.model import Json
from milena.ir.passes.fitting import Fitting

_DEFAULTS: Final[dict[str, tuple[Any, ...]]] = {
    "choices": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "parallel_calls": (True,),
    "store": (False,),
    "service_tier": ("auto", "default", "standard"),
    "stream_usage": (True, False),  # The context carries this wish.
}
_CODES: Final = {
    "stop": "output-constraint",
    "choices": "extra-choices",
    "user": "metadata",
    "metadata": "metadata",
    **dict.fromkeys(("cache_key", "cache_retention", "cache_mode", "cache_ttl"), "cache-control"),
}
_LIMITED: Final = frozenset({"temperature", "stop", "user", "service_tier", "parallel_calls", "metadata"})
_MAX_USER_LENGTH: Final = 64


def fit_max_tokens(fit: Fitting) -> None:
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
    settings, rules, placed = cast(Json, fit.request.settings), fit.rules, fit.target.settings
    refused = rules.refuses + rules.refuses_when_reasoning if fit.reasoning_on else rules.refuses
    for name in [name for name in settings if name in refused or not (name in placed or fit.native)]:
        _drop(fit, settings, name)
    if not _LIMITED.isdisjoint(settings):
        _fit_sampling(fit, settings)
        _fit_extras(fit, settings)


def _drop(fit: Fitting, settings: Json, name: str, detail: str = "") -> None:
    if settings.pop(name) not in _DEFAULTS.get(name, ()):
        fit.note_setting(name, _CODES.get(name, "setting"), detail)


def _fit_sampling(fit: Fitting, settings: Json) -> None:
    rules = fit.rules
    if "temperature" in settings:
        if not 0 <= settings["temperature"] <= rules.max_temperature:
            # Always a float, as it is when compiled, so that both builds write the same bytes.
            settings["temperature"] = 0.0 if settings["temperature"] < 0 else float(rules.max_temperature)
            fit.note_setting("temperature", "setting", "The temperature moved into the target's range.", "approximated")
        if "top_p" in settings and not rules.temperature_with_top_p:
            _drop(fit, settings, "top_p", "This model takes a temperature or top_p, not both.")
    if "stop" in settings and not rules.blank_text and not all(map(str.strip, settings["stop"])):
        fit.note_setting("stop", "output-constraint", "The target takes no stop sequence of white space alone.")
        if kept := [sequence for sequence in settings.pop("stop") if sequence.strip()]:
            settings["stop"] = kept
    if rules.max_stop_sequences is not None and len(settings.get("stop", ())) > rules.max_stop_sequences:
        del settings["stop"][rules.max_stop_sequences :]
        fit.note_setting("stop", "output-constraint", "The target takes fewer stop sequences.", "approximated")


def _fit_extras(fit: Fitting, settings: Json) -> None:
    if fit.native:
        return
    user = settings.get("user", "")
    if len(user) > _MAX_USER_LENGTH or "@" in user:
        settings["user"] = digest(user, _MAX_USER_LENGTH)
        fit.note_setting("user", "metadata", "The user's id is too long or not opaque, so it is hashed.", "renamed")
    if "service_tier" in settings and settings["service_tier"] not in fit.rules.service_tiers:
        _drop(fit, settings, "service_tier")
    if "parallel_calls" in settings and not fit.request.tools:
        _drop(fit, settings, "parallel_calls", "No tool is left to call.")
    if "metadata" in settings and "Request.unstored_metadata" in fit.target.lacks and not settings.get("store"):
        _drop(fit, settings, "metadata", "The target takes metadata only on calls that it stores.")
