"""Keeps one caller's turns out of another's reach at a provider, which knows only the account that they share.

OpenAI keeps each response, and gives its items to whoever names their ids. A gateway with a store keeps them itself,
for their own caller alone. So where it has several callers, the provider is told to keep none, and a request that
names anything that it keeps is refused.
"""

from typing import Final

from milena.ir import parse_json
from milena.ir.jsonio import dump
from milena.ir.model import Json, Operation
from milena.ir.wire.reading import objects_at
from milena.topics.config import Config
from milena.workers.calls.record_errors import RecordError

_RESTS_ON_PROVIDERS_STATE: Final = ("previous_response_id", "conversation")


def shares_account(config: Config) -> bool:
    return config.store is not None and len(config.gateway.keys) > 1


def is_reference(item: Json) -> bool:
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


def for_shared_account(responses_request: bytes, operation: Operation) -> bytes:
    """Raises RecordError for a request that rests on what the provider holds."""
    body = parse_json(responses_request, exact=True)
    pointers = [name for name in _RESTS_ON_PROVIDERS_STATE if body.get(name)]
    pointers += ["item_reference" for item in objects_at(body, "input") if is_reference(item)]
    if pointers:
        raise RecordError(
            "not-allowed",
            f"`{pointers[0]}` cannot go to a provider's account that several callers share. Send the whole "
            "conversation. Outside a batch you can also name this gateway's own responses and items",
        )
    if operation != "chat" or body.get("store") is False:
        return responses_request
    return dump(body | {"store": False})
