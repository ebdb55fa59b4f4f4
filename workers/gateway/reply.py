"""One answer on its way out.

Clients act on an HTTP status in ways that they do not on an error within a stream: they retry, or shorten their
history. So a stream's status is held back until its first content. Only after a long silence does the stream begin
without any, so that keep-alives can flow. An error that comes later than that becomes the format's error event.

OpenAI's and Anthropic's SDKs retry by themselves, unless x-should-retry forbids it. Once a request has gone to Kafka,
the pipeline does the retrying and a provider may have billed it. So only a refusal before then invites another try.
"""

import asyncio
import math
import time
from urllib.parse import quote

from aiohttp import web

from milena.ir import ErrorClass, Translator, error_result, parse_json
from milena.ir.formats import get_api
from milena.ir.jsonio import dump
from milena.topics import Answer
from milena.topics.contract import CALL_ID, LOSSES, PROVIDER, PROVIDER_MODEL, REQUEST_ID, Envelope
from milena.workers.gateway.framing import frame, keep_alive
from milena.workers.gateway.sdk_retries import Failure, SdkCall

_SILENCES_BEFORE_BEGINNING = 3
_APART_SECONDS = 0.25
_SHOULD_RETRY = "x-should-retry"
_PASSING_REFUSALS = (408, 503)
_TIMEOUTS = (408, 504)
_ABANDONED = (
    "The SDK stopped waiting for this call, or lost its connection. It may have been billed, so it is not made "
    "again. Give the SDK a longer timeout, such as read_timeout, or ask for a stream."
)


class HttpReply:
    def __init__(self, request: web.BaseRequest, format_name: str, key: bytes, call_id: str) -> None:
        self.key, self.call_id = key, call_id
        self.response: web.StreamResponse | None = None
        self.is_sent = False  # It may have reached Kafka.
        self.sdk_call: SdkCall | None = None
        self.is_streaming = False
        self.failed = False
        self.request, self.format, self._api = request, format_name, get_api(format_name)
        self._headers = {CALL_ID: call_id, self._api.request_id_header: call_id, _SHOULD_RETRY: "false"}
        self._last_chunk = b""
        self._failure: Failure | None = None
        self._written_at = time.monotonic()
        self._writing = asyncio.Lock()

    async def add(self, records: list[tuple[Envelope, Answer]]) -> None:
        """Pass on the next records of the answer, of which only the last can end it. Its chunks make one write."""
        if self.response is None:
            self._headers |= _labels(records[0][0])
        if chunks := [answer.data for envelope, answer in records if envelope.kind == "chunk"]:
            await self._write_chunks(chunks)
        envelope, answer = records[-1]
        if envelope.kind == "end":
            self.failed = envelope.outcome != "complete"
            await self._end_stream()
        elif envelope.kind != "chunk":
            await self._whole(answer.data, envelope.status or 200, envelope.retry_after)

    async def fail(
        self,
        message: str,
        error_class: ErrorClass,
        status: int | None = None,
        members: dict[str, str | None] | None = None,
    ) -> None:
        """End with an error of the gateway's own, however far the answer has come."""
        error = error_result(self.format, message, error_class)
        if not self.is_sent and status in _PASSING_REFUSALS:
            self._headers[_SHOULD_RETRY] = "true"
        body = dump({"error": parse_json(error.data)["error"] | members}) if members else error.data
        await self._whole(body, status or error.status, 1 if status == 503 else None)

    async def send_whole(self, body: bytes) -> None:
        """Answer with a body of the gateway's own."""
        await self._whole(body, 200, None)

    async def send_chunks(self, chunks: list[bytes]) -> None:
        """Begin a stream of the gateway's own, or go on with it."""
        if chunks:
            await self._write_chunks(chunks)

    def failure(self) -> Failure | None:
        """What a later try at this call is to be told, if the call was sent and its caller got no answer."""
        if not self.is_sent:
            return None
        return self.abandoned() if self.response is None else self._failure

    def abandoned(self) -> Failure:
        error = error_result(self.format, _ABANDONED, ErrorClass.TIMEOUT)
        return Failure(error.status, self._headers, error.data)

    def repeat(self, failure: Failure) -> None:
        self.failed = True
        self._respond(*failure)

    async def keep_alive(self, interval: float) -> None:
        silences = 1 if self.is_streaming else _SILENCES_BEFORE_BEGINNING
        if time.monotonic() - self._written_at > silences * interval and not self._writing.locked():
            await self._write(keep_alive(self._api))

    async def _whole(self, body: bytes, status: int, retry_after: float | None) -> None:
        self.failed = status >= 400
        if self.is_streaming:
            await self._write_chunks(self._as_chunks(body, status))
            await self._end_stream()
            return
        if self.sdk_call and self.is_sent and status in _TIMEOUTS:
            status = self.sdk_call.timeout_status
        if retry_after is not None:
            self._headers["Retry-After"] = str(math.ceil(retry_after))
        if self.failed and self._api.framing == "aws":
            self._headers["x-amzn-ErrorType"] = self._aws_error_type(body, status)
        if self.failed:
            self._failure = Failure(status, self._headers, body)
        self._respond(status, self._headers, body)

    def _respond(self, status: int, headers: dict[str, str], body: bytes) -> None:
        self.response = web.Response(body=body, status=status, headers=headers, content_type="application/json")

    def _as_chunks(self, body: bytes, status: int) -> list[bytes]:
        if self.failed:  # By way of the IR, so that the status has its say in the error's class.
            error = Translator(self.format, "ir").error(body, status=status).data
            return Translator("ir", self.format).response_as_stream(error).data
        return Translator(self.format, self.format).response_as_stream(body).data

    def _aws_error_type(self, body: bytes, status: int) -> str:
        error_class = Translator(self.format, self.format).error(body, status=status).error_class
        return str(parse_json(error_result(self.format, "", error_class or ErrorClass.SERVER).data)["__type"])

    async def _end_stream(self) -> None:
        if self.failed and self._api.repeats_error_unframed:
            # Google's JavaScript SDK reads the error only if it arrives alone. Otherwise it blames "incomplete JSON".
            await asyncio.sleep(_APART_SECONDS)
            await self._write(self._last_chunk)
        elif self.failed and self._api.hangs_up_after_error and self.request.transport:
            self.request.transport.close()  # What was written still goes out, but not the body's proper end.
        else:
            await self._write(b"")

    async def _write_chunks(self, chunks: list[bytes]) -> None:
        self._last_chunk = chunks[-1]
        await self._write(b"".join([frame(self._api, chunk) for chunk in chunks]))

    async def _write(self, data: bytes) -> None:
        """Raises ConnectionError if the caller has gone."""
        async with self._writing:
            if self.response is None:
                # The last header keeps nginx from gathering the chunks.
                headers = {
                    "Content-Type": self._api.stream_content_type,
                    "Cache-Control": "no-cache",
                    "X-Accel-Buffering": "no",
                }
                self.response, self.is_streaming = web.StreamResponse(headers=headers | self._headers), True
                await self.response.prepare(self.request)
            await self.response.write(data)
            self._written_at = time.monotonic()


def _labels(envelope: Envelope) -> dict[str, str]:
    """A model's name may be the caller's own text, so all but plain characters are escaped."""
    losses = ",".join(sorted({*envelope.call.losses, *envelope.losses}))
    labels = {PROVIDER: envelope.call.provider, PROVIDER_MODEL: envelope.provider_model, LOSSES: losses}
    labels[REQUEST_ID] = envelope.request_id
    return {name: quote(value[:1024], safe="/:@,=+") for name, value in labels.items() if value}
