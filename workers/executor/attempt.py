"""One HTTP exchange with a provider, and what may be done if it fails.

The answer is read as it passes, in its own format, to learn three things: whether it is an error and of what class, how
many tokens it used, and when a stream's content begins. A stream's first events are held back until then. So a provider
that opens a stream and then says that it is overloaded can be asked again, and the caller sees nothing of it.

A 200 that holds no answer, such as a proxy's page, is a server error. An answer that cannot be read has been paid for,
so it is passed on all the same. The worker then tells the caller why, and keeps it as a dead letter.

After silence, or a connection that breaks late, an attempt is *in doubt*: the model may have worked on it and billed
it. A slow request would meet the same fate again, so that provider is not asked again unless it has itself gone down.
"""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Final

from milena.ir import ErrorClass, Result, Stream, TranslationError, Translator, Usage, error_result, parse_json
from milena.topics.contract import ANTHROPIC_BETA, Envelope, last_header
from milena.topics.kafka.sender import OutgoingRecord, Unsendable
from milena.workers.calls.ledger import MAX_TOKENS_AN_ANSWER
from milena.workers.calls.metering import Meter
from milena.workers.executor.answer import AnswerWriter
from milena.workers.executor.state_machine import Remedy
from milena.workers.executor.usage_option import refuses_usage_option, without_usage_option
from milena.workers.providers.http_client import Fault, HttpAnswer, ProviderClient, TransportError

_LONGEST_CALL_SECONDS: Final = 3600  # A server that sends only keep-alives is never silent.
_MOST_HELD_EVENTS: Final = 256
_SHORTEST_SECRET: Final = 8  # A shorter one is a dummy, and may well be a word of the message.
_REFUSAL_SECONDS = 1.0  # A connection that breaks sooner was stale or turned away, and no model has worked for it.
_PROXY_TIMEOUTS: Final = (504, 524)
_PROXY_TIMEOUT_SECONDS = 25.0  # After so long, those mean that a proxy has stopped waiting for a model that works.
_SECONDS_FOR_THE_END = 2.0  # after a stream's finish reason, and three times that while its usage is still to come
_KEEP_ALIVE_SECONDS: Final = 0.25  # at least, between two that are written

_PING: Final = re.compile(rb'\s*(:.*|\{\s*"type"\s*:\s*"(ping|keepalive)".*)?', re.DOTALL)
# A signature holds only for the account that made it. These are OpenAI's, Anthropic's and Google's words for that.
_REFUSED_SIGNATURE: Final = re.compile(
    rb"invalid_encrypted_content|encrypted content.{0,200}could not be (verified|decrypted)"
    rb"|invalid .?(signature|data).? in .?(redacted_)?thinking.? block"
    rb"|(corrupted|invalid) thought signature|thought signature is not valid",
    re.IGNORECASE,
)

_OF_EITHER_CAUSE: Final = ((500, ErrorClass.SERVER), (403, ErrorClass.PERMISSION))
# With those statuses, these are OpenRouter's, OpenAI's and llama.cpp's words for a request that is bad in itself.
_BLAMES_THE_REQUEST: Final = re.compile(
    rb"input was flagged|model produced invalid content|failed to parse messages|raise_exception\(", re.IGNORECASE
)

_REMEDY_OF_CLASS = {
    ErrorClass.RATE_LIMIT: Remedy.RETRY,
    ErrorClass.OVERLOADED: Remedy.RETRY,
    ErrorClass.TIMEOUT: Remedy.RETRY,
    ErrorClass.SERVER: Remedy.RETRY,
    ErrorClass.INVALID_REQUEST: Remedy.NONE,
}  # All other classes are about this provider or its account, so another may well succeed.

_REMEDY_OF_FAULT: dict[Fault, Remedy] = {
    "unreachable": Remedy.RETRY,
    "not-signed-in": Remedy.RETRY,
    "broken": Remedy.RETRY,
    "silent": Remedy.FAIL_OVER,
    "redirected": Remedy.FAIL_OVER,
    "unreadable": Remedy.FAIL_OVER,
    "undecodable": Remedy.NONE,
    "too-large": Remedy.NONE,
}


