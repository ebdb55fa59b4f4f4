"""Keeps one caller's turns out of another's reach at a provider, which knows only the account that they share.

OpenAI keeps each response, and gives its items to whoever names their ids. A gateway with a store keeps them itself,
for their own caller alone. So where it has several callers, the provider is told to keep none, and a request that
would make it keep one is refused.
"""

from typing import Final

from milena.ir import parse_json
from milena.ir.jsonio import dump
from milena.topics.config import Config
from milena.workers.calls.record_errors import RecordError

_RESTS_ON_PROVIDERS_STATE: Final = ("previous_response_id", "conversation")


def shares_account(config: Config) -> bool:
    return config.store is not None and len(config.gateway.keys) > 1


def without_providers_copy(responses_request: bytes) -> bytes:
    """Raises RecordError for a request that rests on what the provider holds."""
    body = parse_json(responses_request, exact=True)
    if pointer := next(filter(body.get, _RESTS_ON_PROVIDERS_STATE), None):
        raise RecordError(
            "not-allowed",
            f"`{pointer}` names what the provider keeps for an account that several callers share. Send the whole "
            "conversation, or outside a batch go on from a response of this gateway with `previous_response_id`",
        )
    return responses_request if body.get("store") is False else dump(body | {"store": False})
