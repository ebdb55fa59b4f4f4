"""A caller's side of the round trip: send a request in one's own format, and get the answer back in it.

Each call gets a random key and a queue. The client takes one partition of its format's responses topic as its own, and
names that in each request, so the workers write its answers there. One background task reads that partition, and puts
each record in the queue of its key. The reader takes its place at the end before the first request can be sent, so no
answer is missed. If the task stops, every queue is closed, and the calls that wait raise its error.

A call that is abandoned, by a timeout, a cancellation or a loop that stops early, is cancelled at the executors too.
"""

import asyncio
import random
import time
import uuid
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any, Self

import msgspec

from milena import ir
from milena.topics.config import Config
from milena.topics.config.model import DEFAULT_ROUTE, as_names
from milena.topics.contract import (
    PROVIDER,
    PROVIDER_MODEL,
    REPLY_PARTITION,
    SEQ,
    TARGET,
    Envelope,
    Header,
    encode_value,
    read_envelope,
)
from milena.topics.exceptions import SetupError
from milena.topics.kafka.describe import require_existing
from milena.topics.kafka.reader import TopicReader, TopicRecord
from milena.topics.kafka.sender import OutgoingRecord, Sender

RequestBody = bytes | str | Mapping[str, Any]

# Longer than a worker's default idle timeout, so that its error, which says more, normally comes first.
DEFAULT_TIMEOUT = 600.0

_RECORD_BYTES = 1024  # of memory, beside its value
_MOST_BYTES_AT_ONCE = 64 << 10


class Answer(msgspec.Struct, frozen=True):
    """A response, an error body or one chunk, with the codes of what the way back lost."""

    data: bytes
    losses: tuple[str, ...] = ()
    provider: str | None = None
    model: str | None = None  # The provider's name for it.
    target: str | None = None  # Which of several targets this is the answer of.

    def json(self) -> Any:
        """The parsed body. Chat's terminator, which is not JSON, is the string "[DONE]"."""
        return "[DONE]" if self.data == b"[DONE]" else ir.parse_json(self.data)


class CallFailed(Exception):
    """The request was rejected, the provider failed, or the stream broke. `error` is in the caller's format.

    `message` is the cause in words. A provider's may quote the prompt, so it is kept out of str(), which gets logged.
    """

    def __init__(self, envelope: Envelope, error: Answer) -> None:
        self.error = error
        self.message = _message_of(error)
        self.status = envelope.status
        self.retry_after = envelope.retry_after
        self.outcome = envelope.outcome or "error"
        status = f" with status {self.status}" if self.status else ""
        super().__init__(f"the call ended in {self.outcome}{status}; see this exception's .message and .error")


def _message_of(error: Answer) -> str:
    """The message of an error body or of a stream's last chunk, in any format. Failing that, all of its text."""
    try:
        body = error.json()
    except ir.TranslationError:
        body = None
    while isinstance(body, dict):
        if isinstance(message := body.get("message"), str):
            return message
        # Responses ends with the failed response, and Bedrock wraps an event in its name.
        body = next(iter(body.values())) if len(body) == 1 else body.get("error") or body.get("response")
    return error.data.decode(errors="replace")


class ReadTooSlowly(Exception):
    """A stream's chunks piled up unread, so the call was cancelled."""


