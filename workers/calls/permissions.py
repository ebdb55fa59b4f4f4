"""Whether a caller's `models` allow a call. The worker decides, and the gateway asks beforehand.

An entry of that list is a name or a target, and either may be a glob. A *name* allows a request for that model to go
where the configuration sends it: to its choices in `[models]`, or to its route's `to`. A *target* allows that place,
however the request comes to it. So no header can take an allowed name to another provider.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from milena.topics.config import Config
from milena.topics.config.providers import choices_for, split_target
from milena.workers.calls.pricing import has_price


def why_forbidden(
    config: Config, caller: str, route_targets: tuple[str, ...], model: str | None, choices: Sequence[str]
) -> str | None:
    """None if `caller` may ask each of `choices` for `model`. With none, the name alone is judged."""
    rules = config.callers.get(caller)
    if rules is None or rules.models is None or "*" in rules.models:
        return None
    is_name_allowed = any(fnmatchcase(model or "", entry) for entry in rules.models if _is_name(config, entry))
    configured = (*choices_for(config.models, model), *route_targets) if is_name_allowed else ()
    allowed = [each in configured or any(_covers(entry, each, model) for entry in rules.models) for each in choices]
    if all(allowed) if choices else is_name_allowed:
        return None
    return f"the caller {caller} may not use that model or target. It may use {', '.join(rules.models) or 'none'}"


def closed_to_budgets(config: Config) -> list[str]:
    """A warning for each model in `[models]` that has no price, and that a caller with a budget would otherwise get."""
    closed: dict[str, set[str]] = {}
    for caller in [name for name, rules in config.callers.items() if rules.budgets]:
        for name in config.models:
            for choice in choices_for(config.models, name):
                place, model = split_target(choice)
                provider = config.providers.get(place)
                if provider is None or not model or set(model) & set("*?["):  # Only a request would tell the model.
                    continue
                if not has_price(provider, model) and not why_forbidden(config, caller, (), name, [choice]):
                    closed.setdefault(choice, set()).add(caller)
    return [
        f"{choice} has no price, so callers with a budget ({', '.join(sorted(callers))}) cannot use it. "
        f"Add one to providers.{split_target(choice)[0]}.prices."
        for choice, callers in closed.items()
    ]


def _is_name(config: Config, entry: str) -> bool:
    """A model's own name may hold a slash, so only a provider's name before it makes a target."""
    return entry in config.models or split_target(entry)[0] not in config.providers


def _covers(entry: str, choice: str, model: str | None) -> bool:
    """A provider or a format covers all its models. A choice that names no model is asked for the request's own."""
    place, own_model = split_target(choice)
    allowed_place, allowed_models = split_target(entry)
    return place == allowed_place and fnmatchcase(own_model or model or "", allowed_models or "*")
