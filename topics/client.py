"""A caller's side of the round trip: send a request in one's own format, and get the answer back in it.

This is the one way in which programs, the gateway and `milena run` call. `run` needs only the connection
(connection.py), since it keeps its calls in a journal.

A `Client` is a connection that hands each answer to its own call. Each call gets a random key and a queue. One task
reads the partition, and puts each record in the queue of its key. It takes its place at the end before the first
request can be sent, so no answer is missed. If the task stops, every queue is closed, and the calls that wait raise its
error.

A client writes an interactive call to its route's input for those, while that is open (interactive_input.py).

A call that is abandoned, by a timeout, a cancellation or a loop that stops early, is cancelled at the executors too.
The cancellation waits out an outage of Kafka, for as long as the client is open.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any, NamedTuple, Self

from milena import ir
from milena.topics.answers import Answer, AnswerReader, CallFailed
from milena.topics.bodies import PAID_ANSWER_SECONDS, BodyMissing, as_error
from milena.topics.config import Config
from milena.topics.config.model import DEFAULT_ROUTE
from milena.topics.connection import Connection, RequestBody, new_key
from milena.topics.contract import (
    CALL_ID,
    WANTS_KEEP_ALIVES,
    Envelope,
    Priority,
    branch_id,
    call_id,
)
from milena.topics.exceptions import SetupError, Unreachable
from milena.topics.inbox import Inbox
from milena.topics.interactive_input import InteractiveInput
from milena.topics.kafka.reader import TopicRecord
from milena.topics.kafka.sender import OutgoingRecord, Unsendable, confirmed
from milena.topics.references import TAKES_REFERENCES_AT_ONCE, is_reference
from milena.topics.store import StoreError

# Longer than a worker's default idle timeout, so that its error, which says more, normally comes first.
DEFAULT_TIMEOUT = 600.0


class Client(Connection):
    """Any number of concurrent calls over one route. Use it as an asynchronous context manager.

    `partition` is the one of the responses topic that it reads. By default it takes one at random.
    """

    def __init__(
        self, config: Config, format: str | Sequence[str], *, route: str = DEFAULT_ROUTE, partition: int | None = None
    ) -> None:
        super().__init__(config, format, route=route, partition=partition)
        self._calls: dict[bytes, _OpenCall] = {}
        self._dispatcher: asyncio.Task[None] | None = None
        topic = None if self.input.interactive else config.interactive_topics.get(route)
        self._interactive = InteractiveInput(config, topic) if topic else None

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        if self._interactive:
            try:
                await self._resources.enter_async_context(self._interactive.watched())
            except BaseException:
                await self._resources.aclose()
                raise
        self._dispatcher = asyncio.create_task(self._dispatch())
        return self

    async def __aexit__(self, *exception: Any) -> None:
        for key in self._calls:
            self._cancel(key)
        if self._dispatcher:
            self._dispatcher.cancel()
            await asyncio.gather(self._dispatcher, return_exceptions=True)
        await super().__aexit__(*exception)

    @property
    def is_running(self) -> bool:
        return self._dispatcher is not None and not self._dispatcher.done()

    @property
    def is_stalled(self) -> bool:
        """Whether Kafka has for some seconds not taken what this client has to write."""
        senders = (self.sender, self._interactive.sender if self._interactive else None)
        return any(sender.is_stalled for sender in senders if sender)

    @property
    def has_interactive_input(self) -> bool:
        """Whether an interactive call would now be written to the input that no backlog shares."""
        return bool(self._interactive and self._interactive.sender)

    async def call(
        self,
        body: RequestBody,
        *,
        to: str | None = None,
        model: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        operation: ir.Operation = "chat",
        priority: Priority | None = None,
        job: str | None = None,
    ) -> Answer:
        """The whole response. Raises CallFailed, or TimeoutError after `timeout` seconds of silence.

        `to` is a provider or a format, unless the route or `[models]` decides. `model` is for formats that keep it in
        the URL. A call is interactive, unless `priority` or the route's headers make it a batch call. `job`
        names a group of calls, which `milena calls` can list, sum and cancel.
        """
        request = self.envelope(to, model, headers, stream=False, operation=operation, priority=priority, job=job)
        if len(request.to or self.input.to) > 1:
            raise ValueError("`call` needs exactly one target; `call_each` takes several")
        (result,) = (await self._collect(body, request, timeout)).values()
        if isinstance(result, CallFailed):
            raise result
        return result

    async def call_each(
        self,
        body: RequestBody,
        *,
        to: str | Sequence[str],
        model: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        operation: ir.Operation = "chat",
        priority: Priority | None = None,
        job: str | None = None,
    ) -> dict[str, Answer | CallFailed]:
        """One request to several targets, and what became of it at each. A failure is returned, and not raised."""
        request = self.envelope(to, model, headers, stream=False, operation=operation, priority=priority, job=job)
        results = await self._collect(body, request, timeout)
        return {target: results.get(target) or results[None] for target in request.to}

    async def stream(
        self,
        body: RequestBody,
        *,
        to: str | Sequence[str] | None = None,
        model: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        priority: Priority | None = None,
        job: str | None = None,
    ) -> AsyncIterator[Answer]:
        """The chunks as they arrive. A stream that does not end whole raises CallFailed after its last chunk.

        That last chunk is the format's own error event, and is yielded like any other so that it can be passed on.
        With several targets the chunks interleave, each with its `target`, and CallFailed waits until all have ended.
        """
        last_chunks: dict[str | None, Answer] = {}
        failures = []
        request = self.envelope(to, model, headers, stream=True, priority=priority, job=job)
        async with aclosing(self.exchange(body, request, timeout)) as batches:
            async for records in batches:
                for envelope, answer in records:
                    if envelope.kind == "error":
                        failures.append(CallFailed(envelope, answer))
                    elif envelope.kind != "end":
                        last_chunks[answer.target] = answer
                        yield answer
                    elif envelope.outcome != "complete":
                        failures.append(CallFailed(envelope, last_chunks.get(answer.target, answer)))
        if failures:
            raise failures[0]

    async def exchange(
        self, body: RequestBody, request: Envelope, timeout: float, key: bytes | None = None
    ) -> AsyncGenerator[list[tuple[Envelope, Answer]], None]:
        """Every record of the answers to one request, as many at a time as have come."""
        if not self.is_running:
            raise self._why_stopped()
        key = key or new_key()
        if self._config.store and request.call.priority != "batch":
            request.others = [*request.others, TAKES_REFERENCES_AT_ONCE]
        record = self._timed_record(key, body, request, timeout)
        targets = request.to or self.input.to
        awaited: set[str | None] = set(targets) if len(targets) > 1 else {None}
        inbox = Inbox(2 * self._config.limits.record_bytes * len(awaited))
        self._calls[key] = _OpenCall(inbox, awaited)
        try:
            try:
                async with asyncio.timeout(timeout):
                    await self._deliver(record, request.call.is_batch)
            except (Unreachable, Unsendable, StoreError):
                awaited.clear()  # It was not written, so there is nothing to cancel.
                raise
            del body, record  # They may be large, and the answer may take minutes.
            reader = AnswerReader()
            while awaited:
                replies, records = await inbox.get(timeout), []
                if not replies:
                    raise self._why_stopped()
                for reply in replies:
                    if is_reference(reply.value):
                        reply = await self._with_body(reply, request, timeout)
                    envelope, answer = reader.read(reply)
                    if answer.target and answer.target not in awaited and None not in awaited:
                        continue  # Its stream has ended in an error of this client's own.
                    if answer.data or envelope.kind != "chunk":  # A keep-alive only starts `timeout` again.
                        records.append((envelope, answer))
                    if envelope.kind != "chunk":
                        # An error that names no target is the refusal of the request as a whole.
                        awaited -= {answer.target} if answer.target else set(awaited)
                    if not awaited:
                        break
                if records:
                    yield records
        finally:
            if self.is_running:
                self._cancel(key)
            del self._calls[key]

    async def send(self, body: RequestBody, request: Envelope, timeout: float, key: bytes) -> None:
        """Only writes the request, whose answer must begin within `timeout`. This client neither reads nor cancels it.

        After Unreachable, Unsendable or StoreError it is not written, and never will be.
        """
        await self._deliver(self._timed_record(key, body, request, timeout), request.call.is_batch)

    def _timed_record(self, key: bytes, body: RequestBody, request: Envelope, timeout: float) -> OutgoingRecord:
        request.call.deadline = request.call.deadline or int(1000 * (time.time() + min(timeout, 1e9)))
        request.others = [*request.others, WANTS_KEEP_ALIVES]
        return self.record(key, body, request)

    async def _with_body(self, reply: TopicRecord, request: Envelope, timeout: float) -> TopicRecord:
        owner, patience = self.owner_of(request.others), timeout if request.call.is_batch else PAID_ANSWER_SECONDS
        try:
            whole = await self.bodies.resolved(owner, reply, min(patience, timeout))
        except (BodyMissing, StoreError) as cause:
            if len(self._calls[reply.key or b""].awaited) == 1:
                self._cancel(reply.key or b"")  # Its stream may still be under way.
            return as_error(reply, cause)
        self._remove_soon(owner, reply.value or b"")
        return whole

    async def _deliver(self, record: OutgoingRecord, is_batch: bool) -> None:
        fitted = await self.fitted(record, math.inf if is_batch else 0)
        try:
            await self._write(fitted, is_batch)
        except BaseException:
            if fitted is not record:  # The request is not written, or its caller gives it up.
                self._remove_soon(self.owner_of(record.headers), fitted.value)
            raise

    async def _write(self, record: OutgoingRecord, is_batch: bool) -> None:
        if self._interactive and self._interactive.sender and not is_batch:
            with suppress(Unsendable):  # That topic may have been made with a lower size limit.
                return await self._interactive.sender.deliver(record._replace(topic=self._interactive.topic))
        return await self.sender.deliver(record)

    async def _collect(
        self, body: RequestBody, request: Envelope, timeout: float
    ) -> dict[str | None, Answer | CallFailed]:
        results: dict[str | None, Answer | CallFailed] = {}
        async with aclosing(self.exchange(body, request, timeout)) as batches:
            async for records in batches:
                for envelope, answer in records:
                    if envelope.kind == "chunk":
                        raise SetupError(
                            "a stream came back in place of a response: the executor must copy llm-context"
                        )
                    results[answer.target] = answer if envelope.kind == "response" else CallFailed(envelope, answer)
        return results

    def _cancel(self, key: bytes) -> None:
        """It runs apart from the call, which may itself be in the midst of being cancelled."""

        async def tell_executors(target: str | None) -> None:
            named = [(CALL_ID, branch_id(call_id(self.input.id_scope, key), target).encode())]
            record = OutgoingRecord(self._config.cancellations_topic, key, b"", named)
            with suppress(SetupError, Unsendable):  # Kafka refuses it, and the deadline will have to do.
                await confirmed(await self.sender.enqueue(record))

        for target in self._calls[key].awaited if self._config.providers else ():
            self._start_chore(tell_executors(target))

    async def _dispatch(self) -> None:
        try:
            async for records in self.reader.follow():
                for record in records:
                    if (call := self._calls.get(record.key or b"")) and not call.inbox.overflowed:
                        call.inbox.put(record)
                        if call.inbox.overflowed:
                            self._cancel(record.key or b"")
        finally:
            for call in self._calls.values():
                call.inbox.close()

    def _why_stopped(self) -> BaseException:
        task = self._dispatcher
        failure = task.exception() if task and task.done() and not task.cancelled() else None
        return failure or RuntimeError("the client is not open: use it inside `async with`")


class _OpenCall(NamedTuple):
    inbox: Inbox
    awaited: set[str | None]  # the targets whose answers have not ended; None stands for an only target
