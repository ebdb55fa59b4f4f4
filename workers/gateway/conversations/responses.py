"""A Responses request on its way in. What it points at is put in its place, so a worker sees a whole conversation.

A provider of the caller's own format may hold state too. A request that rests on that, through `conversation`,
`prompt` or an id that is not Milena's, keeps those pointers, and its answer is the provider's to store. But where
callers share an account, only `prompt` is allowed: such a turn is stored here, and its successors name it again.
"""

import time
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from milena.ir import TranslationError
from milena.ir.jsonio import dump
from milena.ir.model import Json
from milena.ir.translator import rules_of
from milena.topics import Config
from milena.topics.store import CallerStore, NotStored
from milena.workers.calls.choosing import choices_by_target
from milena.workers.calls.shared_accounts import is_reference, shares_account
from milena.workers.gateway.admission import format_of
from milena.workers.gateway.conversations.compaction import COMPACT_PATH, Compaction, ask_for_summary, expand_summaries
from milena.workers.gateway.conversations.ids import is_turn_id, new_turn_id, read_item_id
from milena.workers.gateway.conversations.items import continued, for_provider, input_items, with_ids
from milena.workers.gateway.conversations.recorder import read_object
from milena.workers.gateway.conversations.references import (
    resolve_references,
    responses_referred_to,
    unknown_item,
    with_contents,
    without_repeated_references,
)
from milena.workers.gateway.conversations.response_recorder import Amendment, ResponseRecorder
from milena.workers.gateway.conversations.turns import RESPONSES, Turn, load_previous, load_turn, not_found
from milena.workers.gateway.interceptors import IncomingCall

_FORMAT = "openai-responses"
_PREVIOUS = "previous_response_id"
_COMPARISON = "comparison_response_id"
_ENCRYPTED_REASONING = "reasoning.encrypted_content"


class _ItemHead(msgspec.Struct):
    type: object = None
    id: object = None


class _Head(msgspec.Struct):
    store: object = None
    previous_response_id: object = None
    prompt_cache_options: object = None
    input: str | list[_ItemHead] | None = None


_HEAD = msgspec.json.Decoder(_Head)


