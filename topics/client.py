"""A caller's side of the round trip: send a request in one's own format, and get the answer back in it.

Each call gets a random key and a queue. One background task reads the responses topic of the caller's format, and puts
each record in the queue of its key, if that is one of ours. The reader takes its place at the topic's end before the
first request can be sent, so no answer is missed. If the task stops, every queue is given None, and the calls that wait
raise its error.
"""

import asyncio
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing
from typing import Any, Self

import msgspec

from milena import ir
from milena.topics.config import Config
from milena.topics.config.model import DEFAULT_ROUTE, as_names
from milena.topics.contract import Envelope, encode_value, read_envelope
from milena.topics.exceptions import SetupError
from milena.topics.kafka.reader import TopicReader, TopicRecord
from milena.topics.kafka.sender import OutgoingRecord, Sender

RequestBody = bytes | str | Mapping[str, Any]

# Longer than a worker's default idle timeout, so that its error, which says more, normally comes first.
DEFAULT_TIMEOUT = 600.0


class Answer(msgspec.Struct, frozen=True):
    """A response, an error body or one chunk, with the codes of what the way back lost."""

    data: bytes
    losses: tuple[str, ...] = ()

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


class Client:
    """Any number of concurrent calls over one route. Use it as an asynchronous context manager.

    It reads the whole of its format's responses topic from the moment it starts, and picks out its own keys.
    """

    def __init__(self, config: Config, format: str, *, route: str = DEFAULT_ROUTE) -> None:
        inputs = as_names(config.route(route).requests)
        if not inputs:
            raise SetupError(f"The route {route} has no input topic for requests.")
        self._format = format
        self._input = config.inputs[inputs[0]]
        self._sender = Sender(config, inputs[:1])
        self._reader = TopicReader(config, [config.output_topic(route, format, "responses")], start="end")
        self._calls: dict[bytes, asyncio.Queue[TopicRecord | None]] = {}
        self._resources = AsyncExitStack()
        self._dispatcher: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as resources:
            await resources.enter_async_context(self._reader)
            await resources.enter_async_context(self._sender)
            self._resources = resources.pop_all()
        self._dispatcher = asyncio.create_task(self._dispatch())
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._dispatcher:
            self._dispatcher.cancel()
            await asyncio.gather(self._dispatcher, return_exceptions=True)
        await self._resources.aclose()

    async def call(
        self,
        body: RequestBody,
        *,
        to: str | None = None,
        model: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Answer:
        """The whole response. Raises CallFailed, or TimeoutError after `timeout` seconds of silence.

        `to` is the provider's format, unless the route has a default. `model` is for formats that keep it in the URL.
        """
        envelope = self._envelope(to, model, headers, stream=False)
        answers = [answer async for answer in self._exchange(body, envelope, timeout)]
        if len(answers) != 1:
            raise SetupError("a stream came back in place of a response: the executor must copy llm-context")
        return answers[0]

    async def stream(
        self,
        body: RequestBody,
        *,
        to: str | None = None,
        model: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> AsyncIterator[Answer]:
        """The chunks as they arrive. A stream that does not end whole raises CallFailed after its last chunk.

        That last chunk is the format's own error event, and is yielded like any other so that it can be passed on.
        """
        envelope = self._envelope(to, model, headers, stream=True)
        async with aclosing(self._exchange(body, envelope, timeout)) as chunks:
            async for chunk in chunks:
                yield chunk

    def _envelope(
        self, to: str | None, model: str | None, headers: Mapping[str, str] | None, *, stream: bool
    ) -> Envelope:
        others = [(name, value.encode()) for name, value in (headers or {}).items()]
        written = Envelope("request", self._format, as_names(to or ()), model=model, stream=stream, others=[*others])
        envelope = read_envelope(written.headers(), "requests", self._input.defaults)
        if len(envelope.to or self._input.to) != 1:
            raise ValueError("a call needs exactly one target format: pass `to`")
        return envelope

    async def _exchange(self, body: RequestBody, request: Envelope, timeout: float) -> AsyncGenerator[Answer, None]:
        self._require_running()
        key = uuid.uuid4().hex.encode()
        replies = self._calls[key] = asyncio.Queue()
        try:
            await self._sender.deliver(OutgoingRecord(self._input.topic, key, encode_value(body), request.headers()))
            answer = Answer(b"")
            while True:
                async with asyncio.timeout(timeout):
                    record = await replies.get()
                if record is None:
                    raise self._why_stopped()
                envelope = read_envelope(record.headers)
                if envelope.kind == "end":
                    if envelope.outcome != "complete":
                        raise CallFailed(envelope, answer)
                    return
                answer = Answer(record.value or b"", envelope.losses)
                if envelope.kind == "error":
                    raise CallFailed(envelope, answer)
                yield answer
                if envelope.kind == "response":
                    return
        finally:
            del self._calls[key]

    async def _dispatch(self) -> None:
        try:
            async for records in self._reader.follow():
                for record in records:
                    if replies := self._calls.get(record.key or b""):
                        replies.put_nowait(record)
        finally:
            for replies in self._calls.values():
                replies.put_nowait(None)

    def _require_running(self) -> None:
        if self._dispatcher is None or self._dispatcher.done():
            raise self._why_stopped()

    def _why_stopped(self) -> BaseException:
        task = self._dispatcher
        failure = task.exception() if task and task.done() and not task.cancelled() else None
        return failure or RuntimeError("the client is not open: use it inside `async with`")
