"""One background call's records, as a response and as events. The same records give the same at any gateway."""

import asyncio

from milena.ir.model import Json
from milena.topics import CallFailed
from milena.topics.answers import AnswerReader
from milena.topics.kafka.reader import TopicRecord
from milena.topics.store import CallerStore
from milena.workers.gateway.background.events import EventLog, failed, has_ended
from milena.workers.gateway.background.stored import PendingCall
from milena.workers.gateway.conversations.recorder import read_object
from milena.workers.gateway.conversations.response_recorder import ResponseRecorder
from milena.workers.gateway.conversations.turns import Turn
from milena.workers.gateway.exceptions import GatewayError

# The event log makes its own opening, and its own ending once the response is stored.
_OWN_EVENTS = {f"response.{word}" for word in ("created", "queued", "completed", "incomplete", "failed", "done")}
_ERROR_CODES = {400: "invalid_prompt", 413: "invalid_prompt", 422: "invalid_prompt", 429: "rate_limit_exceeded"}
_NO_ENDING = "No whole answer came in time, or Kafka deleted it before a gateway could store it."


class PendingAnswer:
    def __init__(self, store: CallerStore, call: PendingCall) -> None:
        self.store, self.call = store, call
        self.events = EventLog() if call.streams else None
        self.trouble: GatewayError | None = None  # Why this gateway could not collect it.
        self.is_over = asyncio.Event()
        self.references: list[bytes] = []  # to its large bodies, which are needed until its ending is stored
        self._reader = AnswerReader()
        self._recorder = ResponseRecorder(store, Turn(dict(call.own_members), []))
        self._error = {"code": "server_error", "message": _NO_ENDING}

    async def take(self, record: TopicRecord) -> bool:
        """Returns whether the answer ends with this record."""
        envelope, answer = self._reader.read(record)
        if envelope.kind == "error":
            code = _ERROR_CODES.get(envelope.status or 0, "server_error")
            self._error = {"code": code, "message": CallFailed(envelope, answer).message}
        ((_, renamed),) = self._recorder.follow([(envelope, answer)])
        if envelope.kind == "chunk" and self.events and (event := read_object(renamed.data)):
            if event.get("type") == "error":
                self._error = {"code": "server_error", "message": CallFailed(envelope, answer).message}
            elif str(event.get("type")) not in _OWN_EVENTS:
                self.events.add(event)
        return envelope.kind != "chunk"

    def ending(self, unfinished: Json) -> Json:
        """The response that takes the place of the `unfinished` one. Without a whole answer it has failed."""
        response = self._recorder.turn.answer
        if "status" in response and has_ended(response):
            return response
        return failed(unfinished, **self._error)

    def end(self, ending: Json | GatewayError) -> None:
        self.trouble = ending if isinstance(ending, GatewayError) else None
        self.is_over.set()
        if self.events:
            self.events.end(ending)
