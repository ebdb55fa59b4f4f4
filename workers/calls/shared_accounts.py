"""Keeps one caller's turns out of another's reach at a provider, which knows only the account that they share.

OpenAI keeps each response, and gives its items to whoever names their ids. A gateway with a store keeps them itself,
for their own caller alone. So where it has several callers, the provider is told to keep none.
"""

from typing import Final

from milena.ir import parse_json
from milena.ir.jsonio import dump
from milena.topics.config import Config

_RESTS_ON_PROVIDERS_STATE: Final = ("previous_response_id", "conversation")


def shares_account(config: Config) -> bool:
    return config.store is not None and len(config.gateway.keys) > 1


def without_providers_copy(responses_request: bytes) -> bytes:
    """A request that rests on what the provider holds stays as it is, since only the provider can go on from it."""
    body = parse_json(responses_request, exact=True)
    if body.get("store") is False or any(map(body.get, _RESTS_ON_PROVIDERS_STATE)):
        return responses_request
    return dump(body | {"store": False})
