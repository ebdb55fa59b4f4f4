"""An Interactions call: its previous turn is put before its input, and its answer gets Milena's id and is stored.

Some of what Google holds is in no step: an agent's work, an environment, a decoding that is to be continued. A request
that names one of those goes on from Google's own id for the previous turn, if Google answered that.
"""

from dataclasses import dataclass

from milena.ir import ErrorClass, TranslationError, Translator
from milena.ir.jsonio import MAX_BODY_BYTES, dump
from milena.ir.model import Json
from milena.topics import Config
from milena.topics.store import CallerStore, NotStored
from milena.workers.calls.shared_accounts import shares_account
from milena.workers.gateway.admission import format_of
from milena.workers.gateway.conversations.ids import is_turn_id, new_turn_id
from milena.workers.gateway.conversations.recorder import Recorder, not_stored, read_object
from milena.workers.gateway.conversations.turns import INTERACTIONS, Turn, load_previous, not_found
from milena.workers.gateway.exceptions import GatewayError
from milena.workers.gateway.interceptors import IncomingCall

NAME = "gemini-interactions"
_CONTENT = ("text", "image", "audio", "video", "document")
_PREVIOUS = "previous_interaction_id"
_HELD_BY_GOOGLE = ("agent", "environment", "continuation_token")
OWN_FORMAT = Translator(NAME, NAME, max_kept_bytes=MAX_BODY_BYTES)


@dataclass
class StoredInteractions:
    _config: Config

    async def __call__(self, call: IncomingCall) -> None:
        if call.reply.format != NAME or call.store is None:
            return
        body = read_object(call.body)
        original, previous, steps = dict(body), body.get(_PREVIOUS) or None, _input_steps(body)
        has_own_state = any(format_of(self._config, choice) == NAME for choice in call.choices)
        is_shared = shares_account(self._config)
        if is_shared and (steps is None or "previousInteractionId" in body):  # Google might make sense of either.
            message = f"`input` must be text, content or steps, and an earlier turn is named by `{_PREVIOUS}`."
            raise GatewayError(message, ErrorClass.INVALID_REQUEST)
        may_be_left_to_google = has_own_state and not is_shared
        if steps is None or (may_be_left_to_google and previous and not is_turn_id(previous)):
            return
        history: list[Json] = []
        if previous:
            try:
                earlier = await load_previous(call.store, INTERACTIONS, str(body.pop(_PREVIOUS)))
            except NotStored:
                raise not_found("Interaction", previous) from None
            history = earlier.history
            is_googles = earlier.provider is not None and format_of(self._config, earlier.provider) == NAME
            if has_own_state and is_googles and any(body.get(name) for name in _HELD_BY_GOOGLE):
                body[_PREVIOUS] = earlier.provider_id
            else:
                body["input"] = history + steps
        stores = body.get("store") is not False and not (may_be_left_to_google and body.get("background"))
        if stores and body.get("store") is True:  # It is seen to here, and to Google it goes without saying.
            del body["store"]
        if body != original:
            call.body = dump(body)
        if stores:
            await call.store.check_room(len(call.body))
            own_members = {"id": new_turn_id("int_", previous)} | ({_PREVIOUS: previous} if previous else {})
            call.filters.append(InteractionRecorder(call.store, Turn(own_members, history + steps, len(history))))


def _input_steps(body: Json) -> list[Json] | None:
    """None for an input of another shape, of which the translation will say what is wrong."""
    given = body.get("input")
    if isinstance(given, str):
        given = {"type": "text", "text": given}
    items = [given] if isinstance(given, dict) else [] if given is None else given
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return None
    is_content = items and all(item.get("type") in _CONTENT for item in items)
    return [{"type": "user_input", "content": items}] if is_content else items


class InteractionRecorder(Recorder):
    """A stream's last event lists no steps, so the core gathers them as they pass."""

    kind = INTERACTIONS

    def __init__(self, store: CallerStore, turn: Turn) -> None:
        super().__init__(store, turn)
        self._gathered = OWN_FORMAT.stream(buffered=True)

    def _whole(self, body: bytes) -> bytes:
        self._adopt(read_object(body))
        self._end()
        return dump(self.turn.answer)

    def _chunk(self, chunk: bytes) -> bytes:
        if self.has_ended:
            return chunk
        try:
            whole = self._gathered.feed(chunk).data
        except TranslationError as error:
            raise not_stored(f"Its stream cannot be read ({error.code}).") from None
        if not whole and chunk.find(b'"interaction') < 0:
            return chunk
        event = read_object(chunk)
        if isinstance(event.get("interaction"), dict):
            self._adopt(event["interaction"])
        if "interaction_id" in event:
            event["interaction_id"] = self.turn.id
        if whole and self._gathered.error is None:
            gathered = read_object(whole[0])
            self.turn.answer = gathered | self.turn.answer | {"steps": gathered.get("steps", [])}
            self._end()
        elif whole and self._gathered.error and self._has_begun:
            self._end_as("failed", self._gathered.error.message)
        return dump(event) if event else chunk

    def _end_as(self, status: str, message: str | None) -> None:
        errors = {"errors": [{"message": message}]} if message else {}
        self.turn.answer = self.turn.answer | {"status": status, "steps": []} | errors
        self._end()
