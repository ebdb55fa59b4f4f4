"""An error is a word and a message. It has no member for a delay."""

from typing import Final

from milena.ir.model import ApiError, ErrorClass, Json
from milena.ir.wire.errors import message_with_delay
from milena.ir.wire.google import in_googles_words

_CODES: Final = {
    ErrorClass.INVALID_REQUEST: "invalid_request",
    ErrorClass.CONTEXT_OVERFLOW: "invalid_request",
    ErrorClass.TOO_LARGE: "invalid_request",
    ErrorClass.AUTHENTICATION: "authentication",
    ErrorClass.PERMISSION: "permission_denied",
    ErrorClass.NOT_FOUND: "not_found",
    ErrorClass.QUOTA: "quota_exceeded",
    ErrorClass.RATE_LIMIT: "rate_limit_exceeded",
    ErrorClass.OVERLOADED: "service_unavailable",
    ErrorClass.TIMEOUT: "deadline_exceeded",
    ErrorClass.SERVER: "api_error",
}


def write_error(error: ApiError) -> Json:
    return {"error": {"code": _CODES[error.error_class], "message": in_googles_words(error, message_with_delay(error))}}
