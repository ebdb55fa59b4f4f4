"""Reading any provider's error body, and deciding what its caller should do."""

import re
from typing import Any, Final

from milena.ir.losses.remainders import Remainders
from milena.ir.model import ApiError, ErrorClass, Json
from milena.ir.wire.reading import json_text, leave
from milena.ir.wire.writing import put, restore

ERROR_REMAINDERS: Final = Remainders(
    silent="type code status status_code object __type retry_after",
    containers="error",
    codes={"metadata": "param request_id details metadata user_id failed_generation errors"},
)

STATUS_OF_CLASS: Final = {
    ErrorClass.INVALID_REQUEST: 400,
    ErrorClass.CONTEXT_OVERFLOW: 400,
    ErrorClass.AUTHENTICATION: 401,
    ErrorClass.QUOTA: 402,
    ErrorClass.PERMISSION: 403,
    ErrorClass.NOT_FOUND: 404,
    ErrorClass.TOO_LARGE: 413,
    ErrorClass.RATE_LIMIT: 429,
    ErrorClass.SERVER: 500,
    ErrorClass.OVERLOADED: 503,
    ErrorClass.TIMEOUT: 504,
}
_CLASS_OF_STATUS: Final = {status: name for name, status in reversed(STATUS_OF_CLASS.items())} | {
    408: ErrorClass.TIMEOUT,
    529: ErrorClass.OVERLOADED,
}

# Types, codes and statuses, in lower case without separators or a closing "error" or "exception".
_WORDS: Final = {
    ErrorClass.CONTEXT_OVERFLOW: "contextlengthexceeded contextwindowexceeded exceedcontextsize",
    ErrorClass.QUOTA: "insufficientquota billing billinghardlimitreached insufficientbalance",
    ErrorClass.RATE_LIMIT: "ratelimit ratelimitexceeded resourceexhausted throttling toomanyrequests",
    ErrorClass.AUTHENTICATION: "authentication invalidapikey unauthenticated unrecognizedclient expiredtoken",
    ErrorClass.PERMISSION: "permission permissiondenied accessdenied",
    ErrorClass.NOT_FOUND: "notfound modelnotfound resourcenotfound",
    ErrorClass.TOO_LARGE: "requesttoolarge",
    ErrorClass.OVERLOADED: "overloaded unavailable serviceunavailable modelnotready serverisoverloaded slowdown",
    ErrorClass.TIMEOUT: "timeout deadlineexceeded modeltimeout",
}
_CLASS_OF_WORD: Final = {word: name for name, words in _WORDS.items() for word in words.split()}
_CALLER_WORDS: Final = frozenset(
    {"invalidrequest", "invalidargument", "invalidprompt", "validation", "failedprecondition"}
)

# Providers file these under a plain 400, so only the wording tells.
_WORDING: Final = [
    (
        ErrorClass.CONTEXT_OVERFLOW,
        re.compile(
            r"prompt is too long|input is too long|maximum context length|exceeds? (the )?context (window|limit)"
            r"|input token count.{0,40}exceeds|context length exceeded|reduce the length of the messages",
            re.IGNORECASE,
        ),
    ),
    (ErrorClass.AUTHENTICATION, re.compile(r"api key (not valid|expired)|(invalid|incorrect) api key", re.IGNORECASE)),
    (ErrorClass.QUOTA, re.compile(r"credit balance is too low", re.IGNORECASE)),
]
_DELAY: Final = re.compile(
    r"(?:try again|retry) (?:in|after) (?:(\d{1,6})h)?(?:(\d{1,6})m(?!s))?(?:(\d{1,9}(?:\.\d{1,12})?) ?(ms|s))?",
    re.IGNORECASE,
)
_MESSAGE_MEMBERS: Final = ("message", "Message", "detail", "errorMessage")
_SEARCHED_CHARACTERS: Final = 4096


def is_error(body: Any) -> bool:
    """Whether a body that came with a 200 is an error all the same."""
    if type(body) is list and len(body) == 1:
        body = body[0]
    return type(body) is dict and bool(
        body.get("error") or body.get("object") == "error" or body.get("status") == "failed"
    )


