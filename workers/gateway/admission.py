"""Whether a caller may make a call, and who would get it. A worker judges again, but this refuses before Kafka."""

from milena.ir import ErrorClass
from milena.topics import Config
from milena.topics.config.providers import served_names, split_target
from milena.topics.contract import Envelope
from milena.workers.calls.choosing import choices_by_target, has_operation
from milena.workers.calls.permissions import why_forbidden
from milena.workers.gateway.exceptions import GatewayError, UnknownModel


def admitted_choices(
    config: Config, route_targets: tuple[str, ...], request: Envelope, body: bytes, model: str | None, caller: str
) -> tuple[str, ...]:
    """The first choice and the fallbacks. Raises GatewayError."""
    by_target = choices_by_target(config, route_targets, request, lambda: model, body)
    choices, operation = next(iter(by_target.values()), ()), request.operation
    if cause := why_forbidden(config, caller, route_targets, model, choices):
        raise GatewayError(f"The request is refused: {cause}.", ErrorClass.PERMISSION)
    if not choices:
        served = served_names(config.models)
        raise UnknownModel(f"This gateway has no provider for that model. {served}")
    if not has_operation(config, choices[0], operation):
        what = "count tokens" if operation == "count_tokens" else "make embeddings"
        raise GatewayError(f"The provider {split_target(choices[0])[0]} cannot {what}.", ErrorClass.NOT_FOUND)
    return choices


def providers_of(config: Config, choices: tuple[str, ...]) -> list[str | None]:
    """None stands for a target that is only a format."""
    names = [split_target(target)[0] for target in choices]
    return [name if name in config.providers else None for name in names]


def format_of(config: Config, choice: str) -> str:
    name = split_target(choice)[0]
    return config.providers[name].format if name in config.providers else name
