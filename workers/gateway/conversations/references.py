"""Finds the items that a request names by id alone, in a number of reads that does not grow with the conversation.

An item's id names its response. The newest of those responses has its own history, and so as a rule a copy of every
other item that is asked for. But a copy must not bring back the item of a deleted response. So a deletion leaves a mark
for its conversation, and only where there is a mark is each response looked for itself.
"""

import time
from contextlib import suppress

from milena.ir import ErrorClass
from milena.ir.jsonio import dump
from milena.ir.model import Json
from milena.topics import Config
from milena.topics.store import CallerStore, NotStored, StoreFull
from milena.workers.calls.shared_accounts import is_reference
from milena.workers.gateway.conversations.ids import conversation_of, read_item_id, seconds_of
from milena.workers.gateway.conversations.turns import RESPONSES, load_turn, not_found
from milena.workers.gateway.exceptions import GatewayError

_DELETIONS = "deletions"
_DAY_SECONDS = 86400
_CONTENT_OF = {"image_generation_call": "result", "reasoning": "encrypted_content"}


def responses_referred_to(items: list[Json]) -> dict[str, str]:
    """By the ids of Milena's own that are references."""
    ids = [item.get("id") for item in items if is_reference(item)]
    return {str(each): found.response_id for each in ids if (found := read_item_id(each))}


def without_repeated_references(earlier: list[Json], items: list[Json]) -> list[Json]:
    """Vercel's AI SDK refers to a message once for each of its parts, and to items that `earlier` already has."""
    seen, kept = {str(item.get("id")) for item in earlier}, []
    for item in items:
        name = str(item.get("id"))
        if not (is_reference(item) and name in seen and read_item_id(name)):
            kept.append(item)
        seen.add(name)
    return kept


async def resolve_references(store: CallerStore, items: list[Json], config: Config) -> list[Json]:
    """A reference to an id that is not Milena's stays. Raises GatewayError."""
    responses = responses_referred_to(items)
    found: dict[str, Json] = {}
    existence, size = _Existence(store, config), 0
    for wanted in sorted(responses, key=responses.__getitem__, reverse=True):
        try:
            if wanted in found:
                await existence.check(responses[wanted])
                continue
            turn = await load_turn(store, RESPONSES, responses[wanted])
        except NotStored:
            raise unknown_item(wanted) from None
        existence.known.add(turn.id)
        for item in turn.history:
            if (name := str(item.get("id"))) in responses and name not in found:
                found[name] = item
                size += len(dump(item))
        if wanted not in found:
            raise unknown_item(wanted)
        if size > (limit := config.limits.record_bytes):
            message = f"With the items that it refers to, the request is over this gateway's limit of {limit} bytes."
            raise GatewayError(message, ErrorClass.TOO_LARGE)
    return [found.get(str(item.get("id")), item) if is_reference(item) else item for item in items]


async def with_contents(store: CallerStore, items: list[Json], config: Config) -> list[Json]:
    """LangChain sends a picture or reasoning back as its id alone, for a provider that may have kept no copy."""
    bare = [index for index, item in enumerate(items) if _lacks_content(item) and read_item_id(item.get("id"))]
    try:
        whole = await resolve_references(store, [{"id": items[index]["id"]} for index in bare], config)
    except GatewayError:
        return items  # Its response has been deleted, and the item may say enough by itself.
    by_index = dict(zip(bare, whole, strict=True))
    return [by_index.get(index, item) for index, item in enumerate(items)]


def _lacks_content(item: Json) -> bool:
    member = _CONTENT_OF.get(str(item.get("type")))
    return member is not None and not item.get(member)


def unknown_item(item_id: object) -> GatewayError:
    return not_found("Item", item_id, param="input")


async def forget_response(store: CallerStore, response_id: str) -> None:
    """The mark comes first, so that no crash leaves it out. A full store has room for it only afterwards."""
    try:
        await store.mark(_DELETIONS, conversation_of(response_id))
    except StoreFull:
        await store.delete(RESPONSES, response_id)
        with suppress(StoreFull):
            await store.mark(_DELETIONS, conversation_of(response_id))
    else:
        await store.delete(RESPONSES, response_id)


class _Existence:
    def __init__(self, store: CallerStore, config: Config) -> None:
        assert config.store is not None
        self.known: set[str] = set()
        self._store, self._expired_before = store, time.time() - config.store.days * _DAY_SECONDS
        self._has_deletions: dict[str, bool] = {}

    async def check(self, response_id: str) -> None:
        """Raises NotStored. A mark expires too, but never before the response that it is about would have."""
        if response_id in self.known:
            return
        if seconds_of(response_id) < self._expired_before or await self._is_marked(conversation_of(response_id)):
            await self._store.get(RESPONSES, response_id)
        self.known.add(response_id)

    async def _is_marked(self, conversation: str) -> bool:
        if conversation not in self._has_deletions:
            self._has_deletions[conversation] = False
            with suppress(NotStored):
                await self._store.get(_DELETIONS, conversation)
                self._has_deletions[conversation] = True
        return self._has_deletions[conversation]