def read_error(body: Any, status: int | None, path: str) -> ApiError:
    """Only the message is taken. The provider's words for the error stay in the remainder, for its own format."""
    spelling = {}
    if type(body) is list and len(body) == 1 and type(body[0]) is dict:
        body, path, spelling["form"] = body[0], f"{path}.0", "list"
    if type(body) is not dict:
        message = body if type(body) is str else json_text(body)
        message = message.strip() or f"The provider answered with status {status} and no message."
        return ApiError(_classify([], message, status), message, status, delay_in(message), path=path)

    holder = body["error"] if type(body.get("error")) is dict else body
    member = next((key for key in (*_MESSAGE_MEMBERS, "error") if type(holder.get(key)) is str), None)
    # With no message to be found, the body itself says most.
    message = holder.pop(member) if member else json_text(body.get("error") or body)
    if not (member or body.get("error")) and body.get("status") == "failed":
        message = "The response failed."  # The body is an answer, which repeats its request.
    spelling["message"] = "" if member is None else member if holder is body else f"error.{member}"
    if holder is not body and member:
        leave(body, "error", body.pop("error"))

    marks = [holder.get(key) for key in ("code", "status", "type", "__type", "status_code", "errorCode")]
    status = status or next((mark for mark in marks if type(mark) is int and 400 <= mark < 600), None)
    error_class = _classify([_plain_word(mark) for mark in marks if type(mark) is str], message, status)
    spelling["class"] = error_class
    delay = _stated_delay(holder) or delay_in(message)
    return ApiError(error_class, message, status, delay, path=path, rest=body or None, spelling=spelling)


def rewrite_error(error: ApiError) -> Json | list[Json] | None:
    """The body that an error was read from, with any edit to its message. None if there was none, or it is outdated."""
    spelling = error.spelling or {}
    if spelling.get("class") != error.error_class:
        return None
    out: Json = {}
    if member := spelling.get("message"):
        put(out, member, error.message)
    restore(out, error, own=True)
    return [out] if spelling.get("form") == "list" else out


def status_for(error: ApiError, overloaded_status: int) -> int:
    """The source's status, unless it would mislead the target's clients."""
    if error.error_class is ErrorClass.OVERLOADED and error.status != 429:
        return overloaded_status
    if error.status and (error.status == 429 or _class_of_status(error.status) is error.error_class):
        return error.status
    return STATUS_OF_CLASS[error.error_class]


def message_with_delay(error: ApiError) -> str:
    """For formats whose body has no member for the delay. Coding agents read this wording."""
    if error.retry_after is None or delay_in(error.message) is not None:
        return error.message
    return f"{error.message} Please try again in {error.retry_after:g}s."


def delay_in(message: str) -> float | None:
    match = _DELAY.search(message, 0, _SEARCHED_CHARACTERS)
    if not match or not any(match.groups()):
        return None
    hours, minutes, amount, unit = match.groups("0")
    return int(hours) * 3600 + int(minutes) * 60 + float(amount) / (1000 if unit.lower() == "ms" else 1)


def _stated_delay(holder: Json) -> float | None:
    details = holder.get("details")
    for detail in details if type(details) is list else ():
        if type(detail) is dict and type(detail.get("retryDelay")) is str:
            return delay_in(f"retry in {detail['retryDelay']}")
    seconds = holder.get("retry_after")
    return float(seconds) if isinstance(seconds, int | float) and 0 <= seconds < 1e9 else None


def _plain_word(word: str) -> str:
    return re.sub(r"[^a-z]", "", word.rpartition("#")[2].lower()).removesuffix("error").removesuffix("exception")


def _class_of_status(status: int) -> ErrorClass:
    return _CLASS_OF_STATUS.get(status) or (ErrorClass.INVALID_REQUEST if 400 <= status < 500 else ErrorClass.SERVER)


def _classify(words: list[str], message: str, status: int | None) -> ErrorClass:
    named = next((_CLASS_OF_WORD[word] for word in words if word in _CLASS_OF_WORD), None)
    if named not in (None, ErrorClass.TOO_LARGE):
        return named
    if status != 429:
        for error_class, wording in _WORDING:
            if wording.search(message, 0, _SEARCHED_CHARACTERS):
                return error_class
    if named:
        return named
    if status:
        return _class_of_status(status)
    return ErrorClass.SERVER if _CALLER_WORDS.isdisjoint(words) else ErrorClass.INVALID_REQUEST
