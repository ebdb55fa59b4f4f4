"""A failed call. A tracer keeps no HTTP body, but an exception's name and message, which often show the status."""

import re
from typing import Any

from milena.ir.formats import get_format
from milena.ir.model import ApiError, ErrorClass
from milena.ir.wire.errors import STATUS_OF_CLASS, read_error
from milena.workers.exchanges.exchange import Exchange, LoggedAnswer
from milena.workers.exchanges.rebuild.conversations import text_of

_SEARCHED_CHARACTERS = 200
# As in `429 Slow down`, `Error code: 429`, `status_code: 429`, `ClientError('429 ` and `(RESOURCE_EXHAUSTED): 429`.
_STATUS = re.compile(r"(?:^|(?:code|status|error|exception|\))\W{1,3})([45]\d\d)\b(?![.,]\d)", re.IGNORECASE)
_EXCEPTION = re.compile(r"\b[A-Z]\w*(?:Error|Exception)\b")
_SHAPED_LIKE_A_KEY = re.compile(r"\b(sk-|AIza|gsk_|xai-)[\w*-]{8,}")


def set_failure(exchange: Exchange, message: Any, kind: Any = None) -> None:
    """`kind` is the exception's name or the HTTP status, where the tracer keeps one apart from the message."""
    text = text_of(message or kind or "").partition("Traceback (most recent call last)")[0].strip()
    text = without_keys(text) or "The call failed."
    head, kind = text[:_SEARCHED_CHARACTERS], str(kind or "").rpartition(".")[2]
    stated = _STATUS.search(kind) or _STATUS.search(head)
    named = _EXCEPTION.search(head)
    marks = {"message": text, "type": kind, "code": named and named[0]}
    error_class = read_error(marks, int(stated[1]) if stated else None, "response").error_class
    if not stated:
        exchange.log.lacks("the error's HTTP status")
    exchange.answer = _error(error_class, text, int(stated[1]) if stated else STATUS_OF_CLASS[error_class])


def _error(error_class: ErrorClass, message: str, status: int) -> LoggedAnswer:
    body = get_format("openai-chat").write_error(ApiError(error_class, message, status))
    return LoggedAnswer(body, status, "openai-chat")


def without_keys(error_text: str) -> str:
    """Providers quote the key that they refuse."""
    return _SHAPED_LIKE_A_KEY.sub("[redacted]", error_text)