@dataclass
class StoredResponses:
    _config: Config

    async def __call__(self, call: IncomingCall) -> None:
        if call.reply.format != _FORMAT or call.envelope.operation == "embeddings":
            return
        compacts = call.reply.request.path.endswith(COMPACT_PATH)
        if not compacts and _can_go_as_it_is(call):
            return
        body = read_object(call.body)
        original, given = dict(body), input_items(body)
        if not body or given is None:
            return
        history = await self._resolve(call, call.store, body, given) if call.store else given
        sent = [item if is_reference(item) else for_provider(item) for item in expand_summaries(history)]
        if compacts or sent != given:
            body["input"] = sent
        if compacts:
            ask_for_summary(body)
            if self._choices_in_own_format(call):
                body["store"] = False
            call.filters.append(Compaction(history))
        elif call.envelope.operation == "chat":
            self._prepare_answer(call, original, body, history, given)
        if body != original:
            call.body = dump(body)
        if any(isinstance(each, ResponseRecorder) for each in call.filters):
            assert call.store is not None
            await call.store.check_room(len(call.body))

    async def _resolve(self, call: IncomingCall, store: CallerStore, body: Json, given: list[Json]) -> list[Json]:
        """The whole history. This takes a previous id out of the body, unless it is for the provider to follow."""
        previous, has_own_state = body.get(_PREVIOUS), bool(self._choices_in_own_format(call))
        earlier: list[Json] = []
        is_providers = has_own_state and not is_turn_id(previous) and not shares_account(self._config)
        if previous and not body.get("conversation") and not is_providers:
            try:
                turn = await load_previous(store, RESPONSES, str(body.pop(_PREVIOUS)))
            except NotStored:
                raise not_found(
                    "Previous response", previous, param=_PREVIOUS, code="previous_response_not_found"
                ) from None
            earlier = turn.history
            if turn.answer.get("prompt") and not body.get("prompt"):  # Its messages are in no history.
                body["prompt"] = turn.answer["prompt"]
        items = await resolve_references(store, without_repeated_references(earlier, given), self._config)
        if not has_own_state and (unknown := next(filter(is_reference, items), None)):
            raise unknown_item(unknown.get("id"))
        if has_own_state:
            items = await with_contents(store, items, self._config)
            await _name_comparison_as_its_provider_does(store, body)
        return continued(earlier, items)

    def _prepare_answer(
        self, call: IncomingCall, original: Json, body: Json, history: list[Json], given: list[Json]
    ) -> None:
        previous = original.get(_PREVIOUS) or None
        is_providers_to_store = body.get("prompt") and not shares_account(self._config)
        if body.get(_PREVIOUS) or body.get("conversation") or is_providers_to_store:
            return
        if call.store is None:
            if body.get("store") is True:  # An answer from another format would repeat that.
                call.filters.append(Amendment({"store": False}, self._is_of_another_format))
        elif body.get("store") is False:
            if previous:
                call.filters.append(Amendment({_PREVIOUS: previous}))
        else:
            if body.get("store") is True:  # It is seen to here, and to its own format it goes without saying.
                del body["store"]
            self._ask_for_reasoning(call, body)
            response_id = new_turn_id("resp_", previous or max(responses_referred_to(given).values(), default=None))
            own_members = {"id": response_id, "created_at": int(time.time()), "store": True, _PREVIOUS: previous}
            if body.get("prompt"):
                own_members["prompt"] = body["prompt"]
            call.filters.append(ResponseRecorder(call.store, Turn(own_members, with_ids(history, response_id))))

    def _ask_for_reasoning(self, call: IncomingCall, body: Json) -> None:
        """Otherwise only the account that answered could go on from it. A model that does not reason refuses this."""
        choices, include = self._choices_in_own_format(call), body.get("include") or []
        if not choices or not isinstance(include, list) or _ENCRYPTED_REASONING in include:
            return
        try:
            translators = [self._config.request_translator(call.client.route, _FORMAT, each) for each in choices]
            if all(rules_of(translator, call.model).reasoning != "none" for translator in translators):
                body["include"] = [*include, _ENCRYPTED_REASONING]
        except TranslationError:
            pass  # The worker will say the same.

    def _choices_in_own_format(self, call: IncomingCall) -> list[str]:
        """Of all that it might draw, since a weighted choice goes by the history that is still to be put in."""
        by_target = choices_by_target(self._config, call.client.input.to, call.envelope, lambda: call.model)
        return [each for choices in by_target.values() for each in choices if format_of(self._config, each) == _FORMAT]

    def _is_of_another_format(self, provider: str | None) -> bool:
        return provider is not None and format_of(self._config, provider) != _FORMAT


async def _name_comparison_as_its_provider_does(store: CallerStore, body: Json) -> None:
    options = body.get("prompt_cache_options")
    if isinstance(options, dict) and _COMPARISON in options:
        with suppress(NotStored):  # Then it may be the provider's own.
            turn = await load_turn(store, RESPONSES, options[_COMPARISON])
            body["prompt_cache_options"] = options | {_COMPARISON: turn.provider_id}


def _can_go_as_it_is(call: IncomingCall) -> bool:
    """Agents send long histories with `store: false`, and those are not worth parsing."""
    try:
        head = _HEAD.decode(call.body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False
    if head.store is True or (call.store and (head.store is not False or head.previous_response_id)):
        return False
    if isinstance(head.prompt_cache_options, dict) and _COMPARISON in head.prompt_cache_options:
        return False
    items = head.input if isinstance(head.input, list) else []
    return not any(item.type in ("compaction", "item_reference") or read_item_id(item.id) for item in items)
