"""The record contract: the key is a stream's id, the value a provider's bare JSON, and the headers say the rest."""

from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Final, Literal, TypeAlias

import msgspec
from mypy_extensions import mypyc_attr

from milena.ir.formats import format_names
from milena.ir.model import OPERATIONS, Operation

FORMAT: Final = "llm-format"
TO: Final = "llm-to"
KIND: Final = "llm-kind"
OPERATION: Final = "llm-operation"
SEQ: Final = "llm-seq"
ATTEMPT: Final = "llm-attempt"
MODEL: Final = "llm-model"
STREAM: Final = "llm-stream"
STATUS: Final = "llm-status"
RETRY_AFTER: Final = "llm-retry-after"
CONTEXT: Final = "llm-context"
LOSSES: Final = "llm-losses"
OUTCOME: Final = "llm-outcome"
DEADLINE: Final = "llm-deadline"
EXECUTE: Final = "llm-execute"
FALLBACKS: Final = "llm-fallbacks"
ORIGIN: Final = "llm-origin"
_OF_CALLS: Final = frozenset({DEADLINE, EXECUTE, FALLBACKS, ORIGIN})
HEADERS: Final = _OF_CALLS | {
    FORMAT,
    TO,
    KIND,
    OPERATION,
    SEQ,
    ATTEMPT,
    MODEL,
    STREAM,
    STATUS,
    RETRY_AFTER,
    CONTEXT,
    LOSSES,
    OUTCOME,
}

# These travel among an envelope's `others`, so that every record of an answer gets them.
PROVIDER: Final = "llm-provider"
PROVIDER_MODEL: Final = "llm-provider-model"
PROVIDER_MS: Final = "llm-provider-ms"
REQUEST_LOSSES: Final = "llm-request-losses"
TARGET: Final = "llm-target"
REJECTED: Final = "llm-rejected"
REPLY_PARTITION: Final = "llm-reply-partition"

Kind: TypeAlias = Literal["request", "response", "error", "chunk", "end"]
Side: TypeAlias = Literal["requests", "responses"]
Header: TypeAlias = tuple[str, bytes | None]

OUTCOMES: Final = ("complete", "error", "cut", "gap", "timeout")
MAX_TARGETS: Final = 32
MAX_MODEL_BYTES: Final = 2048  # Bedrock's limit for a model's ARN, the longest name that any provider takes.

_KINDS: Final[dict[bytes, Kind]] = {
    b"request": "request",
    b"response": "response",
    b"error": "error",
    b"chunk": "chunk",
    b"end": "end",
}
_OUTCOMES: Final = {outcome.encode(): outcome for outcome in OUTCOMES}
_OPERATIONS: Final = {operation.encode(): operation for operation in OPERATIONS}
_BOOLEANS: Final = {b"true": True, b"1": True, b"false": False, b"0": False}
_MAX_DIGITS: Final = 18  # Fits a signed 64-bit integer in any consumer's language.


@mypyc_attr(native_class=False)
class ContractError(Exception):
    """A record breaks the contract. `code` is `bad-header`, `unknown-format` or `missing-key`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Envelope(msgspec.Struct, gc=False):
    """What a record's headers say. `others` are the headers outside the contract, which pass through."""

    kind: Kind
    format: str | None = None
    to: tuple[str, ...] = ()
    seq: int | None = None
    attempt: int | None = None
    model: str | None = None
    stream: bool | None = None
    status: int | None = None
    retry_after: float | None = None
    context: str | None = None
    losses: tuple[str, ...] = ()
    outcome: str | None = None
    others: list[Header] = []
    deadline: int | None = None  # In milliseconds of Unix time.
    execute: bool | None = None
    fallbacks: tuple[str, ...] = ()
    origin: str | None = None
    operation: Operation = "chat"

    def headers(self) -> list[Header]:
        """The headers that `read_envelope` reads back as this envelope."""
        written: list[Header] = []
        _write(written, FORMAT, self.format)
        _write(written, TO, ",".join(self.to) if self.to else None)
        _write(written, KIND, self.kind)
        _write(written, OPERATION, None if self.operation == "chat" else self.operation)
        _write(written, SEQ, self.seq)
        _write(written, ATTEMPT, self.attempt)
        _write(written, MODEL, self.model)
        _write(written, STREAM, self.stream)
        _write(written, STATUS, self.status)
        _write(written, RETRY_AFTER, self.retry_after)
        _write(written, CONTEXT, self.context)
        _write(written, LOSSES, ",".join(self.losses) if self.losses else None)
        _write(written, OUTCOME, self.outcome)
        _write(written, DEADLINE, self.deadline)
        _write(written, EXECUTE, self.execute)
        _write(written, FALLBACKS, ",".join(self.fallbacks) if self.fallbacks else None)
        _write(written, ORIGIN, self.origin)
        return written + self.others


