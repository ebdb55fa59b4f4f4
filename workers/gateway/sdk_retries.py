"""Keeps the retries of SDKs that heed no x-should-retry from multiplying the pipeline's.

The gateway remembers how a call failed once it had been sent, and gives its later tries that same ending.

AWS's SDKs give all tries at one call the same random id, and each its number. Google's for Python tries an interaction
five times, and marks none of them. So there a retry is the same body under the same key, at the time when one is due.
A new call that is taken for a retry loses little, since its own retries outlast what is remembered.

A retry may reach another gateway, which remembers nothing. That matters where the first try may have been billed, which
is after a timeout. So a timeout gets a status that these SDKs do not retry. And boto3's retry shows whether any earlier
try has had an answer. If none has, one may have been cancelled at its provider, and the call is not made again.
"""

import hashlib
import math
import re
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from aiohttp import web

_LONGEST_ID = 64
_IS_RETRY = re.compile(r"attempt=(?!1\b)\d")
_GOOGLES_PAUSES = (0.5, 1, 2, 4)  # seconds, unless Retry-After names others
_GOOGLE_RETRIES = (408, 409, 429, *range(500, 600))
_AWS_MODEL_TIMEOUT, _GOOGLES_CANCELLED = 408, 499
_SLACK_SECONDS = 2
_MOST_BYTES = 16 << 20
_ENTRY_BYTES = 2048  # of memory, beside the error's body


class Failure(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class SdkCall(NamedTuple):
    """What all tries at one call have in common."""

    id: str | bytes
    is_marked: bool  # Otherwise a new call may look the same.
    may_be_retry: bool
    timeout_status: int
    has_heard_nothing: bool = False  # on its earlier tries


def sdk_call(request: web.BaseRequest, format_name: str, body: bytes, caller: str | None) -> SdkCall | None:
    headers = request.headers
    if 0 < len(invocation := headers.get("amz-sdk-invocation-id", "")) <= _LONGEST_ID:
        tries = headers.get("amz-sdk-request", "")
        is_retry = bool(_IS_RETRY.search(tries))
        # botocore works out the `ttl` from the Date of an earlier answer. AWS's other SDKs may never send one.
        has_heard_nothing = is_retry and "ttl=" not in tries and "Botocore/" in headers.get("User-Agent", "")
        return SdkCall(f"{caller} {invocation}", True, is_retry, _AWS_MODEL_TIMEOUT, has_heard_nothing)
    if format_name == "gemini-interactions" and "gl-python/" in headers.get("User-Agent", ""):
        digest = hashlib.sha256(ascii([caller, headers.get("x-goog-api-key"), headers.get("Authorization")]).encode())
        digest.update(body)
        return SdkCall(digest.digest(), False, True, _GOOGLES_CANCELLED)
    return None


@dataclass
class _Remembered:
    failure: Failure
    retries: int = 0
    until: float = math.inf

    def expect_unmarked_retry(self) -> None:
        self.until = 0
        if self.failure.status in _GOOGLE_RETRIES and self.retries < len(_GOOGLES_PAUSES):
            pause = int(self.failure.headers.get("Retry-After", 0)) or _GOOGLES_PAUSES[self.retries]
            self.until = time.monotonic() + pause + _SLACK_SECONDS
            self.retries += 1


class SdkRetries:
    def __init__(self) -> None:
        self._calls: OrderedDict[str | bytes, _Remembered] = OrderedDict()
        self._size = 0

    def note(self, call: SdkCall, failure: Failure) -> None:
        if earlier := self._calls.pop(call.id, None):
            self._size -= _ENTRY_BYTES + len(earlier.failure.body)
        remembered = self._calls[call.id] = _Remembered(failure)
        if not call.is_marked:
            remembered.expect_unmarked_retry()
        self._size += _ENTRY_BYTES + len(failure.body)
        while self._size > _MOST_BYTES:
            self._size -= _ENTRY_BYTES + len(self._calls.popitem(last=False)[1].failure.body)

    def earlier_failure(self, call: SdkCall) -> Failure | None:
        remembered = self._calls.get(call.id)
        if not (remembered and call.may_be_retry and time.monotonic() < remembered.until):
            return None
        if not call.is_marked:
            remembered.expect_unmarked_retry()
        return remembered.failure
