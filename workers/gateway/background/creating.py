"""A request with `background: true`. The provider gets an ordinary call, also one of the caller's own format.

The exception is a stream that the gateway does not store, to such a provider. It needs no collecting, so it goes on,
unless several callers share the account that would keep it.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from milena.ir import ErrorClass
from milena.ir.jsonio import dump
from milena.ir.model import Json
from milena.topics import Config
from milena.topics.exceptions import Unreachable
from milena.topics.kafka.sender import Unsendable
from milena.topics.store import CallerStore, NoStore, StoreError
from milena.workers.calls.shared_accounts import shares_account
from milena.workers.gateway.admission import format_of
from milena.workers.gateway.background.collector import Collector
from milena.workers.gateway.background.events import FORMAT, new_response, send_events, with_no_answer
from milena.workers.gateway.background.stored import DELETED, PENDING, PendingCall
from milena.workers.gateway.conversations.recorder import read_object
from milena.workers.gateway.conversations.response_recorder import ResponseRecorder
from milena.workers.gateway.conversations.turns import RESPONSES, Turn, save_turn
from milena.workers.gateway.exceptions import GatewayError
from milena.workers.gateway.interceptors import IncomingCall

_HOUR = 3600
_WINDOWS = {"soonest": _HOUR, "2h": 2 * _HOUR, "8h": 8 * _HOUR}  # for the answer to begin
# An executor ends a call at its deadline. But a paid answer may wait for the workers, so the gateway waits far longer.
_GRACE = 24 * _HOUR


@dataclass
class BackgroundCalls:
    """An interceptor. It comes last, since it sends the call itself."""

    _config: Config
    _collector: Collector

    async def __call__(self, call: IncomingCall) -> None:
        if call.reply.format not in (FORMAT, "gemini-interactions") or call.envelope.operation != "chat":
            return
        body = read_object(call.body) if b'"background"' in call.body else {}
        if body.pop("background", None) is not True or self._is_left_to_provider(call):
            return
        store, turn = _take_turn(call, body)
        window = _completion_window(body.pop("background_options", None))
        own_members = turn.answer | {"background": True, "created_at": int(time.time())}
        response, call.body = new_response(body, call.model, own_members), dump(body)
        pending = await self._pending_call(call, store, own_members, _WINDOWS[window])
        if window != "soonest":
            call.envelope.call.priority = "batch"
        try:
            await save_turn(store, RESPONSES, replace(turn, answer=response))
            del body, turn  # They may be large, and a stream may take an hour.
            await pending.save(store)
            answer = self._collector.await_answer(store, pending, is_sent=False)
            await self._send(call, _WINDOWS[window])
        except BaseException:  # Its caller never learns the id, and may well try again.
            self._collector.spawn(self._withdraw(store, pending, call.reply.is_sent))
            raise
        if answer and answer.events:
            await send_events(call.reply, self._collector.follow(answer, response), -1, self._config.gateway.keep_alive)
        else:
            await call.reply.send_whole(dump(with_no_answer(response, "queued")))

    def _is_left_to_provider(self, call: IncomingCall) -> bool:
        is_stored = any(isinstance(each, ResponseRecorder) for each in call.filters)
        if is_stored or not call.streams or shares_account(self._config):
            return False
        return all(format_of(self._config, choice) == call.reply.format for choice in call.choices)

    async def _pending_call(
        self, call: IncomingCall, store: CallerStore, own_members: Json, seconds: float
    ) -> PendingCall:
        self._collector.check_room(store)
        partition, offset = await self._collector.place_for_answer(call.client)
        return PendingCall(
            own_members=own_members,
            call_id=call.reply.call_id,
            key=call.reply.key.decode(),
            topic=partition.topic,
            partition=partition.partition,
            offset=offset,
            streams=call.streams,
            give_up_at=time.time() + seconds + _GRACE,
            key_name=call.client.owner_of(call.envelope.others).key_name,
        )

    async def _send(self, call: IncomingCall, seconds: float) -> None:
        call.reply.is_sent = True
        try:
            async with asyncio.timeout(self._config.gateway.timeout):
                await call.client.send(call.take_body(), call.envelope, seconds, call.reply.key)
        except (Unreachable, Unsendable, StoreError):
            call.reply.is_sent = False
            raise
        except TimeoutError:
            raise GatewayError("The call was given up: Kafka does not answer.", ErrorClass.TIMEOUT, 504) from None

    async def _withdraw(self, store: CallerStore, pending: PendingCall, may_be_sent: bool) -> None:
        if may_be_sent:
            self._collector.spawn(self._collector.cancel_when_possible(pending))
            with suppress(StoreError):
                await store.mark(DELETED, pending.id)
        with suppress(StoreError):  # Then they expire.
            await store.delete(RESPONSES, pending.id)
            await store.delete(PENDING, pending.id)
        self._collector.give_up(pending)


def _take_turn(call: IncomingCall, body: Json) -> tuple[CallerStore, Turn]:
    """From the filter that would store an ordinary call's answer. Raises GatewayError."""
    if call.reply.format != FORMAT:
        raise _refusal("This gateway runs no interaction in the background. Leave `background` out, or use Responses.")
    if call.store is None:
        raise _refusal(str(NoStore("A background response")))
    if body.get("store") is False:
        raise _refusal("A background response must be stored, so `store` cannot be false.")
    for each in call.filters:
        if isinstance(each, ResponseRecorder):
            call.filters.remove(each)
            return call.store, each.turn
    raise _refusal(
        "A background response needs an `input` of text or items, and cannot go on from a `conversation` or a "
        "previous response that its provider holds."
    )


def _completion_window(options: object) -> str:
    window = options.get("completion_window") if isinstance(options, dict) else options
    if window is not None and str(window) not in _WINDOWS:
        raise _refusal("`background_options.completion_window` must be soonest, 2h or 8h.", "background_options")
    return str(window or "soonest")


def _refusal(message: str, parameter: str = "background") -> GatewayError:
    return GatewayError(message, ErrorClass.INVALID_REQUEST, param=parameter)