def _write(headers: list[Header], name: str, value: object) -> None:
    if isinstance(value, bool):
        headers.append((name, b"true" if value else b"false"))
    elif value is not None:
        headers.append((name, str(value).encode()))


def read_envelope(
    headers: Iterable[Header],
    side: Side = "responses",
    defaults: Mapping[str, bytes] | None = None,
    providers: Collection[str] = (),
) -> Envelope:
    """Reads and checks a record's headers, laid over a route's `defaults`. A target may be one of `providers`.

    Of a repeated header the last counts, as in Kafka's own clients, and an empty one counts as absent. This runs once
    for every chunk, so it tests for each header in line and does not loop over a table of parsers.
    """
    found = dict(defaults) if defaults else {}
    others = []
    for header in headers:
        name, value = header
        if name not in HEADERS:
            others.append(header)
        elif value:
            found[name] = value

    envelope = Envelope(_KINDS.get(found.get(KIND, b"")) or _implied_kind(found, side), others=others)
    if value := found.get(FORMAT):
        envelope.format = _format(value)
    if value := found.get(TO):
        envelope.to = _targets(TO, value, providers)
    if value := found.get(OPERATION):
        if value not in _OPERATIONS:
            raise _bad(OPERATION, f"one of {', '.join(OPERATIONS)}")
        envelope.operation = _OPERATIONS[value]
    if value := found.get(SEQ):
        envelope.seq = _count(SEQ, value)
    if value := found.get(ATTEMPT):
        envelope.attempt = _count(ATTEMPT, value)
    if value := found.get(MODEL):
        envelope.model = _model(value)
    if value := found.get(STREAM):
        envelope.stream = _boolean(STREAM, value)
    if value := found.get(STATUS):
        envelope.status = _status(value)
    if value := found.get(RETRY_AFTER):
        envelope.retry_after = _seconds(value)
    if value := found.get(CONTEXT):
        envelope.context = _text(CONTEXT, value)
    if value := found.get(LOSSES):
        envelope.losses = tuple(_text(LOSSES, value).split(","))
    if value := found.get(OUTCOME):
        envelope.outcome = _OUTCOMES.get(value)
        if envelope.outcome is None:
            raise _bad(OUTCOME, f"one of {', '.join(OUTCOMES)}")
    if envelope.kind == "request":
        _read_call_headers(found, envelope, providers)
    return envelope


def number_in(headers: list[Header], name: str) -> int | None:
    """A header from among an envelope's `others`, if it is a whole number."""
    for found, value in reversed(headers):
        if found == name and value and value.isdigit() and len(value) <= _MAX_DIGITS:
            return int(value)
    return None


def reply_partition(headers: list[Header]) -> int | None:
    """The partition of the responses topic at which the caller waits, if it named one."""
    return number_in(headers, REPLY_PARTITION)


def encode_value(body: object) -> bytes:
    """Bytes and text, such as Chat's terminator or a proxy's error page, travel bare as they did over HTTP."""
    if isinstance(body, bytes):
        return body
    return body.encode() if isinstance(body, str) else msgspec.json.encode(body)


