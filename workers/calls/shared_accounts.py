"""Keeps one caller's turns out of another's reach at a provider, which knows only the account that they share.

OpenAI keeps each response, and gives its items to whoever names their ids. A gateway with a store keeps them itself,
for their own caller alone. So where it has several callers, the provider is told to keep none.
"""

from typing import Final

import msgspec

from milena.topics.config import Config
from milena.topics.contract import CallFacts

_decode_members: Final = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_RESTS_ON_PROVIDERS_STATE: Final = ("previous_response_id", "conversation", "prompt")
_NULL: Final = msgspec.Raw(b"null")


def shares_account(config: Config, call: CallFacts) -> bool:
    return call.caller is not None and config.store is not None and len(config.gateway.keys) > 1


def without_providers_copy(responses_request: bytes) -> bytes:
    """A request that rests on what the provider holds stays as it is, since only the provider can go on from it."""
    members = _decode_members(responses_request)
    if any(members.get(name, _NULL) != _NULL for name in _RESTS_ON_PROVIDERS_STATE):
        return responses_request
    return msgspec.json.encode(members | {"store": msgspec.Raw(b"false")})