class _Inbox:
    """The records of one call that its caller has yet to read."""

    def __init__(self, limit: int) -> None:
        self.overflowed = False
        self._limit = limit
        self._records: deque[TopicRecord] = deque()
        self._size = 0
        self._is_closed = False
        self._waiter: asyncio.Future[None] | None = None

    def put(self, record: TopicRecord) -> None:
        self.overflowed = self._size > self._limit
        if not self.overflowed:
            self._size += len(record.value or b"") + _RECORD_BYTES
            self._records.append(record)
            self._wake()

    def close(self) -> None:
        self._is_closed = True
        self._wake()

    async def get(self, timeout: float) -> list[TopicRecord]:
        """The next few. There are none only if the inbox has been closed."""
        if not (self._records or self._is_closed):
            if self.overflowed:
                raise ReadTooSlowly(f"more than {self._limit} bytes of the answer were waiting to be read")
            await self._wait(timeout)
        records, size_before = [], self._size
        while self._records and size_before - self._size < _MOST_BYTES_AT_ONCE:
            records.append(self._records.popleft())
            self._size -= len(records[-1].value or b"") + _RECORD_BYTES
        return records

    async def _wait(self, timeout: float) -> None:
        """An Event within `asyncio.timeout` would cost more than all else that is done for a chunk."""
        loop = asyncio.get_running_loop()
        self._waiter = loop.create_future()
        timer = loop.call_later(timeout, self._wake)
        try:
            await self._waiter
        finally:
            timer.cancel()
        if not (self._records or self._is_closed):
            raise TimeoutError

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Client:
    """Any number of concurrent calls over one route. Use it as an asynchronous context manager.

    `partition` is the one of the responses topic that it reads. By default it takes one at random.
    """

    def __init__(
        self, config: Config, format: str, *, route: str = DEFAULT_ROUTE, partition: int | None = None
    ) -> None:
        inputs = as_names(config.route(route).requests)
        if not inputs:
            raise SetupError(f"The route {route} has no input topic for requests.")
        self._config, self._format, self._partition = config, format, partition
        self._input = config.inputs[inputs[0]]
        self._replies = config.output_topic(route, format, "responses")
        self._sender = Sender(config, [inputs[0], config.cancellations_topic] if config.providers else inputs[:1])
        self._calls: dict[bytes, _Inbox] = {}
        self._cancellations: set[asyncio.Task[None]] = set()
        self._resources = AsyncExitStack()
        self._dispatcher: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        if self._partition is None:
            topics = await require_existing(self._config.kafka, [self._replies], "Read")
            self._partition = random.randrange(topics[self._replies].partitions)
        reader = TopicReader(self._config, [self._replies], partition=self._partition, start="end", is_patient=True)
        async with AsyncExitStack() as resources:
            await resources.enter_async_context(reader)
            await resources.enter_async_context(self._sender)
            self._resources = resources.pop_all()
        self._dispatcher = asyncio.create_task(self._dispatch(reader))
        return self

    async def __aexit__(self, *exception: object) -> None:
        for key in self._calls:
            self._cancel(key)
        if self._dispatcher:
            self._dispatcher.cancel()
            await asyncio.gather(self._dispatcher, return_exceptions=True)
        if self._cancellations:
            await asyncio.wait(self._cancellations, timeout=2)
        await self._resources.aclose()

    @property
    def is_running(self) -> bool:
        return self._dispatcher is not None and not self._dispatcher.done()

    async def call(
        self,
        body: RequestBody,
        *,
        to: str | None = None,
        model: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        operation: ir.Operation = "chat",
    ) -> Answer:
        """The whole response. Raises CallFailed, or TimeoutError after `timeout` seconds of silence.

        `to` is a provider or a format, unless the route or `[models]` decides. `model` is for formats that keep it in
        the URL.
        """
        request = self.envelope(to, model, headers, stream=False, operation=operation)
        if len(request.to or self._input.to) > 1:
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
    ) -> dict[str, Answer | CallFailed]:
        """One request to several targets, and what became of it at each. A failure is returned, and not raised."""
        request = self.envelope(to, model, headers, stream=False, operation=operation)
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
    ) -> AsyncIterator[Answer]:
        """The chunks as they arrive. A stream that does not end whole raises CallFailed after its last chunk.

        That last chunk is the format's own error event, and is yielded like any other so that it can be passed on.
        With several targets the chunks interleave, each with its `target`, and CallFailed waits until all have ended.
        """
        last_chunks: dict[str | None, Answer] = {}
        failures = []
        async with aclosing(self.exchange(body, self.envelope(to, model, headers, stream=True), timeout)) as batches:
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

    def envelope(
        self,
        to: str | Sequence[str] | None,
        model: str | None,
        headers: Mapping[str, str] | None,
        *,
        stream: bool | None,
        operation: ir.Operation = "chat",
    ) -> Envelope:
        """A request's headers, checked."""
        targets = as_names(to) if isinstance(to, str) else tuple(to or ())
        others = [(name, value.encode()) for name, value in (headers or {}).items()]
        written = Envelope("request", self._format, targets, model=model, stream=stream, others=[*others])
        written.operation = operation
        envelope = read_envelope(written.headers(), "requests", self._input.defaults, self._config.providers)
        if not (envelope.to or self._input.to or self._config.models):
            raise ValueError("a call needs exactly one target: pass `to`")
        return envelope

    async def exchange(
        self, body: RequestBody, request: Envelope, timeout: float
    ) -> AsyncGenerator[list[tuple[Envelope, Answer]], None]:
        """Every record of the answers to one request, as many at a time as have come."""
        if not self.is_running:
            raise self._why_stopped()
        key = uuid.uuid4().hex.encode()
        request.others.append((REPLY_PARTITION, str(self._partition).encode()))
        request.deadline = request.deadline or int(1000 * (time.time() + min(timeout, 1e9)))
        record = OutgoingRecord(self._input.topic, key, encode_value(body), request.headers())
        self._sender.check(record)
        targets = request.to or self._input.to
        awaited: set[str | None] = set(targets) if len(targets) > 1 else {None}
        inbox = self._calls[key] = _Inbox(2 * self._config.limits.record_bytes * len(awaited))
        try:
            await self._sender.deliver(record)
            reader = _ReplyReader()
            while awaited:
                replies, records = await inbox.get(timeout), []
                if not replies:
                    raise self._why_stopped()
                for reply in replies:
                    envelope, answer = reader.read(reply)
                    records.append((envelope, answer))
                    if envelope.kind != "chunk":
                        # An error that names no target is the refusal of the request as a whole.
                        awaited = awaited - {answer.target} if answer.target else set()
                    if not awaited:
                        break
                yield records
        finally:
            del self._calls[key]
            if awaited and self.is_running:
                self._cancel(key)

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

        async def tell_executors() -> None:
            with suppress(SetupError):  # Kafka is away, and the deadline will have to do.
                await self._sender.deliver(OutgoingRecord(self._config.cancellations_topic, key, b"", []))

        if self._config.providers:
            task = asyncio.create_task(tell_executors())
            self._cancellations.add(task)
            task.add_done_callback(self._cancellations.discard)

    async def _dispatch(self, reader: TopicReader) -> None:
        try:
            async for records in reader.follow():
                for record in records:
                    if (inbox := self._calls.get(record.key or b"")) and not inbox.overflowed:
                        inbox.put(record)
                        if inbox.overflowed:
                            self._cancel(record.key or b"")
        finally:
            for inbox in self._calls.values():
                inbox.close()

    def _why_stopped(self) -> BaseException:
        task = self._dispatcher
        failure = task.exception() if task and task.done() and not task.cancelled() else None
        return failure or RuntimeError("the client is not open: use it inside `async with`")


class _ReplyReader:
    """Reads a chunk's headers only if they differ from the last one's in more than llm-seq, which no caller needs."""

    def __init__(self) -> None:
        self._unnumbered: tuple[Header, ...] | None = None
        self._envelope = Envelope("response")
        self._labels: list[str | None] = []

    def read(self, record: TopicRecord) -> tuple[Envelope, Answer]:
        headers = record.headers
        unnumbered = headers[:-1] if headers and headers[-1][0] == SEQ else None  # A worker writes the number last.
        if unnumbered is None or unnumbered != self._unnumbered:
            self._unnumbered, self._envelope = unnumbered, read_envelope(headers)
            others = {name: value.decode(errors="replace") for name, value in self._envelope.others if value}
            self._labels = [others.get(name) for name in (PROVIDER, PROVIDER_MODEL, TARGET)]
        return self._envelope, Answer(record.value or b"", self._envelope.losses, *self._labels)