def require_key(key: bytes | None, kind: Kind) -> bytes:
    """A stream's records need a key: without one they spread over the partitions and have no order."""
    if not key:
        raise ContractError("missing-key", f"a record of kind {kind} needs its stream's id as the key")
    return key


def last_header(headers: Iterable[Header], name: str) -> bytes | None:
    """One header's raw value, for a record whose envelope cannot be read."""
    last = None
    for header, value in headers:
        if header == name and value:
            last = value
    return last


def _read_call_headers(found: dict[str, bytes], envelope: Envelope, providers: Collection[str]) -> None:
    if value := found.get(DEADLINE):
        envelope.deadline = _count(DEADLINE, value)
    if value := found.get(EXECUTE):
        envelope.execute = _boolean(EXECUTE, value)
    if value := found.get(FALLBACKS):
        # A provider may have left the configuration while the request waited, which only costs it that fallback.
        names = _text(FALLBACKS, value).split(",")[:MAX_TARGETS]
        envelope.fallbacks = tuple(name for name in names if name.partition("/")[0] in providers)
    if value := found.get(ORIGIN):
        envelope.origin = _text(ORIGIN, value)


def _implied_kind(found: dict[str, bytes], side: Side) -> Kind:
    if KIND in found:
        raise _bad(KIND, f"one of {', '.join(_KINDS.values())}")
    if side == "requests":
        return "request"
    if SEQ in found:
        return "chunk"
    return "error" if STATUS in found and _status(found[STATUS]) >= 400 else "response"


def _bad(name: str, expected: str) -> ContractError:
    return ContractError("bad-header", f"header {name} must be {expected}")


def _text(name: str, value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise _bad(name, "UTF-8 text") from None


def _known_format(header: str, name: str, providers: Collection[str] = ()) -> str:
    if not is_format(name):
        message = f"header {header} names an unknown format; the formats are {', '.join(format_names())}"
        if providers:
            message += f", and the providers {', '.join(providers)}"
        raise ContractError("unknown-format", message)
    return name


def is_format(name: str) -> bool:
    return name in _format_names()


@cache
def _format_names() -> frozenset[str]:
    return frozenset(format_names())


def _format(value: bytes) -> str:
    return _known_format(FORMAT, _text(FORMAT, value))


def _targets(header: str, value: bytes, providers: Collection[str]) -> tuple[str, ...]:
    names = [name.strip() for name in _text(header, value).split(",")]
    targets = tuple(dict.fromkeys(names) if len(names) > 1 else names)
    for target in targets:
        if target.partition("/")[0] not in providers:
            _known_format(header, target, providers)
    if len(targets) > MAX_TARGETS or any(len(target) > MAX_MODEL_BYTES for target in targets):
        raise _bad(header, f"at most {MAX_TARGETS} targets of up to {MAX_MODEL_BYTES} characters")
    return targets


def _count(name: str, value: bytes) -> int:
    if not value.isdigit() or len(value) > _MAX_DIGITS:
        raise _bad(name, "a whole number from 0, in decimal digits")
    return int(value)


def _model(value: bytes) -> str:
    if len(value) > MAX_MODEL_BYTES:
        raise _bad(MODEL, f"at most {MAX_MODEL_BYTES} bytes long")
    return _text(MODEL, value)


def _boolean(name: str, value: bytes) -> bool:
    meaning = _BOOLEANS.get(value.lower())
    if meaning is None:
        raise _bad(name, "true or false")
    return meaning


def _status(value: bytes) -> int:
    if len(value) != 3 or not value.isdigit() or not 100 <= int(value) <= 599:
        raise _bad(STATUS, "an HTTP status from 100 to 599")
    return int(value)


def _seconds(value: bytes) -> float | None:
    """HTTP also allows a date here. It is only a hint, so an answer is not refused for one that is unreadable."""
    try:
        seconds = float(value)
    except ValueError:
        return None
    return seconds if 0 <= seconds < float("inf") else None