@dataclass
class Failure:
    """An attempt gave nothing for the caller. `body` is the error in the provider's format."""

    error_class: ErrorClass
    remedy: Remedy
    body: bytes
    status: int
    retry_after: float | None = None
    least_faults: int = 0
    """The attempts that it uses up even in an outage, because the error blames the request or follows a count."""
    may_be_own: bool = False
    """The provider's status is one that it gives both in an outage and for a request that is bad in itself."""
    is_in_doubt: bool = False
    """The model may have worked on it, or never have had it."""

    @classmethod
    def own(cls, format_name: str, message: str, error_class: ErrorClass, remedy: Remedy = Remedy.NONE) -> "Failure":
        error = error_result(format_name, message, error_class)
        return cls(error_class, remedy, error.data, error.status)


@dataclass
class Delivery:
    """An attempt gave the caller something. These are the records that are still to be written."""

    records: list[OutgoingRecord]
    usage: Usage | None = None
    error_class: ErrorClass | None = None

    def __post_init__(self) -> None:
        # The counts come from outside, and absurd ones must not reach the limits or the metrics.
        if usage := self.usage:
            counts = (usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens)
            if not all(0 <= (count or 0) <= MAX_TOKENS_AN_ANSWER for count in counts):
                self.usage = None


class Attempt:
    def __init__(
        self,
        name: str,
        client: ProviderClient,
        reader: Translator,
        writer: AnswerWriter,
        on_content: Callable[[], Awaitable[None]],
    ) -> None:
        """`reader` goes from the provider's format to itself. `on_content` is awaited before the first chunk."""
        self._name, self._client, self._reader, self._writer = name, client, reader, writer
        self._on_content = on_content
        self.status: int | None = None
        """The provider's own, if an answer began."""
        self.fault: str | None = None
        """What went wrong, if the provider did not say so itself. It quotes nothing that the provider sent."""
        self.transport_fault: Fault | None = None
        self.meter = Meter()
        self._whole_usage: Usage | None = None
        self._stream: Stream | None = None
        self._has_begun = False
        self._is_paid_for = False
        self._may_drop_signatures = False
        self.began = time.monotonic()

    @property
    def usage(self) -> Usage | None:
        """What the provider has reported so far."""
        return self._stream.usage if self._stream else self._whole_usage

    @property
    def request_id(self) -> str | None:
        return self._writer.request_id

    @property
    def elapsed_ms(self) -> int:
        return int(1000 * (time.monotonic() - self.began))

    async def run(self, body: bytes, request: Envelope, adds_usage: bool = False) -> Delivery | Failure:
        """`adds_usage` says that it is Milena, and not the caller, that asks for a Chat stream's usage.

        Some servers refuse that, whatever the model, so no profile foresees it. They are asked again without.
        """
        outcome = await self._exchange(body, request)
        is_refused = adds_usage and isinstance(outcome, Failure) and refuses_usage_option(self.status, outcome.body)
        if is_refused and (plain := without_usage_option(body)):
            self.status = None
            return await self._exchange(plain, request)
        return outcome

    async def _exchange(self, body: bytes, request: Envelope) -> Delivery | Failure:
        self._may_drop_signatures = request.call.signatures is None
        self._writer.request_id, betas = None, last_header(request.others, ANTHROPIC_BETA) or b""
        try:
            async with (
                asyncio.timeout(_LONGEST_CALL_SECONDS),
                self._client.post(body, request.model or "", bool(request.stream), request.operation, betas) as answer,
            ):
                self.status, self._writer.request_id = answer.status, answer.request_id
                if answer.is_stream and request.operation == "chat":
                    return await self._relay(answer, request.model)
                self._is_paid_for = answer.status < 400
                return self._whole(answer, await answer.read(), request)
        except TransportError as error:
            return self._broke(error.fault, str(error))
        except TimeoutError:
            return self._broke("silent", f"the answer took more than {_LONGEST_CALL_SECONDS} s")
        except TranslationError as error:  # The provider has no path for this request, or its betas are no header.
            return Failure.own(self._reader.source, f"Milena rejected the request: {error}", ErrorClass.INVALID_REQUEST)
        except Unsendable as error:
            return self._broke("too-large", f"the answer is too large for Kafka: {error}")

    def _whole(self, answer: HttpAnswer, body: bytes, request: Envelope) -> Delivery | Failure:
        self.meter.read(body)
        try:
            if answer.status >= 400:
                result = self._reader.error(body, status=answer.status, retry_after=answer.retry_after)
            else:
                result = self._reader.response(body, model=request.model, operation=request.operation)
        except TranslationError:
            if answer.status < 400 and _holds_nothing(body):
                return self._no_answer(f"HTTP {answer.status} came with no answer", None)
            self.fault = "the answer cannot be read"
            records = self._writer.whole(
                "error" if answer.status >= 400 else "response", self._redacted(body), min(answer.status, 599)
            )
            return Delivery(records, None, ErrorClass.SERVER)
        self._whole_usage = result.usage
        if result.error_class:
            failure = self._refused(result, result.error_class, body, answer.should_retry)
            failure.may_be_own = (answer.status, result.error_class) in _OF_EITHER_CAUSE
            failure.least_faults = 1 if failure.may_be_own and _BLAMES_THE_REQUEST.search(body) else 0
            if answer.status in _PROXY_TIMEOUTS and time.monotonic() - self.began >= _PROXY_TIMEOUT_SECONDS:
                failure.remedy, failure.is_in_doubt = Remedy.FAIL_OVER, True
            return failure
        if result.no_answer:
            return self._no_answer(result.no_answer, result.usage)
        return Delivery(self._writer.whole("response", body, answer.status), result.usage)

    async def _relay(self, answer: HttpAnswer, model: str | None) -> Delivery | Failure:
        stream = self._stream = self._reader.stream(model=model)
        held: list[bytes] = []
        is_readable, has_sent_text, next_keep_alive = True, False, 0.0
        async for events in answer.events():
            if self._has_begun and not events and time.monotonic() > next_keep_alive:
                next_keep_alive = time.monotonic() + _KEEP_ALIVE_SECONDS
                await self._writer.write_chunk(b"", at_once=False)
            for data in events:
                self.meter.read(data)
                is_readable = is_readable and _feed(stream, data)
                if not (is_readable or self._has_begun) and _holds_nothing(data):
                    return self._no_answer("its stream holds no answer", None)
                if stream.error and not self._has_begun:
                    error = error_result(self._reader.source, stream.error.message, stream.error.error_class)
                    error.retry_after = stream.error.retry_after
                    failure = self._refused(error, stream.error.error_class, error.data, None)
                    failure.least_faults = 1 if stream.usage and failure.error_class is ErrorClass.SERVER else 0
                    return failure
                held.append(data if is_readable and not stream.error else self._redacted(data))
                if stream.outcome:
                    answer.has_last_event = stream.outcome == "complete"
                    error_class = stream.error.error_class if stream.error else None
                    return Delivery(self._writer.ending(held), stream.usage, error_class)
                if not self._has_begun and (stream.has_content or not is_readable or len(held) > _MOST_HELD_EVENTS):
                    self._has_begun = True
                    await self._on_content()
                while self._has_begun and held:
                    await self._writer.write_chunk(held.pop(0), at_once=not has_sent_text)
                has_sent_text = has_sent_text or stream.has_text or not is_readable
            if stream.has_finish and not all(map(_PING.fullmatch, events)):
                answer.end_in(_SECONDS_FOR_THE_END if stream.usage else 3 * _SECONDS_FOR_THE_END)
        is_whole = is_readable and stream.end().outcome == "complete"
        if not (is_whole or self._has_begun):
            raise TransportError("broken", "the stream ended before it held any content")
        if not is_whole:
            self.fault = "the stream ended too soon" if is_readable else "the stream cannot be read"
        return Delivery(self._writer.ending(held), stream.usage, None if is_whole else ErrorClass.SERVER)

    def _refused(self, error: Result, error_class: ErrorClass, body: bytes, should_retry: bool | None) -> Failure:
        remedy = _REMEDY_OF_CLASS.get(error_class, Remedy.FAIL_OVER)
        if error_class is ErrorClass.INVALID_REQUEST and _REFUSED_SIGNATURE.search(body):
            remedy = Remedy.DROP_SIGNATURES if self._may_drop_signatures else Remedy.FAIL_OVER
        elif should_retry:
            remedy = Remedy.RETRY
        elif should_retry is False and remedy is Remedy.RETRY:
            remedy = Remedy.FAIL_OVER
        if error_class is ErrorClass.AUTHENTICATION:
            # Providers quote the key that they refuse, in part or masked, so none of their words is passed on.
            message = f"The provider {self._name} refused the executor's credentials."
            return Failure.own(self._reader.source, message, error_class, remedy)
        status = error.status if 400 <= error.status < 600 else 502
        return Failure(error_class, remedy, self._redacted(body), status, error.retry_after)

    def _no_answer(self, cause: str, usage: Usage | None) -> Failure:
        self.fault = cause.partition(": ")[0]  # The provider's own words may follow.
        is_billed = usage is not None and bool(usage.input_tokens or usage.output_tokens)
        return self._own_failure(cause, ErrorClass.SERVER, Remedy.FAIL_OVER if is_billed else Remedy.RETRY)

    def _broke(self, fault: Fault, cause: str) -> Delivery | Failure:
        self.fault, self.transport_fault = cause, fault
        error_class = ErrorClass.TIMEOUT if fault == "silent" else ErrorClass.SERVER
        if self._has_begun:
            # A connection may break after the last chunk that matters, and the worker can tell.
            outcome = {"broken": None, "silent": "timeout"}.get(fault, "error")
            return Delivery(self._writer.ending([], outcome), self.usage, error_class)
        if self._is_paid_for:
            return self._own_failure(cause, error_class, Remedy.NONE)
        failure = self._own_failure(cause, error_class, _REMEDY_OF_FAULT[fault])
        if fault == "silent" or (fault == "broken" and time.monotonic() - self.began >= _REFUSAL_SECONDS):
            failure.remedy, failure.is_in_doubt = Remedy.FAIL_OVER, True
        return failure

    def _own_failure(self, cause: str, error_class: ErrorClass, remedy: Remedy) -> Failure:
        failure = Failure.own(self._reader.source, f"The provider {self._name} failed: {cause}.", error_class, remedy)
        failure.body = self._redacted(failure.body)
        return failure

    def _redacted(self, body: bytes) -> bytes:
        for secret in self._client.credentials.secrets:
            if len(secret) >= _SHORTEST_SECRET:
                for spelling in (secret, secret.replace("/", "\\/")):
                    body = body.replace(spelling.encode(), b"[key]")
        return body


def _holds_nothing(unreadable: bytes) -> bool:
    """Whether no model's words can be in it: it is a page, a plain remark, or JSON with nothing nested but usage."""
    try:
        value = parse_json(unreadable)
    except TranslationError:
        return unreadable.lstrip().startswith(b"<") or (unreadable.isascii() and b"{" not in unreadable)
    members = [member for name, member in value.items() if name != "usage"] if type(value) is dict else [value]
    return not any(member and type(member) in (dict, list) for member in members)


def _feed(stream: Stream, data: bytes) -> bool:
    """False if the chunk cannot be read."""
    try:
        stream.feed(data)
    except TranslationError:
        return False
    return True
