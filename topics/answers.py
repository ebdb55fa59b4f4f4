"""What a caller gets: the records of its answer as values, and a failed call as an exception."""

from typing import Any

import msgspec

from milena import ir
from milena.topics.contract import (
    SEQ,
    Envelope,
    Header,
    read_envelope,
)
from milena.topics.kafka.reader import TopicRecord


class Answer(msgspec.Struct, frozen=True):
    """A response, an error body or one chunk, with the codes of what the way back lost."""

    data: bytes
    losses: tuple[str, ...] = ()
    provider: str | None = None
    model: str | None = None  # The provider's name for it.
    target: str | None = None  # Which of several targets this is the answer of.
    call_id: str | None = None
    request_id: str | None = None  # The provider's own, which its support asks for.
    request_losses: tuple[str, ...] = ()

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
        self.status, self.call_id = envelope.status, error.call_id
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


class AnswerReader:
    """Reads a chunk's headers only if they differ from the last one's in more than llm-seq, which no caller needs."""

    def __init__(self) -> None:
        self._unnumbered: tuple[Header, ...] | None = None
        self._envelope = Envelope("response")

    def read(self, record: TopicRecord) -> tuple[Envelope, Answer]:
        headers = record.headers
        unnumbered = headers[:-1] if headers and headers[-1][0] == SEQ else None  # A worker writes the number last.
        if unnumbered is None or unnumbered != self._unnumbered:
            self._unnumbered, self._envelope = unnumbered, read_envelope(headers)
        envelope, call = self._envelope, self._envelope.call
        return envelope, Answer(
            record.value or b"",
            envelope.losses,
            call.provider,
            envelope.provider_model,
            call.branch,
            call.id,
            envelope.request_id,
            call.losses,
        )
